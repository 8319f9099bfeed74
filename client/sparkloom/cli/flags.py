"""Flags made from the fields of option classes and messages, with their own documentation as help."""

from __future__ import annotations

import argparse
import csv
import dataclasses
import inspect
import json
import re
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from importlib import resources
from typing import Any

from google.protobuf.descriptor_pb2 import DescriptorProto, FileDescriptorSet

from sparkloom.cli.files.labels import parse_list
from sparkloom.cli.parser import Arguments
from sparkloom.options.base import Options
from sparkloom_protos import rules, v1
from sparkloom_protos.errors import PlanError


def number(text: str) -> float:
    return float(text)


def integer(text: str) -> int:
    return int(text)


def steps(text: str) -> int | str:
    return text if text == "epoch" else int(text)


def json_value(text: str) -> Any:
    try:
        return text if text == "balanced" else json.loads(text)
    except (ValueError, RecursionError):
        raise argparse.ArgumentTypeError(f"""{text!r} is not JSON, such as '{{"name": 2}}'""") from None


def listed(item: Callable[[str], Any]) -> Callable[[str], list[Any]]:
    """Reads a,b,c or, for values that hold commas, a JSON array."""

    def comma_separated(text: str) -> list[Any]:
        written = parse_list(text)
        parts = next(csv.reader(text.splitlines(), skipinitialspace=True), []) if written is None else written
        return [item(str(part)) for part in parts]

    return comma_separated


_TEXTS: dict[str, Any] = {"type": listed(str), "action": "extend", "metavar": "A,B"}
# The options that the client takes in another form than their fields have.
_CONVERTED: dict[str, dict[str, Any]] = {
    **{
        name: {"type": json_value, "metavar": "JSON"}
        for name in (
            "class_weights",
            "config_overrides",
            "tokenizer_options",
            "chat_template_kwargs",
            "examples",
        )
    },
    "sync_every": {"type": steps, "metavar": "N"},
    "features": _TEXTS,
    "stop_strings": {"action": "append", "metavar": "TEXT"},
}


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def add_message(group: Any, message_type: Any, names: Iterable[str], known: Mapping[str, str] = {}) -> None:
    """`known` has the help of the options that a docstring documents. The rest have it in the .proto file."""
    described = {**_comments(message_type.DESCRIPTOR), **known}
    for name in names:
        _add(group, name, described.get(name, ""), _reading(message_type, name))


@dataclasses.dataclass(frozen=True)
class FlagGroup:
    """Option classes of which one is chosen, such as the optimizers, under one set of flags."""

    name: str
    kinds: Mapping[str, type[Options]]
    # From a field's name to its flag's, where they differ.
    renamed: Mapping[str, str] = dataclasses.field(default_factory=dict)

    def add_to(self, group: Any, *, without: Iterable[str] = ()) -> None:
        for field, kinds in self._kinds_by_field().items():
            if field in without:
                continue
            classes = [self.kinds[kind] for kind in kinds]
            readings = [_reading(each._message_type, field) for each in classes]
            reading = max(readings, key=lambda reading: len(reading.get("metavar", "")))
            _add(group, self.renamed.get(field, field), self._help(field, kinds), reading)

    def given(self, arguments: Arguments) -> dict[str, Any]:
        names = {field: self.renamed.get(field, field) for field in self._kinds_by_field()}
        return {field: getattr(arguments, name) for field, name in names.items() if name in arguments}

    def make(self, kind: str, values: Mapping[str, Any]) -> Any:
        for field in values:
            if kind not in (kinds := self._kinds_by_field()[field]):
                flag = flag_of(self.renamed.get(field, field))
                raise PlanError(f"{flag} is for --{self.name} {' or '.join(kinds)}, not {kind}.")
        # If another kind takes a list under the same flag, a lone value was read as a list of one.
        empty = self.kinds[kind]._message_type()
        lone = {
            field: value[0]
            for field, value in values.items()
            if isinstance(value, list) and len(value) == 1 and getattr(empty, field, None) == ""
        }
        return self.kinds[kind](**{**values, **lone})

    def _kinds_by_field(self) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        for kind, options in self.kinds.items():
            for field in dataclasses.fields(options):  # type: ignore[arg-type]
                found.setdefault(field.name, []).append(kind)
        return found

    def _help(self, field: str, kinds: list[str]) -> str:
        by_text: dict[str, list[str]] = {}
        for kind in kinds:
            texts = (
                documented(each).get(field) for each in (*self.kinds[kind].__mro__, *self.kinds.values())
            )
            by_text.setdefault(next(filter(None, texts), ""), []).append(kind)
        if len(by_text) == 1 and len(kinds) == len(self.kinds):
            return next(iter(by_text))
        return " ".join(f"[{', '.join(named)}] {text}".strip() for text, named in by_text.items())


@cache
def documented(owner: Any) -> dict[str, str]:
    """The entries under "Args:" or "Attributes:" in a docstring."""
    entries = re.findall(
        r"^    (\w+): (.*(?:\n {8}.*)*)", inspect.cleandoc(owner.__doc__ or ""), re.MULTILINE
    )
    return {name: " ".join(text.split()) for name, text in entries}


@cache
def _comments(message: Any) -> dict[str, str]:
    """The comment above each field of a top-level message, as protoc recorded it."""
    recorded = FileDescriptorSet.FromString((resources.files(v1) / "descriptors.binpb").read_bytes())
    file = next(each for each in recorded.file if each.name == message.file.name)
    comments = {tuple(place.path): place.leading_comments for place in file.source_code_info.location}
    index = [each.name for each in file.message_type].index(message.name)
    path = (file.MESSAGE_TYPE_FIELD_NUMBER, index, DescriptorProto.FIELD_FIELD_NUMBER)
    return {field.name: " ".join(comments[(*path, field.index)].split()) for field in message.fields}


def _reading(message_type: Any, name: str) -> dict[str, Any]:
    """How argparse is to read a field's value."""
    field = message_type.DESCRIPTOR.fields_by_name.get(name)
    if name in _CONVERTED or field is None or field.message_type:
        return _CONVERTED.get(name, {"metavar": "TEXT"})
    if field.cpp_type == field.CPPTYPE_BOOL:
        return {"action": argparse.BooleanOptionalAction}
    by_type: dict[int, tuple[Any, str]] = {
        field.CPPTYPE_STRING: (str, "TEXT"),
        field.CPPTYPE_DOUBLE: (number, "X"),
        field.CPPTYPE_FLOAT: (number, "X"),
    }
    item, metavar = by_type.get(field.cpp_type, (integer, "N"))
    choices = rules.CHOICES.get(f"{message_type.DESCRIPTOR.name}.{name}") or rules.CHOICES.get(name)
    metavar = f"{{{','.join(choices)}}}" if choices else metavar
    if hasattr(getattr(message_type(), name), "extend"):
        return {"type": listed(item), "action": "extend", "metavar": f"{metavar},..."}
    return {"type": item, "metavar": metavar}


def _add(group: Any, name: str, text: str, reading: Mapping[str, Any]) -> None:
    group.add_argument(flag_of(name), dest=name, help=text.replace("%", "%%") or None, **reading)


def given(arguments: Arguments, names: Iterable[str]) -> dict[str, Any]:
    return {name: getattr(arguments, name) for name in names if name in arguments}
