"""Prompts that were filled from a table: making them, and cutting their cells so that they fit."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import pyarrow as pa

from sparkloom_protos.cells import CELL_TYPE, cell_text, is_binary
from sparkloom_protos.errors import PlanError
from sparkloom_protos.templates import PromptTemplate
from sparkloom_protos.v1.inference_pb2 import InferenceOptions
from sparkloom_server.executor.failures import RowError
from sparkloom_server.models.backend import Chat, Message, Part, Text
from sparkloom_server.tasks.columns import is_list
from sparkloom_server.tasks.text.chats.messages import ASSISTANT, has_images
from sparkloom_server.tasks.text.chats.parts import cell_parts, content_of, parts_of

TEMPLATE_OPTIONS = frozenset({"template", "system", "examples"})
_VARIANT = {("value", pa.binary()), ("metadata", pa.binary())}


class NoRoom(RowError):
    """A chat is too long, and has nothing more that may be cut."""


@dataclass(frozen=True)
class Room:
    """The tokens that a prompt may have."""

    # So many leave all that the answer may need.
    wanted: int
    # A long answer gives way, until it has half of what the instruction leaves of this.
    most: int

    def beside(self, instruction: int) -> int:
        return max(self.wanted, (self.most + instruction + 1) // 2)


def template_of(options: InferenceOptions) -> PromptTemplate | None:
    """A system message or examples need no template if a row is one text."""
    if not any(map(options.HasField, TEMPLATE_OPTIONS)):
        return None
    text = options.template if options.HasField("template") else "{text}"
    return PromptTemplate(text, options.system, options.examples)


def roles_of(template: PromptTemplate) -> tuple[str, ...]:
    return tuple(f"{{{column}}}" for column in template.columns)


def filled_chats(template: PromptTemplate, rows: pa.Table) -> list[Chat]:
    opening = [{"role": role, "content": content} for role, content in template.opening]
    pieces = [(Text(text), column) for text, column in template.pieces]
    chats = list[Chat]()
    for values in zip(*map(_cells, rows.columns), strict=True):
        cells, parts = dict(zip(template.columns, values, strict=True)), list[Any]()
        for text, column in pieces:
            parts += [text, *cells[column]] if column else [text]
        chats.append([*opening, {"role": "user", "content": content_of(parts)}])
    return chats


def _cells(column: pa.ChunkedArray) -> list[list[Part]]:
    kind = column.type
    return [parts_of_cell(cell, kind) for cell in column.to_pylist(maps_as_pydicts="lossy")]


def parts_of_cell(cell: Any, kind: pa.DataType) -> list[Part]:
    if pa.types.is_struct(kind) and kind.names == CELL_TYPE.names:
        return cell_parts(*cell.values())
    # A SQL function is given its arguments with the types that they have.
    if _is_bytes(kind):
        return cell_parts(None if is_binary(cell) else cell_text(cell), [cell])
    if holds_files(kind):
        listed = cell if is_list(kind) else [cell]
        return cell_parts(None, [each["bytes"] if isinstance(each, dict) else each for each in listed])
    return cell_parts(cell_text(_as_in_spark(cell, kind)), None)


def holds_files(kind: pa.DataType) -> bool:
    return _is_file(kind.value_type if is_list(kind) else kind)


def _is_bytes(kind: pa.DataType) -> bool:
    return pa.types.is_binary(kind) or pa.types.is_large_binary(kind)


def _is_file(kind: pa.DataType) -> bool:
    return _is_bytes(kind["bytes"].type if pa.types.is_struct(kind) and "bytes" in kind.names else kind)


def _as_in_spark(value: Any, kind: pa.DataType) -> Any:
    if value is None:
        return None
    if pa.types.is_struct(kind) and {(each.name, each.type) for each in kind} == _VARIANT:
        from pyspark.sql.types import VariantVal

        return VariantVal(value["value"], value["metadata"]).toPython()
    if pa.types.is_struct(kind):
        return {each.name: _as_in_spark(value[each.name], each.type) for each in kind}
    if pa.types.is_map(kind):
        return {key: _as_in_spark(item, kind.item_type) for key, item in value.items()}
    if is_list(kind):
        return [_as_in_spark(item, kind.value_type) for item in value]
    # As a double, 0.1 would gain ten digits.
    return float(str(np.float32(value))) if pa.types.is_float32(kind) else value


def has_cells(chat: Chat) -> bool:
    return bool(_cell_lengths(chat))


def _cell_lengths(chat: Chat) -> list[int]:
    return [len(part.text) for message in chat for part in parts_of(message) if _is_cell(part)]


def _is_cell(part: Any) -> bool:
    return isinstance(part, Text) and part.is_cell


def fit_cells(encode: Callable[[Chat], list[int]], chat: Chat, room: Room) -> tuple[list[int], bool]:
    """The chat's tokens, and whether it was cut. The longest cells lose their ends first."""
    ids = cache(lambda characters: encode(_cut(chat, characters)))
    characters, cut = _longest_cell(ids, chat, room)
    return ids(characters), cut


def with_fitting_cells(encode: Callable[[Chat], list[int]], chat: Chat, room: Room) -> tuple[Chat, bool]:
    """As `fit_cells`, but gives the chat."""
    characters, cut = _longest_cell(cache(lambda count: encode(_cut(chat, count))), chat, room)
    return _cut(chat, characters), cut


def _longest_cell(ids: Callable[[int], list[int]], chat: Chat, room: Room) -> tuple[int, bool]:
    longest = max(_cell_lengths(chat), default=0)
    # Doubling, so that a cell of many megabytes is never tokenized whole.
    characters = min(longest, 8 * room.most)
    while characters < longest and len(ids(characters)) <= room.most:
        characters = min(longest, 2 * characters)
    if len(ids(characters)) <= room.wanted:
        return characters, False
    if len(ids(0)) >= room.most and (has_images(chat) or not has_cells(chat)):
        raise NoRoom(f"A chat has more than the {room.most:,} tokens that there is room for.")
    if len(ids(0)) >= room.most:
        raise PlanError(
            f"The prompt has {len(ids(0)):,} tokens without its cells, and there is room for {room.most:,}. "
            "Shorten the instruction or the examples."
        )
    if len(ids(characters)) <= (limit := room.beside(len(ids(0)))):
        return characters, False
    return bisect_right(range(characters), limit, key=lambda count: len(ids(count))) - 1, True


def as_plain_text(chat: Chat) -> str:
    """For a model with no chat template: paragraphs, in which an answer follows its question."""
    text = ""
    for message in chat:
        if message["role"] != ASSISTANT:
            text += "\n\n" if text else ""
        elif not text[-1:].isspace():
            text += " "
        text += str(message.get("content", ""))
    return text


def _cut(chat: Chat, characters: int) -> Chat:
    def cut(message: Message) -> Message:
        parts = tuple(Text(each.text[:characters]) if _is_cell(each) else each for each in parts_of(message))
        return {
            **message,
            "content": parts if has_images([message]) else "".join(each.text for each in parts),
        }

    return [cut(message) if parts_of(message) else message for message in chat]
