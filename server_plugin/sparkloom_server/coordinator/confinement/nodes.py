"""A request's messages, opened one at a time, so that a plan of any depth can be checked."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache
from typing import Any

from google.protobuf.descriptor import Descriptor, FieldDescriptor
from google.protobuf.unknown_fields import UnknownFieldSet

from sparkloom_protos.errors import PlanError
from sparkloom_server.coordinator.spark.wire import shallow_class

_SHALLOW_TYPES: dict[int, int] = {
    FieldDescriptor.TYPE_MESSAGE: FieldDescriptor.TYPE_BYTES,
    FieldDescriptor.TYPE_ENUM: FieldDescriptor.TYPE_INT32,
}


class Node:
    """Reads as the message would: `node.data_source.paths`. A map is a dict, and a message a Node."""

    def __init__(self, descriptor: Descriptor, data: bytes) -> None:
        self.descriptor, self.size = descriptor, len(data)
        shallow, self._fields, singular, self.is_map_entry = _layout(descriptor)
        self._message = shallow.FromString(data)
        self.present = {field.name: values for field, values in self._message.ListFields()}
        # Parsers merge or replace what is given twice, and a check must see what Spark will.
        given = [singular[name] for name, values in self.present.items() if name in singular for _ in values]
        if len(given) > 1 and len(given) > len(set(given)):
            raise PlanError(f"The request has a {descriptor.name} with a field that is given twice.")

    def __getattr__(self, name: str) -> Any:
        """A field that only a later Spark has is None."""
        if (field := self._fields.get(name)) is None:
            return None
        values, kind = self.present.get(name, ()), field.message_type
        if kind is not None:
            values = [Node(kind, each) for each in values]
            if kind.GetOptions().map_entry:
                return {entry.key: entry.value for entry in values}
        if _is_repeated(field):
            return list(values)
        return values[0] if values else field.default_value if kind is None else Node(kind, b"")

    def children(self) -> Iterator[Node]:
        for name, values in self.present.items():
            if (kind := self._fields[name].message_type) is not None:
                for each in values:
                    yield Node(kind, each)

    def has_unknown_fields(self) -> bool:
        return len(UnknownFieldSet(self._message)) > 0


def _is_repeated(field: FieldDescriptor) -> bool:
    return not field.has_presence and isinstance(field.default_value, list)


@cache
def _layout(descriptor: Descriptor) -> tuple[Any, dict[str, Any], dict[str, str], bool]:
    """A class in which each field is a list, the real fields, and the place of each that has one value."""
    fields = descriptor.fields
    shallow = shallow_class({each: _SHALLOW_TYPES.get(each.type, each.type) for each in fields})
    singular = {each.name: (each.containing_oneof or each).name for each in fields if not _is_repeated(each)}
    return shallow, dict(descriptor.fields_by_name), singular, descriptor.GetOptions().map_entry
