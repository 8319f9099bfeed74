"""A JSON Schema as a column's type, and as a grammar of just those answers that the column can hold."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import date, datetime
from decimal import Decimal
from functools import lru_cache
from typing import Any
from urllib.parse import unquote

import pyarrow as pa

from sparkloom_protos.errors import PlanError

_MOST_FIELDS, _DEEPEST = 1000, 16
# One optional space after a separator, and no other: a model that may write blank lines can do so for ever.
_LAYOUT: Any = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
# llguidance's own formats let through leap seconds, the year 0 and 29 February of any year.
_YEAR, _FOURTH = "([1-9][0-9]{3})", "(0[48]|[2468][048]|[13579][26])"
_DATE = (
    f"({_YEAR}-((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
    f"|([1-9][0-9]{_FOURTH}|([2468][048]|[13579][26])00)-02-29)"
)
_HOUR = "([01][0-9]|2[0-3]):[0-5][0-9]"
_LOCAL_TIME = f"{_DATE}T{_HOUR}:[0-5][0-9]([.][0-9]{{1,6}})?"
_TIMES: dict[str, tuple[str, pa.DataType, Callable[[str], Any]]] = {
    "date": (_DATE, pa.date32(), date.fromisoformat),
    "date-time-local": (_LOCAL_TIME, pa.timestamp("us"), datetime.fromisoformat),
    "date-time": (f"{_LOCAL_TIME}(Z|[+-]{_HOUR})", pa.timestamp("us", "UTC"), datetime.fromisoformat),
}
_INTEGERS = {"int8": pa.int8(), "int16": pa.int16(), "int32": pa.int32()}
# llguidance reads bounds as doubles, which hold no larger integers exactly.
_EXACT_DIGITS = 15
_JSON_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string"}


@dataclass(frozen=True)
class _Node:
    schema: dict[str, Any]
    type: pa.DataType
    # From a JSON value that is not null, with its fractions as text, to what Arrow takes.
    convert: Callable[[Any], Any]

    def read(self, value: Any) -> Any:
        return None if value is None else self.convert(value)


@dataclass(frozen=True)
class AnswerSchema:
    arrow_type: pa.DataType
    grammar: str
    parse: Callable[[str], Any]


@lru_cache(maxsize=32)
def answer_schema(text: str) -> AnswerSchema:
    try:
        root = json.loads(text)
        node = _Reader(root).node(root, "value", 0)
    except PlanError:
        raise
    except (ValueError, TypeError, AttributeError, LookupError, RecursionError) as error:
        raise PlanError(f"schema is not a valid JSON Schema ({type(error).__name__}: {error}).") from None
    if fault := _fault(node.schema):
        parts = node.schema.get("properties", {}).items()
        faults = ((f"value.{name}", reason) for name, part in parts if (reason := _fault(part)))
        raise _refusal(*next(faults, ("value", fault)))
    return AnswerSchema(
        node.type, _grammar(node.schema), lambda answer: node.read(json.loads(answer, parse_float=str))
    )


def _grammar(schema: dict[str, Any]) -> str:
    from llguidance import LLMatcher

    return LLMatcher.grammar_from_json_schema(schema, overrides=_LAYOUT)


def _fault(schema: dict[str, Any]) -> str:
    from llguidance import LLMatcher

    return " ".join(LLMatcher.validate_grammar_with_warnings(_grammar(schema))[1]).strip().partition("\n")[0]


def _refusal(place: str, reason: str) -> PlanError:
    return PlanError(f"The schema cannot be enforced at {place}: {reason.rstrip('.')}.")


class _Reader:
    def __init__(self, root: Any) -> None:
        self._root, self._count = root, 0

    def node(self, schema: Any, place: str, depth: int) -> _Node:
        self._count += 1
        if self._count > _MOST_FIELDS or depth > _DEEPEST:
            limits = f"it refers to itself, or is over {_DEEPEST} levels deep or {_MOST_FIELDS:,} fields wide"
            raise _refusal(place, limits)
        if not isinstance(schema, dict):
            raise _refusal(place, "it has no type")
        schema = {
            key: value for key, value in schema.items() if key not in ("$defs", "definitions", "x-guidance")
        }
        if "$ref" in schema:
            return self.node(
                self._merged(self._target(schema.pop("$ref"), place), schema, place), place, depth + 1
            )
        if len(schema.get("allOf", ())) == 1:
            return self.node(self._merged(schema.pop("allOf")[0], schema, place), place, depth + 1)
        for keyword in ("allOf", "prefixItems", "patternProperties"):
            if keyword in schema:
                raise _refusal(place, f"{keyword} has no Spark type")
        if union := next((each for each in ("anyOf", "oneOf") if each in schema), None):
            branches = [self._merged(branch, _without(schema, union), place) for branch in schema[union]]
            return self._union(union, branches, place, depth)
        kinds = schema.get("type") or _types_implied(schema, place)
        if isinstance(kinds, list):
            return self._union("anyOf", [{**schema, "type": kind} for kind in kinds], place, depth)
        if kinds == "object":
            return self._object(schema, place, depth)
        if kinds == "array":
            item = self.node(schema.get("items"), f"{place}[]", depth + 1)
            return _Node(
                {**schema, "items": item.schema}, pa.list_(item.type), lambda v: list(map(item.read, v))
            )
        return _scalar(schema, kinds, place)

    def _target(self, reference: str, place: str) -> Any:
        if not re.fullmatch("#(/.*)?", reference):
            raise _refusal(place, f"$ref may point only into the schema itself, unlike {reference!r:.80}")
        target = self._root
        for key in unquote(reference).split("/")[1:]:
            target = target[
                int(key) if isinstance(target, list) else key.replace("~1", "/").replace("~0", "~")
            ]
        return _without(target, "$defs", "definitions")

    @staticmethod
    def _merged(inner: dict[str, Any], outer: dict[str, Any], place: str) -> dict[str, Any]:
        for keyword in inner.keys() & outer.keys() - {"title", "description", "default", "examples"}:
            if inner[keyword] != outer[keyword]:
                raise _refusal(place, f"it has two values for {keyword}")
        return inner | outer

    def _union(self, keyword: str, branches: list[dict[str, Any]], place: str, depth: int) -> _Node:
        nodes = [self.node(branch, place, depth) for branch in branches]
        kinds = {node.type: node for node in nodes if node.type != pa.null()}
        if kinds.keys() == {pa.int64(), pa.float64()}:
            del kinds[pa.int64()]
        if len(kinds) != 1:
            raise _refusal(place, f"a column has one type, and this allows {len(kinds)}")
        return replace(*kinds.values(), schema={keyword: [node.schema for node in nodes]})

    def _object(self, schema: dict[str, Any], place: str, depth: int) -> _Node:
        if not (properties := schema.get("properties")):
            if not isinstance(values := schema.get("additionalProperties"), dict):
                raise _refusal(place, "an object needs properties, or a type in additionalProperties")
            item = self.node(values, f"{place}[]", depth + 1)
            return _Node(
                {**schema, "additionalProperties": item.schema},
                pa.map_(pa.string(), item.type),
                lambda value: [(key, item.read(each)) for key, each in value.items()],
            )
        if len(set(map(str.casefold, properties))) < len(properties):
            raise _refusal(place, "Spark cannot tell apart fields whose names differ only in case")
        nodes = {name: self.node(part, f"{place}.{name}", depth + 1) for name, part in properties.items()}
        struct = pa.struct({name: node.type for name, node in nodes.items()})
        defaults = {name: _default(properties[name], node, f"{place}.{name}") for name, node in nodes.items()}
        # A key that is no property would have no field to go in.
        closed = {
            "properties": {name: node.schema for name, node in nodes.items()},
            "additionalProperties": False,
        }
        return _Node(
            schema | closed,
            struct,
            lambda value: defaults | {name: nodes[name].read(each) for name, each in value.items()},
        )


def _default(schema: dict[str, Any], node: _Node, place: str) -> Any:
    try:
        pa.scalar(default := node.read(schema.get("default")), node.type)
    except (ValueError, TypeError, ArithmeticError, AttributeError, LookupError):
        raise _refusal(place, "its default is not of its type") from None
    return default


def _types_implied(schema: dict[str, Any], place: str) -> str | list[str]:
    if "properties" in schema:
        return "object"
    values = [schema["const"]] if "const" in schema else schema.get("enum", ())
    kinds = sorted({"null" if value is None else _JSON_TYPES.get(type(value), "") for value in values})
    if not kinds or "" in kinds:
        raise _refusal(place, "it has no type")
    return kinds


def _scalar(schema: dict[str, Any], kind: str, place: str) -> _Node:
    form, schema = str(schema.get("format")), {**schema, "type": kind}
    if kind == "string" and form in _TIMES:
        pattern, arrow_type, convert = _TIMES[form]
        exact = {"allOf": [_without(schema, "format"), {"pattern": f"^{pattern}$"}]}
        return _Node(exact, arrow_type, convert)
    if kind == "integer":
        arrow_type = _INTEGERS.get(form, pa.int64())
        limit = min(2 ** (arrow_type.bit_width - 1), 10**_EXACT_DIGITS)
        bounded = {"allOf": [_without(schema, "format"), {"minimum": -limit, "maximum": limit - 1}]}
        return _Node(bounded, arrow_type, lambda value: int(Decimal(value)))
    if kind == "number" and (digits := re.fullmatch(r"decimal\((\d+),(\d+)\)", form)):
        precision, scale = map(int, digits.groups())
        limit = 10 ** min(precision - scale, _EXACT_DIGITS)
        steps = {**_without(schema, "format"), "multipleOf": 10.0 ** -min(scale, 6)}
        open_range = {"exclusiveMinimum": -limit, "exclusiveMaximum": limit}
        return _Node(
            {"allOf": [steps, open_range]}, pa.decimal128(precision, scale), lambda value: Decimal(str(value))
        )
    if kind == "number":
        return _Node(_without(schema, "format"), pa.float32() if form == "float" else pa.float64(), float)
    plain = {"string": pa.string(), "boolean": pa.bool_(), "null": pa.null()}
    if kind not in plain:
        raise _refusal(place, f"{kind!r:.40} is not a type of JSON's")
    return _Node(schema, plain[kind], lambda value: value)


def _without(schema: dict[str, Any], *keywords: str) -> dict[str, Any]:
    return {key: value for key, value in schema.items() if key not in keywords}
