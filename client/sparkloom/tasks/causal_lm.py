from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from sparkloom.options.messages import with_template_arguments
from sparkloom.tasks.base import Task, input_column, training_column
from sparkloom_protos.v1 import text_tasks_pb2


@dataclass(frozen=True, kw_only=True)
class CausalLM(Task):
    """Continues a text, completes a prompt or answers a chat.

    Name the columns of one of the three forms. With none named, it reads the column "text".

    Attributes:
        text: The column of plain texts. Every token is trained.
        prompt: The column of prompts: strings, or arrays of chat messages.
        completion: The column with what follows each prompt. Only this is trained.
        messages: The column of chats: arrays of role and content. The assistant's turns are trained.
        tools: The column with the JSON schemas of the tools that each chat may call. Null means none.
        chat_template_kwargs: More variables for the chat template, such as {"enable_thinking": false}.
            The stored model uses them when it generates, too.
        max_length: The most tokens in a training example. By default, the model's limit. Generation
            always uses the model's whole context.
        packing: Joins plain texts into blocks of max_length for training, so that none is cut off. By
            default a block has at most 1,024 tokens.
        append_eos: Whether a text or completion is followed by the end token, so that the model
            learns to stop. A chat's template decides for itself.
    """

    text: str | None = input_column(None)
    prompt: str | None = input_column(None, cells="text_or_chats")
    completion: str | None = training_column(None, cells="text_or_chats")
    messages: str | None = input_column(None)
    tools: str | None = input_column(None)
    chat_template_kwargs: Mapping[str, Any] | None = None
    max_length: int | None = None
    packing: bool = False
    append_eos: bool = True

    _message_type = text_tasks_pb2.CausalLM
    _kind = "causal_lm"
    _generates = True
    _pipeline_tag = "text-generation"
    _rows_per_call = 512
    _optional_input = "tools"

    def _values(self) -> dict[str, Any]:
        return with_template_arguments(super()._values())

    @classmethod
    def _columns_in(cls, spec: Any) -> dict[str, str]:
        if spec.prompt or spec.completion:
            pair = {spec.prompt or "prompt": "prompt", spec.completion or "completion": "completion"}
            return pair | ({spec.tools: "tools"} if spec.tools else {})
        return super()._columns_in(spec) or {"text": "text"}
