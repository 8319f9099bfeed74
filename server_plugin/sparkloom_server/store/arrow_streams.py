"""Tables as Arrow streams, for files and sockets alike, with text that Python can read."""

from __future__ import annotations

from contextlib import suppress

import pyarrow as pa


def table_bytes(table: pa.Table) -> pa.Buffer:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return sink.getvalue()


def read_table(data: bytes | pa.Buffer) -> pa.Table:
    return pa.ipc.open_stream(data).read_all()


def with_valid_text(table: pa.Table) -> pa.Table:
    """Spark lets a string hold any bytes. Those that are not UTF-8 become U+FFFD, however deeply nested."""
    columns = [pa.chunked_array(map(_repaired, column.chunks), column.type) for column in table.columns]
    return pa.table(columns, schema=table.schema)


def _repaired(values: pa.Array) -> pa.Array:
    with suppress(pa.ArrowInvalid):
        values.validate(full=True)
        return values
    # A copy, so that it is no slice of a longer array.
    values = pa.concat_arrays([values])
    kind, nulls = values.type, values.is_null()
    if pa.types.is_struct(kind):
        return pa.StructArray.from_arrays(
            list(map(_repaired, values.flatten())), fields=list(kind), mask=nulls
        )
    if pa.types.is_nested(kind):
        children = [_repaired(values.values)]
        return pa.Array.from_buffers(
            kind, len(values), values.buffers()[: kind.num_buffers], children=children
        )
    texts = values.cast(pa.large_binary()).to_pylist()
    return pa.array([None if text is None else text.decode(errors="replace") for text in texts], kind)
