from __future__ import annotations

from dataclasses import dataclass

from sparkloom.tasks.base import Task, input_column, training_column
from sparkloom_protos.v1 import text_tasks_pb2


@dataclass(frozen=True, kw_only=True)
class Reranking(Task):
    """How well a passage answers a query, from a cross-encoder that reads both.

    Attributes:
        text: The column of queries. Rows with the same query are ranked against one another.
        text_pair: The column of passages.
        label: The column that says whether each is relevant: a boolean, or a number that is above 0 if so.
        max_length: Tokens past this are cut off. By default, the model's limit.
        chat: False leaves out the chat template, which is otherwise used wherever `CrossEncoder` uses it.
    """

    text: str = input_column("text")
    text_pair: str = input_column("text_pair")
    label: str = training_column("label", cells="relevance")
    max_length: int | None = None
    chat: bool | None = None

    _message_type = text_tasks_pb2.Reranking
    _kind = "reranking"
    _takes_prompt = True
    _pipeline_tag = "text-ranking"
