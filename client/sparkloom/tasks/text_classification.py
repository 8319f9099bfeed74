from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from sparkloom.tasks.base import Task, class_weights_json, input_column, training_column
from sparkloom_protos.v1 import tasks_pb2


@dataclass(frozen=True, kw_only=True)
class TextClassification(Task):
    """One or several labels, or a number, for a text or a pair of texts.

    Attributes:
        text: The column of texts.
        label: The column of labels. Predictions come back in its type.
        text_pair: The column with the second text of each pair.
        problem_type: By default the label column decides: an array of labels is multi-label, and
            floating point is regression.
        max_length: Tokens past this are cut off. By default, the model's limit.
        class_weights: Each label's weight in the loss, or "balanced" for the inverse of its frequency.
        label_names: The model's classes, in order. Integer labels, and the positions of multi-hot labels,
            stand for them.
    """

    text: str = input_column("text")
    label: str = training_column("label")
    text_pair: str | None = input_column(None)
    problem_type: (
        Literal["single_label_classification", "multi_label_classification", "regression"] | None
    ) = None
    max_length: int | None = None
    class_weights: Mapping[Any, float] | Literal["balanced"] | None = None
    label_names: Sequence[str] | None = None

    _message_type = tasks_pb2.TextClassification
    _kind = "text_classification"
    _regresses = True
    _pipeline_tag = "text-classification"
    _takes_pairs = True

    def _values(self) -> dict[str, Any]:
        return {**super()._values(), "class_weights": class_weights_json(self.class_weights)}
