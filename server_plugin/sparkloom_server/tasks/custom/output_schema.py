"""The declared type of a custom model's prediction, and fitting the model's output to it."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from sparkloom_protos.errors import PlanError, UserCodeError, suggest
from sparkloom_server.tasks.custom.user_code import describe

_SCALARS = {
    **{"float": pa.float32(), "real": pa.float32(), "double": pa.float64()},
    **{"tinyint": pa.int8(), "byte": pa.int8(), "smallint": pa.int16(), "short": pa.int16()},
    **{"int": pa.int32(), "integer": pa.int32(), "bigint": pa.int64(), "long": pa.int64()},
    **{"boolean": pa.bool_(), "string": pa.string(), "binary": pa.binary()},
}
_MAX_NESTING = 16


def parse_schema(ddl: str) -> pa.DataType:
    """One type, such as "array<float>", or fields, such as "code array<float>, error double".

    pyspark's own parser needs a session, which an executor does not have.
    """
    tokens = re.findall(r"`[^`]+`|\w+|\S", ddl)[::-1]

    def fail(problem: str) -> PlanError:
        return PlanError(f"output_schema {ddl[:200]!r} {problem}")

    def accept(symbol: str) -> bool:
        return bool(tokens) and tokens[-1] == symbol and bool(tokens.pop())

    def word() -> str:
        if not tokens or not re.fullmatch(r"`[^`]+`|\w+", tokens[-1]):
            raise fail('lacks a name or a type. Write it as "array<float>" or "label int, score float".')
        return tokens.pop().strip("`")

    def fields(depth: int) -> pa.DataType:
        found: dict[str, pa.DataType] = {}
        while not found or accept(","):
            name = word()
            if name in found:
                raise fail(f"has the field {name!r} twice.")
            accept(":")
            found[name] = one_type(depth)
        return pa.struct(found)

    def one_type(depth: int) -> pa.DataType:
        name = word().lower()
        if name in _SCALARS:
            return _SCALARS[name]
        if name not in ("array", "struct"):
            raise fail(f"has the type {name!r}. {suggest(name, [*_SCALARS, 'array', 'struct'])}")
        if depth == _MAX_NESTING:
            raise fail(f"is nested more than {_MAX_NESTING} deep.")
        if accept("<"):
            inner = pa.list_(one_type(depth + 1)) if name == "array" else fields(depth + 1)
            if accept(">"):
                return inner
        raise fail(f"needs {name}<...>, with both brackets.")

    kind = fields(0) if len(tokens) > 1 and tokens[-2] != "<" else one_type(0)
    if tokens:
        raise fail(f"has {tokens[-1]!r} where it should end.")
    return kind


def to_arrow(value: Any, kind: pa.DataType, rows: int, place: str = "The output") -> pa.Array:
    """A batch's output as one value a row. A struct takes a dict, or a tuple in the order of its fields."""
    if pa.types.is_struct(kind) and not isinstance(value, list):
        parts = _by_field(value, kind.names, place)
        columns = [
            to_arrow(parts[field.name], field.type, rows, f"The field {field.name!r}") for field in kind
        ]
        return pa.StructArray.from_arrays(columns, fields=list(kind))
    is_sized = isinstance(value, torch.Tensor | np.ndarray | list) and getattr(value, "ndim", 1) > 0
    if not is_sized or len(value) != rows:
        raise _mismatch(place, value, f"a value for each of {rows} rows")
    try:
        return pa.array(value, kind) if isinstance(value, list) else _nested(_as_numpy(value), kind)
    except (pa.ArrowException, TypeError, ValueError, OverflowError) as error:
        raise _mismatch(place, value, f"{kind} ({error})") from None


def _by_field(value: Any, names: list[str], place: str) -> Mapping[str, Any]:
    if isinstance(value, Mapping):
        for name in names:
            if name not in value:
                raise UserCodeError(
                    f"{place} lacks output_schema's {name!r}. {suggest(name, map(str, value))}"
                )
        return value
    parts = value if isinstance(value, tuple) else (value,)
    if len(parts) != len(names):
        raise _mismatch(place, value, f"a dict with {', '.join(names)}")
    return dict(zip(names, parts, strict=True))


def _as_numpy(value: torch.Tensor | np.ndarray) -> np.ndarray:
    if isinstance(value, np.ndarray):
        return value
    return (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)


def _nested(values: np.ndarray, kind: pa.DataType) -> pa.Array:
    """The innermost array takes all the dimensions that are left."""
    if not pa.types.is_list(kind):
        if values.size != len(values):
            raise ValueError("it has several numbers a row")
        return pa.array(values.reshape(-1)).cast(kind)
    if values.ndim == 1 or not pa.types.is_list(kind.value_type):
        values = values.reshape(len(values), int(np.prod(values.shape[1:])))
    rows, width, *rest = values.shape
    offsets = np.arange(rows + 1, dtype=np.int32) * width
    return pa.ListArray.from_arrays(offsets, _nested(values.reshape(rows * width, *rest), kind.value_type))


def _mismatch(place: str, value: Any, wanted: str) -> UserCodeError:
    return UserCodeError(
        f"{place} is {describe(value)}, but output_schema needs {wanted}. Change it, or pass output_fn."
    )
