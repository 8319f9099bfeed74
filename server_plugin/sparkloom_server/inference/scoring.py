"""The executors' side of a scoring job: writing its predictions as Parquet."""

from __future__ import annotations

import math
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from sparkloom_server.executor.channel import Channel
from sparkloom_server.executor.device import has_gpu
from sparkloom_server.inference.model_process.client import Performer
from sparkloom_server.inference.model_process.wire import PackedWork
from sparkloom_server.store.cache import cached_folder
from sparkloom_server.store.pieces import Piece, Range
from sparkloom_server.store.store import Files, Store
from sparkloom_server.store.tables import StoredTable, TableReader

OUTPUT_COLUMN = "prediction"
# A snapshot's last column, if it has it: whether the row failed in an earlier job.
RETRIED = "retried"
_MOST_CHUNK_ROWS, _MOST_CHUNK_BYTES = 8192, 32 << 20
_MOST_PIECE_BYTES = 64 << 20
_LONGEST_REASON = 1000
_FEWEST_CHUNK_ROWS = 64
# A chunk that took less grows, on any device.
_QUICK_SECONDS = 0.5
# On a GPU so does one that took less than this many times the quickest chunk's time, and not much longer.
_GPU_FACTOR, _GPU_EXTRA_SECONDS = 3, 30
# Chunks in order, each with its first row.
_Scored = Iterator[tuple[int, pa.Table]]


@dataclass(frozen=True)
class ScoreRows:
    work: PackedWork
    model_files: Files
    # The key's columns, and then the model's inputs.
    table: StoredTable
    key: list[str]
    output: Store
    drafts: str
    piece_seconds: float
    # For each file's footer.
    metadata: dict[bytes, bytes]
    # The folder of the store that gets the failed rows, and whether the output gets them too.
    failures: str
    writes_failed: bool
    # With more new failures than this, a piece is written at once, since it may end the job.
    failed_per_piece: float

    def __call__(self, ranges: list[Range], channel: Channel) -> None:
        """Sends a Piece for each file that it has written."""
        # Here, where the job can show how far the fetch has come.
        cached_folder(channel.store, self.model_files)
        reader = TableReader(channel.store, self.table)
        most = most_chunk_rows(self.table)

        def scored(start: int, stop: int) -> _Scored:
            for first, end in chunks(start, stop, most, on_gpu=has_gpu()):
                yield first, self.with_predictions(perform.predict, reader.slice(first, end))
                if channel.stop_requested:
                    return

        with closing(Performer(self.work)) as perform:
            self.write_pieces(ranges, channel, scored)

    def write_pieces(
        self, ranges: list[Range], channel: Channel, scored: Callable[[int, int], _Scored]
    ) -> None:
        """`scored` gives a range's chunks. It may leave some out."""
        held, done, size, failed, start, end, began = list[pa.Table](), 0, 0, 0, 0, 0, time.monotonic()

        def write() -> None:
            nonlocal held, size, failed, began
            if held:
                channel.send(self._write(start, pa.concat_tables(held), failed, channel.store))
            held, size, failed, began = [], 0, 0, time.monotonic()

        for each in ranges:
            for first, rows in scored(*each):
                if held and first != end:
                    write()
                start, end, size = start if held else first, first + len(rows), size + rows.nbytes
                held.append(rows.remove_column(len(self.key) + 1))
                failed += pc.sum(pc.and_not(has_failed(rows), rows.columns[-1])).as_py()
                channel.report(done := done + len(rows), None)
                is_full = size > _MOST_PIECE_BYTES or failed > self.failed_per_piece
                if is_full or time.monotonic() - began >= self.piece_seconds:
                    write()
            write()
            if channel.stop_requested:
                return

    def with_predictions(self, predict: Callable[[list[pa.Array]], pa.Array], rows: pa.Table) -> pa.Table:
        if RETRIED not in rows.column_names:
            rows = rows.append_column(RETRIED, pa.repeat(False, len(rows)))
        *cells, retried = rows.columns
        columns = [*cells[: len(self.key)], predict(cells[len(self.key) :]), retried]
        return pa.table(columns, [*self.key, OUTPUT_COLUMN, RETRIED])

    def _write(self, start: int, rows: pa.Table, newly_failed: int, store: Store) -> Piece:
        rows = rows.replace_schema_metadata(self.metadata)
        errors, cut = (pc.struct_field(rows[OUTPUT_COLUMN], name) for name in ("error", "truncated"))
        good, failed = split_by_failure(rows)
        reasons = Counter(errors.drop_null().to_pylist())
        usual = max(reasons, key=reasons.__getitem__, default="")[:_LONGEST_REASON]
        return Piece(
            start,
            start + len(rows),
            put_rows(self.output, self.drafts, rows if self.writes_failed else good),
            len(failed),
            pc.sum(cut).as_py(),
            usual,
            put_rows(store, self.failures, failed),
            len(failed) - newly_failed,
        )


def has_failed(rows: pa.Table | pa.RecordBatch) -> pa.Array:
    return pc.is_valid(pc.struct_field(rows[OUTPUT_COLUMN], "error"))


def split_by_failure(rows: pa.Table) -> tuple[pa.Table, pa.Table]:
    """The rows that have a prediction, and the others."""
    failed = has_failed(rows)
    return rows.filter(pc.invert(failed)), rows.filter(failed)


def put_rows(store: Store, folder: str, rows: pa.Table) -> str:
    """The path of a new Parquet file. Without rows there is none."""
    if not len(rows):
        return ""
    store.make_durable(path := store.put(folder, as_parquet(rows)).path)
    return path


def most_chunk_rows(table: StoredTable) -> int:
    return min(_MOST_CHUNK_ROWS, max(1, _MOST_CHUNK_BYTES * table.rows // table.size))


def chunks(
    start: int, stop: int, most_rows: int, *, on_gpu: bool, clock: Callable[[], float] = time.monotonic
) -> Iterator[Range]:
    """The rows that the model gets at a time. Between chunks a job reports, saves and gives way.

    A GPU writes 256 texts in the time of 64, and stays full only while more rows wait for their places.
    """
    size, quickest = _FEWEST_CHUNK_ROWS, math.inf
    while start < stop:
        size, began = min(size, most_rows), clock()
        yield start, (start := min(stop, start + size))
        seconds = clock() - began
        # The first chunk's time is no measure, as it may include loading the model.
        is_first, quickest = quickest == math.inf, min(quickest, seconds)
        limit = min(_GPU_FACTOR * quickest, quickest + _GPU_EXTRA_SECONDS)
        if seconds < _QUICK_SECONDS:
            size *= 4
        elif on_gpu and not is_first and seconds < limit:
            size *= 2


def as_parquet(table: pa.Table) -> pa.Buffer:
    sink = pa.BufferOutputStream()
    pq.write_table(table, sink)
    return sink.getvalue()
