"""A model's classes, kept in the type that they were trained with, and found by name."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import pyarrow as pa

from sparkloom_protos.errors import PlanError
from sparkloom_server.tasks.columns import is_list, is_text

Label = str | int | float | bool

_INTEGER = re.compile(r"-?[0-9]+")


@dataclass(frozen=True)
class Labels:
    # A label's position is its id.
    values: list[Label]
    # An Arrow type's name, such as "int32".
    type_name: str
    # How often each occurs in the training data. Empty for a model that was not trained here.
    counts: list[int] = field(default_factory=list)
    # What each value stands for, if label_names or a data set's class column said so.
    class_names: list[str] = field(default_factory=list)
    # The training data had a 0 or a 1 for each class, in this order.
    multi_hot: bool = False
    # The head has one output: the log-odds of the second of two labels.
    one_output: bool = False

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Labels:
        # A config leaves id2label out when it is the default.
        by_id = config.get("id2label") or dict(enumerate(_placeholders(config.get("num_labels") or 2)))
        names = [str(by_id[key]) for key in sorted(by_id, key=int)]
        if values := config.get("label_values"):
            return cls(values, config["label_type"]).renamed(names)
        return cls([*names], "string")

    def renamed(self, names: Sequence[str]) -> Labels:
        says_more = list(names) != [str(value) for value in self.values]
        return replace(self, class_names=list(names) if says_more else [])

    def __len__(self) -> int:
        return len(self.values)

    @property
    def arrow_type(self) -> pa.DataType:
        return pa.type_for_alias(self.type_name)

    @cached_property
    def names(self) -> list[str]:
        return self.class_names or [str(value) for value in self.values]

    @cached_property
    def ids_by_name(self) -> dict[str, int]:
        return {name: index for index, name in enumerate(self.names)}

    @cached_property
    def numbers(self) -> list[Any]:
        """The values, even if a config has written them as text. Empty unless all are numbers."""
        if not self.are_text:
            return self.values
        written = all(_INTEGER.fullmatch(str(value)) for value in self.values)
        return [int(value) for value in self.values] if written else []

    @property
    def are_text(self) -> bool:
        return self.type_name == "string"

    @cached_property
    def are_words(self) -> bool:
        return self.are_text and not any(_INTEGER.fullmatch(name) for name in self.names)

    @property
    def are_placeholders(self) -> bool:
        return self.names == _placeholders(len(self))

    @property
    def are_bare_numbers(self) -> bool:
        return not self.class_names and bool(self.numbers)

    def as_config(self) -> dict[str, Any]:
        return {"id2label": dict(enumerate(self.names)), "label2id": dict(self.ids_by_name)}

    def with_label_names(self, label_names: Sequence[str]) -> Labels:
        """For a model that is used as it is. A name that its head has already stays with that output."""
        if not label_names:
            return self
        if len(label_names) != len(self) or len(set(label_names)) != len(self):
            raise PlanError(f"label_names must name each of the model's {len(self)} labels once.")
        ids = [self.id_of(name) for name in label_names]
        names = list(label_names)
        if self.goes_by_name(names) and any(known not in (None, given) for given, known in enumerate(ids)):
            if set(ids) != set(range(len(self))):
                raise PlanError(
                    "label_names moves some of the model's labels and renames others, so they cannot be "
                    f"matched. The model has {listed(self.names)}."
                )
            names = [names[ids.index(output)] for output in range(len(self))]
        return Labels([*names], "string", class_names=names)

    def id_of(self, label: Label) -> int | None:
        """Text is matched by name, in any case if that leaves no doubt. A number is matched by value, and
        counts as an id where the labels are words."""
        if isinstance(label, str):
            return self.ids_by_name.get(label, self._by_folded_name.get(label.casefold()))
        if not self.are_text:
            return self._by_value.get(label)
        found = self.id_of(str(label))
        if found is not None or isinstance(label, bool) or not float(label).is_integer():
            return found
        if self.are_words:
            return int(label) if 0 <= label < len(self) else None
        return self.id_of(str(int(label)))

    def id_at(self, position: int, name: str) -> int | None:
        """A model may have a name twice, as ImageNet has "crane". Then the position tells them apart."""
        return position if self.names[position : position + 1] == [name] else self.ids_by_name.get(name)

    def goes_by_name(self, class_names: Sequence[str]) -> bool:
        """Whether a column's names for its integers can be matched with these. If not, its integers are."""
        found = [self.id_of(name) is not None for name in class_names]
        if self.are_bare_numbers:
            # Stars that are called 1 to 5 are numbered 0 to 4.
            return bool(found) and all(found)
        if any(found) or not found or self.are_placeholders:
            return any(found)
        # No name is shared, as with "neg" and "NEGATIVE". Numbers are trusted if they could be the same.
        return len(found) != len(self) if self.are_text else len(found) <= float(max(self.values))

    def numbering_warning(self, class_names: Sequence[str]) -> str | None:
        """For a column whose names for its integers are not matched with these."""
        if not class_names or self.goes_by_name(class_names):
            return None
        return (
            f"The data's classes ({listed(class_names)}) are not named as the model's "
            f"({listed(self.names)}), so they were matched by number. Check their order."
        )

    def decode(self, ids: Any) -> pa.Array:
        return pa.array(self.values, self.arrow_type).take(ids)

    @cached_property
    def _by_value(self) -> dict[Label, int]:
        return {value: index for index, value in enumerate(self.values)}

    @cached_property
    def _by_folded_name(self) -> dict[str, int]:
        uses = Counter(name.casefold() for name in self.ids_by_name)
        return {name.casefold(): row for name, row in self.ids_by_name.items() if uses[name.casefold()] == 1}


def name_of(label: Label, class_names: Sequence[str]) -> Label:
    """What a number stands for. Anything that the names do not cover stands for itself."""
    numbered = not isinstance(label, str) and 0 <= label < len(class_names) and label == int(label)
    return class_names[int(label)] if numbered else label


def listed(labels: Sequence[Label], most: int = 5) -> str:
    rest = f" and {len(labels) - most:,} more" if len(labels) > most else ""
    return ", ".join(f"{label!r:.60}" for label in labels[:most]) + rest


def class_type(column: pa.Field) -> str:
    """The name of the type of a column's labels, even if it holds arrays of them."""
    kind = column.type
    while is_list(kind):
        kind = kind.value_type
    return "string" if pa.types.is_large_string(kind) else str(kind)


def is_class_type(kind: pa.DataType) -> bool:
    return is_text(kind) or pa.types.is_integer(kind) or pa.types.is_boolean(kind)


def _placeholders(count: int) -> list[str]:
    return [f"LABEL_{index}" for index in range(count)]
