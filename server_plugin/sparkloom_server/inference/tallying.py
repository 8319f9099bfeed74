"""Running a model on a batch of labelled rows, and adding what it makes of them to their cells."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, TypeVar

import msgspec
import numpy as np
import pyarrow as pa
import torch

from sparkloom_protos.errors import DataError
from sparkloom_protos.v1.inference_pb2 import InferenceOptions
from sparkloom_server.evaluation.tallies import NOT_FINITE, Tally, add_tallies, tally_examples
from sparkloom_server.evaluation.texts import text_tally
from sparkloom_server.executor.failures import NotFinite, RowError
from sparkloom_server.inference.backends import open_backend
from sparkloom_server.inference.bad_rows import around_bad_rows, in_portions
from sparkloom_server.inference.cells import Cell, Tallied, complete_rows, hash_sum
from sparkloom_server.inference.loaded import ModelOnExecutor
from sparkloom_server.inference.metering.receipts import Predicted
from sparkloom_server.models.backend import Backend
from sparkloom_server.store.class_names import named_as_in
from sparkloom_server.tasks.base import TrainableTask, trainable
from sparkloom_server.tasks.text.local_backend import LocalBackend

T = TypeVar("T")

_MOST_UNKNOWN_LABELS = 100_000
# By a row's position in its batch: why it failed.
_Faults = dict[int, str]
# Likewise, its generated text and its reference.
_Texts = dict[int, tuple[str, str]]


class TallyRows(msgspec.Struct, frozen=True, tag=True):
    """Adds a batch to what the partition's earlier ones gave."""

    model: ModelOnExecutor
    schema: pa.Schema
    batch_size: int = 0
    generate: InferenceOptions | None = None
    max_length: int = 0
    # If so, it finds out which rows the task skips, so that other models can leave out the same ones.
    paired: bool = False

    def for_pairing(self) -> TallyRows:
        return msgspec.structs.replace(self, paired=True)

    def __call__(self, batch: pa.Table, so_far: bytes) -> bytes:
        tallied = Tallied.read(so_far)
        cells, faults = tallied.place(batch), _Faults()
        rows, positions = complete_rows(batch, self.schema.names)
        if len(rows):
            loaded, backend = open_backend(self.model)
            task, start = trainable(loaded.with_max_length(self.max_length)), 0
            began, before = time.perf_counter_ns(), _left_out_and_cut(tallied)
            for portion in in_portions(named_as_in(self.schema, rows), backend):
                places, start = positions[start : start + len(portion)], start + len(portion)
                faults |= self._add_portion(task, backend, portion, places, tallied, cells[places])
            found = Predicted(len(rows), len(faults), 0, (time.perf_counter_ns() - began) // 1000)
            self.model.count(found + _left_out_and_cut(tallied) - before)
        skipped = np.ones(len(batch), bool)
        skipped[positions] = False
        skipped[list(faults)] = True
        for number in np.unique(cells):
            own = skipped[cells == number]
            tallied.cells[number].counts.update(rows=len(own), skipped_rows=int(own.sum()))
        if len({name for cell in tallied.cells for name in cell.counts}) > _MOST_UNKNOWN_LABELS:
            raise DataError(
                f"The data has over {_MOST_UNKNOWN_LABELS:,} labels that the model lacks. "
                "Is it the right column?"
            )
        tallied.failed = sorted(faults)
        tallied.fault = tallied.fault or (faults[min(faults)] if faults else "")
        tallied.hash_sum += hash_sum(batch)
        return tallied.write()

    def _add_portion(
        self,
        task: TrainableTask[Any],
        backend: Backend,
        rows: pa.Table,
        places: np.ndarray,
        tallied: Tallied,
        cells: np.ndarray,
    ) -> _Faults:
        faults = _Faults()
        # For all cells at once, since generating and endpoints need many rows to be fast.
        texts = {} if self.generate is None else _generate(task, backend, rows, places, self.generate, faults)
        answered = ~np.isin(places, list(faults))
        for number in np.unique(cells[answered]):
            cell, own = tallied.cells[number], answered & (cells == number)
            run = partial(self._tally, task, backend)
            for scored, (tally, counts, fault) in _in_parts(run, rows.filter(own), places[own], faults):
                self._add(task, cell, tally, counts)
                tallied.fault = tallied.fault or fault
                if pairs := [texts[place] for place in scored if place in texts]:
                    found = text_tally(*map(list, zip(*pairs, strict=True)))
                    self._add(task, cell, found, {"generated_rows": len(pairs)})
        return faults

    def _add(self, task: TrainableTask[Any], cell: Cell, tally: Tally, counts: Mapping[str, int]) -> None:
        cell.tally = add_tallies(task, [cell.tally, task.scorer.brief(tally) if self.paired else tally])
        cell.counts.update(counts)

    def _tally(
        self, task: TrainableTask[Any], backend: Backend, rows: pa.Table
    ) -> tuple[Tally, Mapping[str, int], str]:
        """With its counts, and why the backend failed a row, if it did."""
        if isinstance(backend, LocalBackend):
            encoded = task.encode_for_evaluation(rows)
            if self.paired and encoded.counts.get("skipped_rows"):
                raise RowError("The row cannot be read, or has nothing to score.")
            tally = tally_examples(task, backend.engine, encoded.examples, self.batch_size)
            if NOT_FINITE in tally:
                raise NotFinite
            return tally, encoded.counts, ""
        tally, faults = task.tally_answers(backend, rows) if self.generate is None else ({}, [])
        if self.paired and faults:
            raise RowError(faults[0])
        return tally, {"skipped_rows": len(faults)}, next(iter(faults), "")


def _left_out_and_cut(tallied: Tallied) -> Predicted:
    return Predicted(
        failed_rows=sum(cell.counts["skipped_rows"] for cell in tallied.cells),
        truncated_rows=sum(cell.counts["truncated_rows"] for cell in tallied.cells),
    )


def _generate(
    task: TrainableTask[Any],
    backend: Backend,
    rows: pa.Table,
    places: np.ndarray,
    options: InferenceOptions,
    faults: _Faults,
) -> _Texts:
    def answer(some: pa.Table) -> list[tuple[int, str, Any, Any]]:
        references = task.references(some)
        asked = [row for row, text in enumerate(references) if text is not None]
        if not asked:
            return []
        with torch.inference_mode():
            inputs = some.select(list(task.input_columns())).take(asked)
            answers = task.predictor(options).answers(backend, inputs)
        found = zip(asked, answers.values.to_pylist(), answers.errors or [None] * len(asked), strict=True)
        return [(row, str(references[row]), value, error) for row, value, error in found]

    texts = _Texts()
    for own, answers in _in_parts(answer, rows, places, faults):
        for row, reference, value, error in answers:
            if value:
                texts[own[row]] = value["text"], reference
            else:
                faults[own[row]] = str(error)
    return texts


def _in_parts(
    run: Callable[[pa.Table], T], rows: pa.Table, places: np.ndarray, faults: _Faults
) -> Iterator[tuple[list[int], T]]:
    """What `run` gives for parts of the rows, with their places. A row that it refuses joins `faults`."""
    start = 0
    for part in around_bad_rows(lambda some: (len(some), run(some)), rows):
        if isinstance(part, str):
            faults[int(places[start])], start = part, start + 1
        else:
            yield places[start : start + part[0]].tolist(), part[1]
            start += part[0]
