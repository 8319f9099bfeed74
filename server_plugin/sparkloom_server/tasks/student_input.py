"""From the inputs of a cascade's large model to the one text or image that its student reads."""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any

import numpy as np
import pyarrow as pa

from sparkloom_protos.cells import CELL_TYPE
from sparkloom_protos.chats import is_turn
from sparkloom_protos.errors import DataError, PlanError
from sparkloom_server.executor.failures import RowError
from sparkloom_server.models.backend import Chat, Image, Message, Part, Text
from sparkloom_server.store.arrow_streams import with_valid_text
from sparkloom_server.tasks.columns import is_list
from sparkloom_server.tasks.text.chats.cells import holds_files, parts_of_cell
from sparkloom_server.tasks.text.chats.messages import is_chat, is_json_chat, read_chat
from sparkloom_server.tasks.text.chats.parts import Decoded, parts_of

_INSTRUCTING = ("system", "developer")


def chosen_inputs(
    types: Sequence[pa.DataType], *, images: bool | None = None, sample: Sequence[pa.Array] = ()
) -> tuple[bool, list[int]]:
    """Whether the student reads an image, and the places of the inputs that it reads.

    `sample` has some rows of each input. Only they tell whether a chat or a template's cell holds an image,
    and whether bytes are text.
    """
    seen = [_parts_in(column) for column in sample] or [[] for _ in types]
    pictured, written, unseen = [], [], []
    for place, (kind, rows) in enumerate(zip(types, seen, strict=True)):
        found = [part for parts in rows for part in parts or ()]
        has_image = any(isinstance(part, Image) for part in found) if found else holds_files(kind)
        if has_image:
            pictured.append(place)
        if not has_image or any(isinstance(part, Text) and not isinstance(part, Decoded) for part in found):
            written.append(place)
        if not found and (kind == CELL_TYPE or is_chat(kind)):
            unseen.append(place)
    if images or (images is None and pictured):
        if not pictured + unseen:
            raise PlanError("The student reads images, and the large model is given none.", option="student")
        return True, (pictured + unseen)[:1]
    if not written:
        raise PlanError("The student reads text, and the large model is given only images.", option="student")
    return False, written


def student_input(cells: Sequence[pa.Array], *, images: bool) -> pa.Array:
    """A text or an image's bytes for each row. Null where a cell is null, or has nothing of that kind."""
    read = _image if images else _text
    rows = zip(*map(_parts_in, cells), strict=True)
    values = [None if None in row else read([part for parts in row for part in parts]) for row in rows]
    return pa.array(values, pa.large_binary() if images else pa.large_string())


def _image(parts: list[Part]) -> bytes | None:
    # An image in one of Netpbm's plain formats is valid text.
    files = (part.text.encode() if isinstance(part, Decoded) else part[0] for part in parts)
    return next((file for file in files if isinstance(file, bytes)), None)


def _text(parts: list[Part]) -> str | None:
    texts = [part.text for part in parts if isinstance(part, Text)]
    # JSON can spell half of a surrogate pair, which Arrow cannot hold.
    return "\n".join(texts).encode(errors="replace").decode() if texts else None


def _parts_in(column: pa.Array | pa.ChunkedArray) -> list[Any]:
    """For each row, its texts and images. None for a row that is null or cannot be read."""
    rows: list[list[Part] | None] = []
    for cell in with_valid_text(pa.table({"cell": column}))["cell"]:
        rows.append(None)
        # Such as a date past the year 9999, or a chat that names an image by its address.
        with suppress(RowError, DataError, ValueError, OverflowError, RecursionError):
            if (value := cell.as_py(maps_as_pydicts="lossy")) is not None:
                rows[-1] = _parts(value, column.type)
    return rows


def _parts(value: Any, kind: pa.DataType) -> list[Part]:
    if is_list(kind) and any(map(_is_turn, value)):
        return _of_chat(read_chat(value))
    if isinstance(value, datetime | float):
        return [Text(_as_spark_casts(value, kind))]
    parts = parts_of_cell(value, kind)
    match parts:
        case [Text(text)] if is_json_chat(text):
            return _of_chat(read_chat(text))
    return parts


def _as_spark_casts(value: datetime | float, kind: pa.DataType) -> str:
    """In a job, Spark has made text of a template's cells. A stored student must read the same."""
    if isinstance(value, datetime):
        return value.replace(tzinfo=None).isoformat(" ", "microseconds").rstrip("0").removesuffix(".")
    number = np.float32(value) if pa.types.is_float32(kind) else np.float64(value)
    if not math.isfinite(value):
        return json.dumps(value)
    if value == 0 or 1e-3 <= abs(value) < 1e7:
        return np.format_float_positional(number, trim="0")
    return np.format_float_scientific(number, trim="0", exp_digits=1).replace("+", "").upper()


def _is_turn(item: Any) -> bool:
    return is_json_chat(item) if isinstance(item, str) else is_turn(item)


def _of_chat(chat: Chat) -> list[Part]:
    """What differs from row to row comes first, since an embedding model reads only a text's start."""
    turns = [message for message in reversed(chat) if message["role"] not in _INSTRUCTING]
    question = next((message for message in turns if message["role"] == "user"), None)
    asked = _of_message(question) if question else []
    # A prompt that was filled from a table is the same in every row, but for its cells.
    if any(isinstance(part, Text) and part.is_cell for part in asked):
        return [part for part in asked if not isinstance(part, Text) or part.is_cell]
    return asked + [part for message in turns if message is not question for part in _of_message(message)]


def _of_message(message: Message) -> list[Part]:
    content = message.get("content")
    return list(parts_of(message)) or ([] if content is None else [Text(str(content))])
