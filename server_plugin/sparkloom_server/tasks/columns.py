"""Checking the types of a task's columns."""

from __future__ import annotations

import pyarrow as pa

from sparkloom_protos.errors import DataError

# Roles in which a null means "none", rather than a row to skip.
NULLABLE_ROLES = frozenset({"tools"})
# A role of training rows, a column of their examples and a key of their batches: a teacher's probabilities.
TEACHER = "teacher"


def is_text(kind: pa.DataType) -> bool:
    return pa.types.is_string(kind) or pa.types.is_large_string(kind)


def is_list(kind: pa.DataType) -> bool:
    return pa.types.is_list(kind) or pa.types.is_large_list(kind)


def is_number(kind: pa.DataType) -> bool:
    return pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind)


def require_files(schema: pa.Schema, role: str) -> None:
    """Bytes, or a struct with them as `datasets` has it."""
    kind = schema.field(role).type
    if pa.types.is_struct(kind) and kind.get_field_index("bytes") >= 0:
        kind = kind.field("bytes").type
    if not (pa.types.is_binary(kind) or pa.types.is_large_binary(kind)):
        raise DataError(
            f"The {role} column holds {kind}, not the bytes of {role} files. Read them with "
            'spark.read.format("binaryFile"), whose column is "content".'
        )


def files_of(rows: pa.Table, role: str) -> pa.ChunkedArray:
    require_files(rows.schema, role)
    return (
        rows.select([role]).flatten()[f"{role}.bytes"] if pa.types.is_struct(rows[role].type) else rows[role]
    )


def require_text(schema: pa.Schema, *roles: str) -> None:
    for role in roles:
        if not is_text(kind := schema.field(role).type):
            raise DataError(f"The {role} column holds {kind}, not text. Cast it to string, or name another.")


def texts_of(rows: pa.Table, role: str) -> list[str]:
    require_text(rows.schema, role)
    return rows[role].to_pylist()
