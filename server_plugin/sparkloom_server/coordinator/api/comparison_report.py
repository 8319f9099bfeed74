"""A comparison's reply, from what the executors found, with a warning for all that could mislead."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from sparkloom_protos.errors import DataError
from sparkloom_protos.v1.comparisons_pb2 import ComparedModel, Comparison
from sparkloom_server.coordinator.api.evaluation_plans import Reading, no_such_metric
from sparkloom_server.coordinator.tenancy.records import ModelRecord
from sparkloom_server.evaluation.comparison import figures_of
from sparkloom_server.evaluation.intervals import FEWEST_INPUTS
from sparkloom_server.inference.cells import fingerprint, in_order
from sparkloom_server.inference.evaluation import NO_ROWS, Measured
from sparkloom_server.inference.pairing import Paired
from sparkloom_server.tasks.label_reader import UNKNOWN_LABELS

_ROW_COUNTS = {
    "skipped_rows": "{} of {} rows were left out. They have a null in a needed column.",
    "trained_rows": "{} of {} rows were left out, since a version was trained on the same input.",
    "unsampled_rows": "{} of {} rows were left out. These metrics rank a sample, which is the same for all.",
}
_MODEL_COUNTS = {
    "failed_rows": "{model} fails on {count:,} row(s), which are left out for all. For example: {fault}",
    "trained_rows": "{model} was trained on the inputs of {count:,} row(s), so its metrics may be too good.",
    "truncated_rows": "{model} cut {count:,} row(s) to its length limit. The rest of each was not read.",
    UNKNOWN_LABELS: "{model} lacks labels that occur {count:,} time(s). They count as wrong.",
}


def comparison_of(reading: Reading, paired: Paired, metric: str) -> Comparison:
    measured = list(map(Measured.read, paired.results))
    comparison = Comparison(metric=metric, counts=paired.counts)
    comparison.counts.pop("sampled_rows", None)
    comparison.origin.fingerprint = fingerprint(paired.hash_sum)
    for record, each, counts in zip(reading.records, measured, paired.model_counts, strict=True):
        comparison.models.add(title=_title(record), counts=each.counts | counts)
    comparison.warnings.extend(_warnings(comparison, measured, paired.faults))
    overall = [each.overall for each in measured if each.overall]
    if not overall:
        if "trained_rows" not in paired.counts:
            raise DataError(next(filter(None, paired.faults), NO_ROWS))
        return comparison
    if metric not in (
        shared := [name for name in overall[0].values if all(name in m.values for m in overall)]
    ):
        raise no_such_metric(metric, shared)
    unlike = [_unlike(reading, measured, number) for number in range(len(measured))]
    comparison.figures.extend(figures_of(overall, paired.inputs, metric, unlike))
    for kind in reading.sliced.types:
        for text, value in in_order(measured[0].slices, kind).items():
            found = figures_of([m.slices[text] for m in measured], paired.slice_inputs[text], metric, unlike)
            comparison.slices.add(value=value, figures=found)
    for model, names in zip(comparison.models, unlike, strict=True):
        if listed := [name for name in shared if name in names]:
            comparison.warnings.append(
                f"No difference is given for the {', '.join(listed)} of {model.title}. Its labels, "
                f"its tokens or its loss are not those of {comparison.models[0].title}."
            )
    if paired.inputs < FEWEST_INPUTS and len(measured) > 1:
        comparison.warnings.append(
            f"The rows have {paired.inputs} different input(s), and an interval needs {FEWEST_INPUTS}."
        )
    return comparison


def _title(record: ModelRecord) -> str:
    return f"{record.reference.owner}/{record.title}".removeprefix("/")


def _unlike(reading: Reading, measured: Sequence[Measured], number: int) -> set[str]:
    """The metrics that do not mean for this model what they mean for the first."""
    first, task = reading.tasks[0], reading.tasks[number]
    names = {
        name
        for divisor, divided in first.scorer.divisors.items()
        for name in divided
        if measured[number].divisors[divisor] != measured[0].divisors[divisor]
    }
    return names if task.loss_terms() == first.loss_terms() else {*names, "loss"}


def _warnings(comparison: Comparison, measured: Sequence[Measured], faults: Sequence[str]) -> Iterator[str]:
    counts = comparison.counts
    for name, text in _ROW_COUNTS.items():
        if name in counts:
            yield text.format(f"{counts[name]:,}", f"{counts['rows']:,}")
    for model, fault in zip(comparison.models, faults, strict=True):
        yield from _model_warnings(model, fault, left_out_trained="trained_rows" in counts)
    yield from dict.fromkeys(text for each in measured for text in each.warnings)


def _model_warnings(model: ComparedModel, fault: str, *, left_out_trained: bool) -> Iterator[str]:
    for name, text in _MODEL_COUNTS.items():
        if name in model.counts and not (name == "trained_rows" and left_out_trained):
            yield text.format(model=model.title, count=model.counts[name], fault=fault)
