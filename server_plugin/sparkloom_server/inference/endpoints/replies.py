"""What is read of OpenAI's replies. The official client's own classes check nothing, and cost more CPU."""

from __future__ import annotations

import base64
import json
from typing import Annotated, Any

import msgspec
import numpy as np
from msgspec import Struct

from sparkloom_server.inference.endpoints.messages import mended
from sparkloom_server.inference.metering.receipts import Spent

_Count = Annotated[int, msgspec.Meta(ge=0, le=2**32)]
_NOT_EMPTY = msgspec.Meta(min_length=1)


class _Usage(Struct):
    prompt_tokens: _Count | None = None
    completion_tokens: _Count | None = None


class _Reply(Struct, kw_only=True):
    usage: _Usage | None = None

    @property
    def spent(self) -> Spent:
        usage = self.usage or _Usage()
        tokens = (usage.prompt_tokens or 0, usage.completion_tokens or 0)
        return Spent(1, *tokens, uncounted_calls=int(not any(tokens)))


class _Message(Struct):
    content: str | None = None
    refusal: str | None = None
    tool_calls: list[Any] | None = None


class _Choice(Struct):
    message: _Message = msgspec.field(default_factory=_Message)
    text: str | None = None
    finish_reason: str | None = None


class Written(_Reply):
    choices: Annotated[list[_Choice], _NOT_EMPTY]

    def answer(self) -> list[str] | str:
        """The text and why it ended, or else the row's error."""
        choice, message = self.choices[0], self.choices[0].message
        if message.refusal:
            return f"The model declined to answer: {message.refusal:.300}"
        if choice.finish_reason in ("content_filter", "error", "abort"):
            return f"The endpoint gave up on this row ({choice.finish_reason})."
        calls = json.dumps(message.tool_calls, ensure_ascii=False) if message.tool_calls else ""
        text = "\n".join(filter(None, [choice.text, message.content, calls]))
        return [mended(text), "length" if choice.finish_reason == "length" else "stop"]


class _Vector(Struct):
    index: int
    # Some servers give numbers, although they were asked for base64.
    embedding: str | list[float | None]

    def answer(self) -> bytes | str:
        try:
            if isinstance(self.embedding, str):
                values = np.frombuffer(base64.b64decode(self.embedding), "<f4")
            else:
                values = np.array(self.embedding, "<f4")
        except ValueError:
            return "The endpoint's vector for this row cannot be read."
        is_sound = len(values) and np.isfinite(values).all()
        return values.tobytes() if is_sound else "The endpoint's vector for this row is empty, or not finite."


class Embedded(_Reply):
    data: Annotated[list[_Vector], _NOT_EMPTY]

    def answers(self, count: int) -> list[bytes | str] | None:
        """Each vector in float32, or its row's error. None unless there is one for each text."""
        by_index = {each.index: each for each in self.data}
        if len(self.data) != count or by_index.keys() != set(range(count)):
            return None
        return [by_index[index].answer() for index in range(count)]
