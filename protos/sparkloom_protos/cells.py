"""A table's cell as the text that a prompt shows. Spark and Python write it alike."""

from __future__ import annotations

import dataclasses
import json
import math
from collections.abc import Mapping
from datetime import datetime
from decimal import Decimal
from typing import Any

from sparkloom_protos.errors import DataError, to_wire

NOT_TEXT = (
    "A cell holds bytes that are not text, such as an image's, and this model reads only text. "
    "Name another column, or decode the bytes to a string."
)


def is_binary(value: Any) -> bool:
    """Whether it is bytes that are no text, as an image's are."""
    try:
        return isinstance(value, bytes | bytearray) and "\0" in value.decode()
    except UnicodeError:
        return True


def cell_text(value: Any) -> str:
    """A dict, a list or anything like them is JSON."""
    if is_binary(value):
        raise DataError(NOT_TEXT)
    if isinstance(value, bytes | bytearray):
        return value.decode()
    value = plain(value)
    return _json(value) if isinstance(value, bool | list | dict | None) else str(value)


def cell_expression(column: Any, functions: Any) -> Any:
    """`cell_text` for a Spark Column. Spark keeps only the branch for the column's type."""
    kind, text = functions.typeof(column), column.cast("string")
    # In two pieces, or any error that prints the plan would be taken for this one.
    wire = to_wire(DataError(NOT_TEXT))
    refusal = functions.raise_error(functions.concat(functions.lit(wire[:5]), functions.lit(wire[5:])))
    unreadable = ~functions.is_valid_utf8(text) | text.contains(functions.char(functions.lit(0)))
    # to_json takes no plain value, but takes an array of anything. A variant's cast is JSON already.
    listed = functions.to_json(functions.array(column), {"ignoreNullFields": "false"})
    as_json = functions.regexp_extract(listed, "(?s)^.(.*).$", 1)
    return (
        functions.when((kind == "binary") & unreadable, refusal)
        .when(kind.rlike("[:<,]binary[,>]") & column.isNotNull(), refusal)
        .when(kind.rlike("^(struct|array|map)<") & column.isNotNull(), as_json)
        .otherwise(text)
    )


def plain(value: Any) -> Any:
    """A record of any class as a dict, and a sequence as a list. What they hold is left as it is."""
    for method in ("asDict", "_asdict", "model_dump", "tolist"):
        if callable(convert := getattr(value, method, None)):
            return convert()
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return dict(value)
    return list(value) if isinstance(value, tuple) else value


def _json(value: Any) -> str:
    value = plain(value)
    if isinstance(value, dict):
        return "{" + ",".join(f"{_json(cell_text(key))}:{_json(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_json, value)) + "]"
    if isinstance(value, bytes | bytearray) or hasattr(value, "getexif"):
        raise DataError(NOT_TEXT)
    if isinstance(value, Decimal) and value.is_finite():
        return str(value)
    if isinstance(value, datetime):
        value = value.isoformat(timespec="milliseconds").replace("+00:00", "Z")
    elif isinstance(value, float) and not math.isfinite(value):
        value = json.dumps(value)
    return json.dumps(value, ensure_ascii=False, default=str)
