"""Running several models on the same rows, in one pass. Opening this does not import torch."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from sparkloom_server.inference.cells import (
    INPUT_HASH,
    Tallied,
    complete_rows,
    hash_sum,
    results_of,
    slices_of,
)
from sparkloom_server.inference.functions import STEP_SCHEMA, Step, all_rows
from sparkloom_server.inference.model_process.client import Performer
from sparkloom_server.inference.model_process.wire import PackedWork


@dataclass
class Paired:
    """What became of some rows."""

    # For each model: what its work gave, its counts, and why the first row that it failed on did.
    results: list[bytes]
    model_counts: list[dict[str, int]]
    faults: list[str]
    counts: dict[str, int] = field(default_factory=dict)
    # How many different inputs were scored, in all and in each slice.
    inputs: int = 0
    slice_inputs: dict[str | None, int] = field(default_factory=dict)
    hash_sum: int = 0

    @classmethod
    def of(cls, models: int) -> Paired:
        return cls([b""] * models, [{} for _ in range(models)], [""] * models)

    @classmethod
    def read(cls, data: bytes) -> Paired:
        return msgspec.msgpack.decode(data, type=cls)

    def write(self) -> bytes:
        self.hash_sum %= 2**64
        return msgspec.msgpack.encode(self)


@dataclass(frozen=True)
class PairRows(Step):
    """Every model's tallies of a partition. A row that one fails on is left out for all."""

    works: list[PackedWork]
    roles: list[str]
    inputs: tuple[str, ...]
    # For each model, where that is known: a column function of the `inputs` that marks its training rows.
    trained_on: Sequence[Callable[[Iterator[Any]], Iterator[pa.Array]] | None]
    only_new_rows: bool = False
    # If set, no more than the first of the rows are scored.
    most_rows: int = 0

    def compute(self, batches: Iterator[pa.RecordBatch]) -> bytes:
        paired = Paired.of(len(self.works))
        with ExitStack() as stack:
            performers = [stack.enter_context(closing(Performer(work))) for work in self.works]
            for batch in map(pa.table, batches):
                paired.hash_sum += hash_sum(batch)
                if len(rows := self._chosen(batch, paired)):
                    _count_inputs(paired, rows.filter(~_tally(performers, rows, paired)))
        return paired.write()

    def _chosen(self, batch: pa.Table, paired: Paired) -> pa.Table:
        rows, positions = complete_rows(batch, self.roles)
        _add(paired.counts, rows=len(batch), skipped_rows=len(batch) - len(rows))
        trained = np.zeros(len(rows), bool)
        for counts, trained_on in zip(paired.model_counts, self.trained_on, strict=True):
            if trained_on and len(rows):
                [own] = trained_on(iter([tuple(rows.select(self.inputs).columns)]))
                _add(counts, trained_rows=own.true_count)
                trained |= own.to_numpy(zero_copy_only=False)
        if self.only_new_rows:
            _add(paired.counts, trained_rows=trained.sum())
            positions = positions[~trained]
        if self.most_rows:
            room = self.most_rows - paired.counts.get("sampled_rows", 0)
            positions, beyond = positions[:room], positions[room:]
            _add(paired.counts, sampled_rows=len(positions), unsampled_rows=len(beyond))
        return batch.take(positions)


@dataclass(frozen=True)
class JoinPartitions(Step):
    """Adds up what `PairRows` gave. Each work turns one model's tallies into its metrics."""

    works: list[PackedWork]

    def compute(self, batches: Iterator[pa.RecordBatch]) -> bytes:
        parts, total = list(map(Paired.read, results_of(all_rows(batches)))), Paired.of(len(self.works))
        for part in parts:
            _add(total.counts, **part.counts)
            total.slice_inputs = Counter(total.slice_inputs) + Counter(part.slice_inputs)
            total.inputs, total.hash_sum = total.inputs + part.inputs, total.hash_sum + part.hash_sum
            total.faults = [ours or theirs for ours, theirs in zip(total.faults, part.faults, strict=True)]
            for counts, more in zip(total.model_counts, part.model_counts, strict=True):
                _add(counts, **more)
        for number, work in enumerate(self.works):
            tallies = pa.Table.from_pylist([{"result": part.results[number]} for part in parts], STEP_SCHEMA)
            with closing(Performer(work)) as perform:
                total.results[number] = perform(tallies)
        return total.write()


def _tally(performers: Sequence[Performer], rows: pa.Table, paired: Paired) -> np.ndarray:
    """Marks the rows that some model failed on. A model that has scored one does the batch again without."""
    before, shape = list(paired.results), (len(performers), len(rows))
    failed, left_out = np.zeros(shape, bool), np.zeros(shape, bool)
    waiting, unusable = np.arange(len(performers)), np.zeros(len(rows), bool)
    while len(waiting):
        given = np.flatnonzero(~unusable)
        for number in waiting.tolist():
            paired.results[number] = performers[number](rows.take(given), before[number])
            tallied = Tallied.read(paired.results[number])
            paired.faults[number] = paired.faults[number] or tallied.fault
            failed[number, given[tallied.failed]] = True
            left_out[number] = unusable | failed[number]
        unusable[:] = failed.any(0)
        waiting = np.flatnonzero((left_out != unusable).any(1))
    for counts, own in zip(paired.model_counts, failed, strict=True):
        _add(counts, failed_rows=own.sum(), newly_failed_rows=(own & ~failed[0]).sum())
    _add(paired.counts, failed_rows=unusable.sum())
    return unusable


def _count_inputs(paired: Paired, rows: pa.Table) -> None:
    """Equal inputs arrive together, so a batch at a time will do."""
    keys, (values, slices) = rows[INPUT_HASH].to_numpy(), slices_of(rows)
    paired.inputs += len(np.unique(keys))
    for number, value in enumerate(values):
        paired.slice_inputs[value] = paired.slice_inputs.get(value, 0) + len(
            np.unique(keys[slices == number])
        )


def _add(counts: dict[str, int], **more: int | np.integer) -> None:
    for name, count in more.items():
        if count:
            counts[name] = counts.get(name, 0) + int(count)
