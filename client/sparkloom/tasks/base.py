"""What a task declares. Exports, flags and the reading of files all follow from that."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

from sparkloom.options.base import Options
from sparkloom.options.messages import as_json, with_template_arguments


class Role(NamedTuple):
    """A task's field that names a column."""

    default: str | None
    is_input: bool = False
    # How the command line reads the column's cells: see `Converter` in cli/columns.py. By default as the
    # field's name suggests (label, labels, image, boxes, messages), and otherwise as text.
    cells: str | None = None


def input_column(default: str | None, *, cells: str | None = None) -> Any:
    """Declares a field that names a column which the model is called on."""
    return dataclasses.field(default=default, metadata={"role": Role(default, True, cells)})


def training_column(default: str | None, *, cells: str | None = None) -> Any:
    """Declares a field that names a column which only training and evaluation read."""
    return dataclasses.field(default=default, metadata={"role": Role(default, False, cells)})


class Task(Options):
    """What a model is for, and which columns it reads."""

    # The options of a task that only predicts are flags of `sparkloom predict`.
    _trains: ClassVar[bool] = True
    # Whether it starts from a transformers model, and so is one when it is downloaded.
    _has_base_model: ClassVar[bool] = True
    # Whether it writes text, for a text, a prompt or a chat, whichever of these it was trained on.
    _generates: ClassVar[bool] = False
    # Whether `predict` takes the option `prompt`, which for other tasks names a column.
    _takes_prompt: ClassVar[bool] = False
    # Whether its labels may be numbers to predict. Its `problem_type` then says so.
    _regresses: ClassVar[bool] = False
    # Whether `predict` takes pairs even from a model that names one input column, as a pretrained one does.
    _takes_pairs: ClassVar[bool] = False
    # Whether a model may read texts in place of its images, as CLIP does.
    _takes_texts_too: ClassVar[bool] = False
    # The role of its last input, if `predict` can do without it.
    _optional_input: ClassVar[str | None] = None
    # The names of columns that training and evaluation can do without.
    _optional_columns: ClassVar[frozenset[str]] = frozenset()
    # The rows of a file that are scored in one request. Lower it for large inputs or slow models.
    _rows_per_call: ClassVar[int] = 8192
    # The Hugging Face Hub's name for the task, for model cards.
    _pipeline_tag: ClassVar[str | None] = None

    @classmethod
    def _for(cls, spec: Any) -> type[Task]:
        """The class with the traits of one model, where those depend on its message."""
        return cls

    @classmethod
    def _roles(cls) -> dict[str, Role]:
        fields = getattr(cls, "__dataclass_fields__", {}).values()
        return {field.name: field.metadata["role"] for field in fields if "role" in field.metadata}

    @classmethod
    def _columns_in(cls, spec: Any) -> dict[str, str]:
        """From each column that this task's message names to its role."""
        roles = cls._roles().items()
        return {column: name for name, role in roles if (column := getattr(spec, name) or role.default)}

    @classmethod
    def _prepare_inputs(cls, values: Sequence[Any]) -> Sequence[Any]:
        """One column of what `predict` was given, as values that Arrow can hold."""
        return values

    def _values(self) -> dict[str, Any]:
        values = with_template_arguments(super()._values())
        if isinstance(weights := values.get("class_weights"), Mapping):
            weights = {str(label): weight for label, weight in weights.items()}
        return values if weights is None else values | {"class_weights": as_json("class_weights", weights)}
