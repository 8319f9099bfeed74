"""A worker that takes a model through some of a job's rows, and writes what it says into a ledger."""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from sparkloom_protos.errors import UnreachableError
from sparkloom_server.cascade.ledgers import ROW, Ledger, Writer
from sparkloom_server.executor.channel import Channel
from sparkloom_server.executor.device import has_gpu
from sparkloom_server.executor.hang_ups import ending_with_task
from sparkloom_server.inference.endpoint_scoring import Pipeline, is_retry
from sparkloom_server.inference.endpoints.calls import calls_for
from sparkloom_server.inference.model_process.client import Performer
from sparkloom_server.inference.model_process.wire import PackedWork
from sparkloom_server.inference.model_process.work import unpack
from sparkloom_server.inference.scoring import OUTPUT_COLUMN, chunks, most_chunk_rows
from sparkloom_server.store.cache import cached_folder
from sparkloom_server.store.pieces import Range
from sparkloom_server.store.store import Files
from sparkloom_server.store.tables import StoredTable, TableReader

Inputs = Callable[[pa.Table], list[pa.Array]]
Entries = Callable[[pa.Array], dict[str, pa.Array]]


def columns_at(places: range, rows: pa.Table) -> list[pa.Array]:
    return [rows[place] for place in places]


def as_they_are(predictions: pa.Array) -> dict[str, pa.Array]:
    return {OUTPUT_COLUMN: predictions}


@dataclass(frozen=True)
class Fill:
    """Its ranges are of `wanted`. Spark's own retry of a task does nothing, since it would ask again."""

    work: PackedWork
    model_files: Files
    snapshot: StoredTable
    wanted: StoredTable
    ledger: Ledger
    # A file that the job's next attempt deletes. A worker that was given up for lost then asks no more.
    permit: str
    # From the snapshot's rows to the model's arguments, and from its predictions to the ledger's columns.
    inputs: Inputs
    entries: Entries = as_they_are
    rows_at_once: int = 1 << 20

    def __call__(self, ranges: list[Range], channel: Channel) -> None:
        if is_retry():
            return
        cached_folder(channel.store, self.model_files)
        most = min(self.rows_at_once, most_chunk_rows(self.snapshot))
        with closing(Performer(self.work)) as perform, closing(Writer(self.ledger)) as writer:
            fill = self._filler(perform.predict, writer, channel)
            for start, stop in (each for whole in ranges for each in chunks(*whole, most, on_gpu=has_gpu())):
                fill(start, stop)
                if channel.stop_requested:
                    return

    def on_endpoint(self, ranges: list[Range], workers: int, allowance: float, channel: Channel) -> None:
        """No call starts before the one whose place it takes is in the store."""
        if is_retry():
            return
        predict: Any = unpack(self.work.description)
        with closing(Writer(self.ledger)) as writer, ending_with_task(meanwhile=lambda: None):
            fill = self._filler(
                lambda cells: predict.column(pa.table(cells, [""] * len(cells))), writer, channel
            )
            pipeline = Pipeline(
                predict.model,
                predict.options,
                workers,
                allowance,
                fill,
                lambda: channel.stop_requested,
                row_by_row=True,
            )
            with calls_for(predict.model).kept_open():
                for each in ranges:
                    for _ in pipeline.chunks(*each):
                        pass
        if pipeline.failure:
            raise pipeline.failure

    def _filler(
        self, predict: Callable[[list[pa.Array]], pa.Array], writer: Writer, channel: Channel
    ) -> Callable[[int, int], None]:
        snapshot, wanted = (TableReader(channel.store, each) for each in (self.snapshot, self.wanted))
        lock, done = threading.Lock(), 0

        def fill(start: int, stop: int) -> None:
            nonlocal done
            if not channel.store.is_file(self.permit):
                raise UnreachableError("The job has gone on without this worker")
            with lock:
                numbers: np.ndarray = wanted.slice(start, stop)[ROW].to_numpy()
                rows = snapshot.take(numbers)
            writer.keep(pa.table({ROW: numbers, **self.entries(predict(self.inputs(rows)))}))
            with lock:
                channel.report(done := done + stop - start, None)

        return fill
