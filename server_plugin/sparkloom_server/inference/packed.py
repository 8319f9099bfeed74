"""Work and rows as bytes, which a process can hand on without importing torch."""

from __future__ import annotations

from dataclasses import dataclass

import pyarrow as pa


@dataclass(frozen=True)
class PackedWork:
    """What to do with each batch. It rides in a Spark plan."""

    kind: str
    description: bytes
    store_id: str
    # Tells which runner has the model loaded.
    model: str
    has_user_code: bool


def table_bytes(table: pa.Table) -> pa.Buffer:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return sink.getvalue()


def read_table(data: bytes | pa.Buffer) -> pa.Table:
    return pa.ipc.open_stream(data).read_all()
