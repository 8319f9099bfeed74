"""Evaluating and comparing models, and keeping the results with their versions."""

from __future__ import annotations

import json
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from google.protobuf.json_format import MessageToDict

from sparkloom_protos.errors import NotAllowedError, PlanError, StoreError
from sparkloom_protos.rules import MAX_COMPARED
from sparkloom_protos.v1.comparisons_pb2 import Compare, Comparison, Result
from sparkloom_protos.v1.inference_pb2 import Evaluate, Origin
from sparkloom_protos.v1.models_pb2 import ModelRef
from sparkloom_protos.v1.service_pb2 import Reply
from sparkloom_server.coordinator.api.comparison_report import comparison_of
from sparkloom_server.coordinator.api.envelopes import Request
from sparkloom_server.coordinator.api.evaluation_plans import EvaluationPlans
from sparkloom_server.coordinator.spark import plans
from sparkloom_server.coordinator.spark.sessions import Sessions
from sparkloom_server.coordinator.tenancy import limits
from sparkloom_server.coordinator.tenancy.namespace import SNAPSHOTS
from sparkloom_server.coordinator.tenancy.records import ModelRecord
from sparkloom_server.coordinator.tenancy.results import keep_result, kept_results
from sparkloom_server.inference.pairing import Paired


class Evaluations:
    """Runs them to their end, for commands."""

    def __init__(self, sessions: Sessions, planner: EvaluationPlans) -> None:
        self._sessions = sessions
        self._planner = planner

    def as_relation(self, request: Request, record: ModelRecord, wanted: Evaluate) -> bytes:
        with self._sessions.of_caller(request.caller) as session:
            frame = self._planner.evaluation(request, record, wanted, session, "")
            return plans.relation_of(frame).SerializeToString()

    def evaluate(self, request: Request, record: ModelRecord, wanted: Evaluate) -> Reply:
        with self._running(request, wanted) as (session, scratch):
            [row] = plans.collect(self._planner.evaluation(request, record, wanted, session, scratch))
        evaluation = (reply := Reply.FromString(row["result"])).evaluation
        _sign(evaluation.origin, request, wanted)
        evaluation.warnings.extend(_keep(request, [record], Result(evaluation=evaluation)))
        return reply

    def compare(
        self,
        request: Request,
        records: Sequence[ModelRecord],
        wanted: Evaluate,
        metric: str,
        *,
        only_new_rows: bool = False,
    ) -> Comparison:
        with self._running(request, wanted) as (session, scratch):
            reading = self._planner.read(request, records, wanted, session, scratch)
            metric = reading.main_metric(metric)
            [row] = plans.collect(self._planner.comparison(request, reading, only_new_rows=only_new_rows))
        comparison = comparison_of(reading, Paired.read(row["result"]), metric)
        _sign(comparison.origin, request, wanted)
        comparison.warnings.extend(_keep(request, records, Result(comparison=comparison)))
        return comparison

    @contextmanager
    def _running(self, request: Request, wanted: Evaluate) -> Iterator[tuple[Any, str]]:
        """The caller's session, and a folder that holds a data set's rows until they have been read."""
        namespace, fetches = request.access.namespace, wanted.data.HasField("hub_dataset")
        scratch = namespace.new_folder(SNAPSHOTS)
        if fetches:
            limits.check_room(request.access.config, namespace)
        try:
            with self._sessions.of_caller(request.caller) as session:
                for tag in wanted.tags:
                    session.addTag(tag)
                yield session, scratch
        finally:
            if fetches:
                namespace.store.delete_folder(scratch)


class EvaluationHandlers:
    def __init__(self, evaluations: Evaluations) -> None:
        self._evaluations = evaluations

    def evaluate(self, request: Request, wanted: Evaluate) -> bytes:
        record = request.access.usable_model(wanted.model)
        if not wanted.data.relation:
            raise PlanError("evaluate takes a table. A HubDataset needs the command evaluate_dataset.")
        return self._evaluations.as_relation(request, record, wanted)

    def evaluate_dataset(self, request: Request, wanted: Evaluate) -> Reply:
        request.subject = {"model": wanted.model.id}
        return self._evaluations.evaluate(request, request.access.usable_model(wanted.model), wanted)

    def compare(self, request: Request, wanted: Compare) -> Reply:
        named = [each for each in (wanted.first.model, *wanted.others) if each.id]
        records = list(map(request.access.usable_model, named[: MAX_COMPARED + 1]))
        request.subject = {"models": [each.id for each in records]}
        if not 2 <= len(records) <= MAX_COMPARED:
            raise PlanError(f"compare takes from 2 to {MAX_COMPARED} models, not {len(named)}.")
        return Reply(comparison=self._evaluations.compare(request, records, wanted.first, wanted.metric))

    def results(self, request: Request, reference: ModelRef) -> Reply:
        namespace, record = request.access.model(reference)
        if namespace is not request.access.namespace:
            raise NotAllowedError(
                f"The model belongs to {namespace.owner!r}, and its results are not shared."
            )
        return Reply(results=kept_results(namespace, record.id))


def _sign(origin: Origin, request: Request, wanted: Evaluate) -> None:
    given = MessageToDict(wanted, preserving_proto_field_name=True)
    options = {
        name: given[name] for name in ("columns", "precision", "max_length", "generate") if name in given
    }
    origin.at, origin.person, origin.by = time.time(), request.access.person, wanted.by
    origin.options = json.dumps(options, sort_keys=True)


def _keep(request: Request, records: Sequence[ModelRecord], result: Result) -> list[str]:
    """With each stored model of the caller's own. Gives a warning if it cannot, since the result is good."""
    access, own = (
        request.access,
        {each.id for each in records if each.version and not each.reference.HasField("owner")},
    )
    if request.caller.is_reader or not own:
        return []
    try:
        limits.check_room(access.config, access.namespace)
        for model_id in own:
            keep_result(access.namespace, model_id, result)
    except (NotAllowedError, StoreError) as error:
        return [f"This result was not kept with the model. {error}"]
    return []
