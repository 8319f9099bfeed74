"""Metrics over any number of rows: each partition adds up its tallies, and here one task sums those."""

from __future__ import annotations

import json
from collections import Counter
from dataclasses import dataclass
from typing import Any

import msgspec
import pyarrow as pa

from sparkloom_protos.errors import DataError, suggest
from sparkloom_protos.v1.inference_pb2 import Evaluation
from sparkloom_protos.v1.service_pb2 import Reply
from sparkloom_server.evaluation.classification import add_class_report
from sparkloom_server.evaluation.comparison import Measure, Resampled, every_metric, metrics_of_part, resample
from sparkloom_server.evaluation.tallies import Tally, add_tallies, caveats_of
from sparkloom_server.inference.cells import Cell, Tallied, fingerprint, in_order, total_counts
from sparkloom_server.inference.loaded import ModelOnExecutor
from sparkloom_server.store.class_names import class_names_of
from sparkloom_server.tasks.base import TrainableTask, trainable
from sparkloom_server.tasks.label_reader import UNKNOWN_LABELS
from sparkloom_server.tasks.labels import listed

NO_ROWS = "There are no usable rows to evaluate. Rows with a null in a needed column are skipped."


class FinishEvaluation(msgspec.Struct, frozen=True, tag=True):
    model: ModelOnExecutor
    schema: pa.Schema
    # Has the column to slice by, if there is one.
    sliced: pa.Schema = msgspec.field(default_factory=lambda: pa.schema([]))

    def __call__(self, partitions: pa.Table, _: bytes) -> bytes:
        tallied, task = Tallied.of_partitions(partitions), trainable(self.model.task())
        if not (tally := _total(task, tallied.cells)):
            raise DataError(tallied.fault or NO_ROWS)
        evaluation = report(task, self.schema, tally, counts := total_counts(tallied.cells))
        evaluation.warnings.extend(_count_warnings(counts, tallied.fault))
        evaluation.origin.fingerprint = fingerprint(tallied.hash_sum)
        for kind in self.sliced.types:
            for text, value in in_order(slices := tallied.by_slice(), kind).items():
                evaluation.slices.add(value=value, evaluation=self._of_slice(task, slices[text]))
        return Reply(evaluation=evaluation).SerializeToString()

    def _of_slice(self, task: TrainableTask[Any], cells: list[Cell]) -> Evaluation:
        tally, counts = _total(task, cells), total_counts(cells)
        return (
            report(task, self.schema, tally, counts, metrics_of_part) if tally else Evaluation(counts=counts)
        )


@dataclass(frozen=True)
class Measured:
    """One model's part of a comparison."""

    # None if no row was scored.
    overall: Resampled | None
    slices: dict[str | None, Resampled]
    divisors: dict[str, float]
    counts: dict[str, int]
    warnings: list[str]

    @classmethod
    def read(cls, data: bytes) -> Measured:
        return msgspec.msgpack.decode(data, type=cls)


class ResampleTallies(msgspec.Struct, frozen=True, tag=True):
    """From the partitions' tallies of one model to its `Measured`."""

    model: ModelOnExecutor

    def __call__(self, partitions: pa.Table, _: bytes) -> bytes:
        tallied, task = Tallied.of_partitions(partitions), trainable(self.model.task())
        tallied.cells = [cell for cell in tallied.cells if cell.scored_rows]
        if not (tally := _total(task, tallied.cells)):
            return msgspec.msgpack.encode(Measured(None, {}, {}, {}, []))
        overall, slices = _resampled(task, tallied.cells, every_metric), tallied.by_slice()
        by_slice = {
            text: overall if len(slices) == 1 else _resampled(task, cells, metrics_of_part)
            for text, cells in slices.items()
        }
        counts = total_counts(tallied.cells)
        unknown = sum(count for name, count in counts.items() if name.startswith(UNKNOWN_LABELS))
        own = +Counter({"truncated_rows": counts["truncated_rows"], UNKNOWN_LABELS: unknown})
        warnings = [caveat.warning for caveat in caveats_of(task.scorer, tally)]
        divisors = {name: tally.get(name, 0) for name in task.scorer.divisors}
        return msgspec.msgpack.encode(Measured(overall, by_slice, divisors, own, warnings))


def _total(task: TrainableTask[Any], cells: list[Cell]) -> Tally:
    return add_tallies(task, (cell.tally for cell in cells))


def _resampled(task: TrainableTask[Any], cells: list[Cell], metrics: Measure) -> Resampled:
    groups = dict[int, list[Tally]]()
    for cell in cells:
        groups.setdefault(cell.group, []).append(cell.tally)
    return resample(task, groups, sum(cell.scored_rows for cell in cells), metrics)


def _count_warnings(counts: Counter[str], fault: str) -> list[str]:
    rows, skipped, warnings = counts["rows"], counts["skipped_rows"], []
    if skipped:
        why = (
            f"For example: {fault}" if fault else "They have a null in a needed column, or nothing to score."
        )
        warnings.append(f"{skipped:,} of {rows:,} rows were left out. {why}")
    if cut := counts["truncated_rows"]:
        warnings.append(
            f"{cut:,} of {rows:,} rows were cut to the length limit. The rest of each was not read."
        )
    if (asked := counts.get("generated_rows", rows)) < rows - skipped:
        warnings.append(f"Only {asked:,} of {rows:,} rows have an answer to compare a generated text with.")
    return warnings


def report(
    task: TrainableTask[Any],
    schema: pa.Schema,
    tally: Tally,
    counts: Counter[str],
    metrics: Measure = every_metric,
) -> Evaluation:
    by_label = sorted(
        (name for name in counts if name.startswith(UNKNOWN_LABELS)), key=lambda name: (-counts[name], name)
    )
    unknown = [json.loads(name.removeprefix(UNKNOWN_LABELS)) for name in by_label]
    plain = {name: count for name, count in counts.items() if not name.startswith(UNKNOWN_LABELS)}
    evaluation = Evaluation(metrics=metrics(task, tally), counts=plain)
    for caveat in caveats_of(task.scorer, tally):
        evaluation.counts[caveat.name] = caveat.times
        evaluation.warnings.append(caveat.warning)
    if not task.labels:
        return evaluation
    add_class_report(evaluation, task.labels.values, unknown, tally)
    if unknown:
        evaluation.counts[UNKNOWN_LABELS] = total = sum(counts[name] for name in by_label)
        evaluation.warnings.append(
            f"The model has no label {listed(unknown)}. Such labels occur {total:,} time(s). They count as "
            f"wrong, and are left out of the loss. {suggest(str(unknown[0]), task.labels.names)}"
        )
    evaluation.warnings.extend(filter(None, map(task.labels.numbering_warning, map(class_names_of, schema))))
    return evaluation
