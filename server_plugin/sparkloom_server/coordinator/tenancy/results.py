"""The latest evaluations and comparisons of each version. They tell of data, so they are never shared."""

from __future__ import annotations

from sparkloom_protos.v1.comparisons_pb2 import Result, ResultList
from sparkloom_protos.v1.inference_pb2 import Evaluation
from sparkloom_server.coordinator.tenancy.namespace import Namespace

_MOST_KEPT, _MOST_BYTES = 20, 1_000_000
_MOST_CLASS_BYTES = 40_000


def kept_results(namespace: Namespace, model_id: str) -> ResultList:
    return namespace.store.read_json(namespace.results_file(model_id), ResultList) or ResultList()


def keep_result(namespace: Namespace, model_id: str, result: Result) -> None:
    """In place of any earlier answer to the same question, so that a repeated run pushes out nothing."""
    with namespace.lock:
        if namespace.model(model_id, even_deleted=True).deleted_at:
            return
        question = _question(result)
        others = [each for each in kept_results(namespace, model_id).results if _question(each) != question]
        kept = ResultList(results=[_trimmed(result), *others][:_MOST_KEPT])
        while len(kept.results) > 1 and kept.ByteSize() > _MOST_BYTES:
            del kept.results[-1]
        namespace.store.write_json(namespace.results_file(model_id), kept, durable=True)


def _question(result: Result) -> tuple[object, ...]:
    compared = result.comparison
    origin = compared.origin if result.HasField("comparison") else result.evaluation.origin
    titles = [model.title for model in compared.models]
    return origin.fingerprint, origin.by, origin.options, titles, compared.counts.get("trained_rows")


def _trimmed(result: Result) -> Result:
    """Reports by class grow with the data, and a confusion matrix with the square of their number."""
    kept = Result.FromString(result.SerializeToString())
    if kept.HasField("evaluation"):
        whole = kept.evaluation
        for each in whole.slices:
            del each.evaluation.classes[:], each.evaluation.confusion[:]
        if Evaluation(classes=whole.classes, confusion=whole.confusion).ByteSize() > _MOST_CLASS_BYTES:
            del whole.classes[:], whole.confusion[:]
    return kept
