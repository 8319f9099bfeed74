"""The executors' side of a scoring job: writing its predictions as Parquet."""

from __future__ import annotations

import time
from collections import Counter
from contextlib import closing
from dataclasses import dataclass
from itertools import starmap

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from sparkloom_server.executor.channel import Channel
from sparkloom_server.executor.device import has_gpu
from sparkloom_server.inference.chunks import Chunks
from sparkloom_server.inference.model_process.client import Performer
from sparkloom_server.inference.model_process.wire import PackedWork
from sparkloom_server.store.cache import cached_folder
from sparkloom_server.store.pieces import Piece, Range
from sparkloom_server.store.store import Files, Store
from sparkloom_server.store.tables import StoredTable, TableReader

OUTPUT_COLUMN = "prediction"
_MOST_CHUNK_ROWS, _MOST_CHUNK_BYTES = 8192, 32 << 20
_MOST_PIECE_BYTES = 64 << 20
_LONGEST_REASON = 1000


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

    def __call__(self, ranges: list[Range], channel: Channel) -> None:
        """Sends a Piece for each file that it has written."""
        # Here, where the job can show how far the fetch has come.
        cached_folder(channel.store, self.model_files)
        with closing(Performer(self.work)) as perform:
            self._score(ranges, channel, perform)

    def _score(self, ranges: list[Range], channel: Channel, perform: Performer) -> None:
        reader, scored = TableReader(channel.store, self.table), 0
        most = min(_MOST_CHUNK_ROWS, max(1, _MOST_CHUNK_BYTES * reader.rows // reader.size))
        chunks = Chunks(most, on_gpu=has_gpu())
        for start, stop in ranges:
            held, began = list[pa.Table](), time.monotonic()
            for rows in starmap(reader.slice, chunks.of(start, stop)):
                held.append(self._scored(perform, rows))
                channel.report(scored := scored + len(rows), None)
                stopping, piece = channel.stop_requested, pa.concat_tables(held)
                is_due = time.monotonic() - began >= self.piece_seconds or piece.nbytes > _MOST_PIECE_BYTES
                if stopping or is_due or start + len(piece) == stop:
                    channel.send(self._write(start, piece))
                    start, held, began = start + len(piece), [], time.monotonic()
                if stopping:
                    return

    def _scored(self, perform: Performer, rows: pa.Table) -> pa.Table:
        output = perform.predict(rows.columns[len(self.key) :])
        return pa.table([*rows.columns[: len(self.key)], output], [*self.key, OUTPUT_COLUMN])

    def _write(self, start: int, rows: pa.Table) -> Piece:
        errors, cut = (pc.struct_field(rows[OUTPUT_COLUMN], name) for name in ("error", "truncated"))
        file = self.output.put(self.drafts, as_parquet(rows.replace_schema_metadata(self.metadata)))
        self.output.make_durable(file.path)
        reasons = Counter(errors.drop_null().to_pylist())
        usual = max(reasons, key=reasons.__getitem__, default="")[:_LONGEST_REASON]
        return Piece(start, start + len(rows), file.path, reasons.total(), pc.sum(cut).as_py(), usual)


def as_parquet(table: pa.Table) -> pa.Buffer:
    sink = pa.BufferOutputStream()
    pq.write_table(table, sink)
    return sink.getvalue()
