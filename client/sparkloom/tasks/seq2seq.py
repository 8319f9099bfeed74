from __future__ import annotations

from dataclasses import dataclass

from sparkloom.tasks.base import Task, input_column, training_column
from sparkloom_protos.v1 import text_tasks_pb2


@dataclass(frozen=True, kw_only=True)
class Seq2Seq(Task):
    """Writes one text from another, with an encoder and a decoder such as T5's or BART's.

    Attributes:
        text: The column of inputs.
        label: The column of target texts.
        prefix: Put before every input, in training and in inference, such as "summarize: ".
        max_length: An input's tokens past this are cut off. By default, the model's limit.
        max_target_length: The same for a target in training.
    """

    text: str = input_column("text")
    label: str = training_column("label", cells="text")
    prefix: str | None = None
    max_length: int | None = None
    max_target_length: int | None = None

    _message_type = text_tasks_pb2.Seq2Seq
    _kind = "seq2seq"
    _generates = True
    _rows_per_call = 512
