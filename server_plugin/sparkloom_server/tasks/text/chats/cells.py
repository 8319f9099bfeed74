"""Prompts that were filled from a table: making them, and cutting their cells so that they fit."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import pyarrow as pa

from sparkloom_protos.errors import PlanError
from sparkloom_protos.templates import PromptTemplate, as_text
from sparkloom_protos.v1.inference_pb2 import InferenceOptions
from sparkloom_server.tasks.text.chats.messages import ASSISTANT, Chat, Filled

TEMPLATE_OPTIONS = frozenset({"template", "system", "examples"})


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
    chats = []
    for values in zip(*(column.to_pylist(maps_as_pydicts="lossy") for column in rows.columns), strict=True):
        cells, parts = dict(zip(template.columns, map(as_text, values), strict=True)), []
        for text, column in template.pieces:
            parts += [(text, False), *([(cells[column], True)] if column else [])]
        chats.append([*opening, {"role": "user", "content": Filled(parts)}])
    return chats


def has_cells(chat: Chat) -> bool:
    return any(isinstance(message.get("content"), Filled) for message in chat)


def fit_cells(encode: Callable[[Chat], list[int]], chat: Chat, room: Room) -> tuple[list[int], bool]:
    """The chat's tokens, and whether it was cut. The longest cells lose their ends first."""
    filled = [message["content"] for message in chat if isinstance(message.get("content"), Filled)]
    longest = max((content.longest_cell for content in filled), default=0)

    @cache
    def ids(characters: int) -> list[int]:
        return encode([_cut(message, characters) for message in chat])

    # Doubling, so that a cell of many megabytes is never tokenized whole.
    characters = min(longest, 8 * room.most)
    while characters < longest and len(ids(characters)) <= room.most:
        characters = min(longest, 2 * characters)
    if len(ids(characters)) <= room.wanted:
        return ids(characters), False
    if len(ids(0)) >= room.most:
        raise PlanError(
            f"The prompt has {len(ids(0)):,} tokens without its cells, and there is room for {room.most:,}. "
            "Shorten the instruction or the examples."
        )
    if len(ids(characters)) <= (limit := room.beside(len(ids(0)))):
        return ids(characters), False
    return ids(bisect_right(range(characters), limit, key=lambda count: len(ids(count))) - 1), True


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


def _cut(message: dict[str, object], characters: int) -> dict[str, object]:
    content = message.get("content")
    return {**message, "content": content.cut(characters)} if isinstance(content, Filled) else message
