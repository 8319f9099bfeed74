"""The task of a cascade's student."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from sparkloom.data.media import image_bytes, is_image
from sparkloom.tasks.base import Task, input_column, training_column
from sparkloom_protos.rules import probe_roles
from sparkloom_protos.v1 import tasks_pb2


@dataclass(frozen=True, kw_only=True)
class ProbeClassification(Task):
    """A label from a small classifier on an embedding model's vectors. A cascade stores its student so.

    A student knows its task, so name this one only to have it read other columns.

    Attributes:
        text: The first column that a student of texts reads.
        text_pair: The second, if it reads several.
        image: The column that a student of images reads.
        label: For `evaluate`, the column with the right labels.
    """

    text: str | None = input_column(None)
    text_pair: str | None = input_column(None)
    image: str | None = input_column(None)
    label: str = training_column("label")

    _message_type = tasks_pb2.ProbeClassification
    _kind = "probe_classification"
    _trains = False
    # transformers would open its download without the probe.
    _has_base_model = False

    @classmethod
    def _for(cls, spec: Any) -> type[Task]:
        return _OfImages if spec.image else cls

    @classmethod
    def _columns_in(cls, spec: Any) -> dict[str, str]:
        return {column: role for role, column in probe_roles(spec).items()} | {spec.label or "label": "label"}


class _OfImages(ProbeClassification):
    _rows_per_call = 512

    @classmethod
    def _prepare_inputs(cls, values: Sequence[Any]) -> Sequence[Any]:
        """A list is a chat, or several images."""
        return [
            [image_bytes(each) if is_image(each) else each for each in value]
            if isinstance(value, list)
            else image_bytes(value)
            for value in values
        ]
