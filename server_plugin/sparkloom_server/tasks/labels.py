"""A model's classes, kept in the type that they were trained with."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from sparkloom_protos.errors import DataError, suggest

Label = str | int | float | bool


@dataclass(frozen=True)
class Labels:
    # A label's position is its id.
    values: list[Label]
    # An Arrow type's name, such as "int32".
    type_name: str
    # How often each occurs in the training data. Empty for a model that was not trained here.
    counts: list[int] = field(default_factory=list)

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Labels:
        # A config leaves id2label out when it is the default.
        names = config.get("id2label") or {"0": "LABEL_0", "1": "LABEL_1"}
        return cls([str(names[key]) for key in sorted(names, key=int)], "string")

    def __len__(self) -> int:
        return len(self.values)

    @property
    def arrow_type(self) -> pa.DataType:
        return pa.type_for_alias(self.type_name)

    @property
    def names(self) -> list[str]:
        return [str(value) for value in self.values]

    def as_config(self) -> dict[str, Any]:
        return {
            "id2label": dict(enumerate(self.names)),
            "label2id": {name: index for index, name in enumerate(self.names)},
        }

    def decode(self, ids: Any) -> pa.Array:
        return pa.array(self.values, self.arrow_type).take(ids)

    def encode(self, column: pa.Array | pa.ChunkedArray) -> pa.Array:
        """The id of each value. Integers count as ids for a model whose labels are words."""
        if isinstance(column, pa.ChunkedArray):
            column = column.combine_chunks()
        by_name = {name: index for index, name in enumerate(self.names)}
        worded = self.type_name == "string" and not any(name.lstrip("-").isdigit() for name in by_name)
        by_value: dict[Any, int] = {value: index for index, value in enumerate(self.values)}
        if worded and pa.types.is_integer(column.type):
            by_value = {index: index for index in range(len(self))}
        distinct = pc.unique(column)
        ids = [by_value.get(value, by_name.get(str(value))) for value in distinct.to_pylist()]
        if None in ids:
            unknown = distinct[ids.index(None)].as_py()
            raise DataError(f"The model has no label {unknown!r}. {suggest(str(unknown), self.names)}")
        return pa.array(ids, pa.int32()).take(pc.index_in(column, distinct))


def is_class_type(kind: pa.DataType) -> bool:
    checks = (pa.types.is_string, pa.types.is_large_string, pa.types.is_integer, pa.types.is_boolean)
    return any(check(kind) for check in checks)
