from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from sparkloom.tasks.base import Task, input_column, training_column
from sparkloom_protos.errors import PlanError
from sparkloom_protos.v1 import text_tasks_pb2


@dataclass(frozen=True, kw_only=True)
class ZeroShotClassification(Task):
    """Your own labels for a text, from a model that was trained for natural language inference.

    Attributes:
        text: The column of texts.
        labels: The labels to choose from. Required.
        hypothesis_template: The claim that is tested for each label, which stands in for {}.
        multi_label: Judges each label on its own, so that a text may have any number of them.
        label: For `evaluate`, the column with the right labels.
        max_length: Tokens of a text past this are cut off. By default, the model's limit.
    """

    text: str = input_column("text")
    labels: Sequence[str] = ()
    hypothesis_template: str = "This example is {}."
    multi_label: bool = False
    label: str = training_column("label")
    max_length: int | None = None

    _message_type = text_tasks_pb2.ZeroShotClassification
    _kind = "zero_shot_classification"
    _pipeline_tag = "zero-shot-classification"
    _trains = False
    _rows_per_call = 512

    def _values(self) -> dict[str, Any]:
        if isinstance(self.labels, str):
            raise PlanError(f"labels must be a list, not {self.labels!r:.80}.")
        return super()._values()
