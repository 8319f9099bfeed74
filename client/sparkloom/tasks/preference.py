from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from sparkloom.options.messages import with_template_arguments
from sparkloom.tasks.base import Task, input_column, training_column
from sparkloom_protos.v1 import text_tasks_pb2


@dataclass(frozen=True, kw_only=True)
class Preference(Task):
    """Teaches a language model to prefer one answer to another, by DPO. It then generates as CausalLM does.

    Attributes:
        prompt: The column of prompts: strings, or arrays of chat messages. If the data has no column
            "prompt", both answers must begin with theirs.
        chosen: The column of better answers: strings, messages, or chats that end with them.
        rejected: The column of worse answers.
        tools: The column with the JSON schemas of the tools that each chat may call. Null means none.
        beta: How closely the model stays to the one that it starts from.
        chat: Whether strings are turns of a chat. By default, only if one of the columns holds chats.
        chat_template_kwargs: More variables for the chat template.
        max_length: The most tokens in a prompt and its answer. By default, the model's limit.
    """

    prompt: str = input_column("prompt", cells="text_or_chats")
    chosen: str = training_column("chosen", cells="text_or_chats")
    rejected: str = training_column("rejected", cells="text_or_chats")
    tools: str | None = input_column(None)
    beta: float = 0.1
    chat: bool | None = None
    chat_template_kwargs: Mapping[str, Any] | None = None
    max_length: int | None = None

    _message_type = text_tasks_pb2.Preference
    _kind = "preference"
    _generates = True
    _pipeline_tag = "text-generation"
    _rows_per_call = 512
    _optional_input = "tools"
    _optional_columns = frozenset({"prompt"})

    def _values(self) -> dict[str, Any]:
        return with_template_arguments(super()._values())
