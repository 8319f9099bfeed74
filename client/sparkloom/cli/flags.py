"""Flags made from the types of options, with their descriptions as help."""

from __future__ import annotations

import argparse
import csv
import dataclasses
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from sparkloom.cli.files.labels import parse_list
from sparkloom.cli.parser import Arguments
from sparkloom.options.base import Options
from sparkloom.options.descriptions import described
from sparkloom_protos.errors import PlanError

_types_of: Callable[[Any], dict[str, Any]] = cache(get_type_hints)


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


def class_and_share(text: str) -> tuple[str, float]:
    """A class may hold "=", and a number cannot."""
    label, equals, share = text.rpartition("=")
    with suppress(ValueError):
        if equals:
            return label, float(share)
    raise argparse.ArgumentTypeError(f"{text!r} is not a class and a share, such as fraud=0.99")


def listed(item: Callable[[str], Any]) -> Callable[[str], list[Any]]:
    """Reads a,b,c or, for values that hold commas, a JSON array."""

    def comma_separated(text: str) -> list[Any]:
        written = parse_list(text)
        parts = next(csv.reader(text.splitlines(), skipinitialspace=True), []) if written is None else written
        return [item(str(part)) for part in parts]

    return comma_separated


# The options whose flags are not read as their types suggest.
_SPECIAL: dict[str, dict[str, Any]] = {
    "sync_every": {"type": steps, "metavar": "N"},
    "stop_strings": {"action": "append", "metavar": "TEXT"},
    "recall": {"type": class_and_share, "action": "append", "metavar": "CLASS=X"},
    "student": {"metavar": "MODEL"},
}


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def add_options(group: Any, owner: Any, names: Iterable[str], prefix: str = "") -> None:
    """`owner` is the TypedDict, or the method, that types and describes them."""
    for name in names:
        _add(group, prefix + name, described(owner).get(name, ""), _reading(name, _types_of(owner)[name]))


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
            readings = [_reading(field, _types_of(self.kinds[kind])[field]) for kind in kinds]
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
            texts = (described(each).get(field) for each in (*self.kinds[kind].__mro__, *self.kinds.values()))
            by_text.setdefault(next(filter(None, texts), ""), []).append(kind)
        if len(by_text) == 1 and len(kinds) == len(self.kinds):
            return next(iter(by_text))
        return " ".join(f"[{', '.join(named)}] {text}".strip() for text, named in by_text.items())


def _reading(name: str, annotation: Any) -> dict[str, Any]:
    """How argparse is to read a value. Of a union's members, a list counts before the first."""
    if name in _SPECIAL:
        return _SPECIAL[name]
    members = get_args(annotation) if get_origin(annotation) in (Union, UnionType) else (annotation,)
    for each in (each for each in members if get_origin(each) in (Sequence, tuple)):
        if name == "prompt":  # Prompts hold commas.
            return {"action": "append", "metavar": "TEXT"}
        item = _reading(name, get_args(each)[0])
        return {"type": listed(item["type"]), "action": "extend", "metavar": f"{item['metavar']},..."}
    if members[0] is bool:
        return {"action": argparse.BooleanOptionalAction}
    if get_origin(members[0]) is Literal:
        return {
            "type": str,
            "choices": (choices := get_args(members[0])),
            "metavar": f"{{{','.join(choices)}}}",
        }
    if get_origin(members[0]) in (Mapping, Iterable):
        return {"type": json_value, "metavar": "JSON"}
    read, metavar = {int: (integer, "N"), float: (number, "X")}.get(members[0], (str, "TEXT"))
    return {"type": read, "metavar": metavar}


def _add(group: Any, name: str, text: str, reading: Mapping[str, Any]) -> None:
    # People write a flag of one letter with one hyphen.
    spellings = [f"-{name}", flag_of(name)] if len(name) == 1 else [flag_of(name)]
    group.add_argument(*spellings, dest=name, help=text.replace("%", "%%") or None, **reading)


def given(arguments: Arguments, names: Iterable[str]) -> dict[str, Any]:
    return {name: getattr(arguments, name) for name in names if name in arguments}


def pair(arguments: Arguments, name: str) -> tuple[Any, Any]:
    """A flag's value for each of two files, from one for both or from two. None if it is not given."""
    values = getattr(arguments, name, [None])
    values = listed(str)(values) if isinstance(values, str) else values
    if not 1 <= len(values) <= 2:
        raise PlanError(
            f"{flag_of(name)} takes one value for both files, or one for each, not {len(values)}."
        )
    return values[0], values[-1]
