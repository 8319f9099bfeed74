"""Opening a client's serialized message one level deep, and within bounds.

Plans nest deeper than Python's protobuf parses, and what stays closed reaches the upstream as it came.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import pyarrow as pa
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.descriptor import Descriptor, FieldDescriptor

from sparkloom_protos.errors import PlanError

_DELIMITED = (FieldDescriptor.TYPE_MESSAGE, FieldDescriptor.TYPE_STRING, FieldDescriptor.TYPE_BYTES)
# Spark's own default limit.
_LARGEST_PLAN = 512 << 20
# Each level that is opened holds a copy of all that is below it.
MOST_BYTES_OPENED = 4 * _LARGEST_PLAN
TOO_DEEP = "The plan is too deeply nested. Save a part of it with localCheckpoint()."


def decompressed(data: bytes) -> bytes:
    """Raises an OSError if it is not zstd."""
    plain = pa.CompressedInputStream(pa.BufferReader(data), "zstd").read(_LARGEST_PLAN + 1)
    if len(plain) > _LARGEST_PLAN:
        raise PlanError(f"The plan has over {_LARGEST_PLAN >> 20} MiB once it is decompressed.")
    return plain


def opened(descriptor: Descriptor, data: bytes) -> Any:
    """Each message, string or bytes field is a list with the bytes of its every occurrence."""
    return _opened_class(descriptor).FromString(data)


def merged(occurrences: Sequence[bytes]) -> bytes:
    """How protobuf reads a message field that occurs several times."""
    return b"".join(occurrences)


def last(occurrences: Sequence[bytes]) -> bytes:
    """How protobuf reads a string or bytes field that occurs several times."""
    return occurrences[-1] if occurrences else b""


def shallow_class(types: Mapping[FieldDescriptor, Any]) -> Any:
    """A message class that has only these fields, each as a list of values of the given type."""
    file = descriptor_pb2.FileDescriptorProto(name="shallow.proto", syntax="proto3")
    message = file.message_type.add(name="Shallow")
    for field, kind in types.items():
        message.field.add(name=field.name, number=field.number, type=kind, label=field.LABEL_REPEATED)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Shallow"))


@cache
def _opened_class(descriptor: Descriptor) -> Any:
    return shallow_class({field: field.TYPE_BYTES for field in descriptor.fields if field.type in _DELIMITED})
