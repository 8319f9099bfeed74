"""Dataclasses, and the protocol messages inside them, as JSON."""

from __future__ import annotations

from typing import Any

import msgspec
from google.protobuf import json_format
from google.protobuf.message import Message


def encode(value: Any) -> bytes:
    return msgspec.json.encode(value, enc_hook=from_message)


def decode(data: bytes, kind: Any) -> Any:
    """Raises ValueError if the data is not a `kind`."""
    try:
        return msgspec.json.decode(data, type=kind, dec_hook=to_message)
    except (msgspec.DecodeError, json_format.ParseError) as error:
        raise ValueError(str(error)) from None


def from_message(message: Message) -> dict[str, Any]:
    return json_format.MessageToDict(message, preserving_proto_field_name=True)


def to_message(kind: type[Message], fields: dict[str, Any]) -> Message:
    return json_format.ParseDict(fields, kind())
