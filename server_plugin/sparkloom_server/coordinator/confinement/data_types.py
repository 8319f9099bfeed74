"""A schema can hold code. A user-defined type names a JVM class to make, or holds a Python class as a pickle,
and a column's metadata may give it a default in SQL, which executors compute.
"""

from __future__ import annotations

import json
import re
from typing import Any

from pyspark.sql.types import DataType, UserDefinedType

from sparkloom_protos.errors import PlanError

# Spark ML's vectors and matrices, from their JVM class to their Python class.
OWN_CLASSES = {
    f"org.apache.spark.{package}.linalg.{name}": f"pyspark.{package}.linalg.{name}"
    for package in ("ml", "mllib")
    for name in ("VectorUDT", "MatrixUDT")
}
_HOLD_SQL = ("CURRENT_DEFAULT", "EXISTS_DEFAULT", "GENERATION_EXPRESSION")
# Words, numbers and strings, perhaps cast. Without other parentheses, it calls no function.
_WORDS = r"(?:[\w .+]|-(?!-)|'[^'\\$]*')*"
_PLAIN_VALUE = re.compile(
    rf"{_WORDS}|CAST\({_WORDS}(?: AS \w+\([\d, ]+\))?\)|current_(?:date|timestamp)\(\)",
    re.IGNORECASE | re.ASCII,
)


def foreign_class(jvm_class: str, python_class: str, pickled: str) -> str:
    """Its name, unless it is one of Spark's own."""
    if not pickled and jvm_class in OWN_CLASSES and python_class in ("", OWN_CLASSES[jvm_class]):
        return ""
    return jvm_class or python_class or "without a name"


def code_in(text: str) -> str:
    """Names the first, in the JSON of a type or of a column's metadata. DDL can hold none."""
    found = []

    def look_at(pairs: list[tuple[str, Any]]) -> None:
        if ("type", "udt") in pairs:
            fields = {key: str(value or "") for key, value in pairs}
            names = (fields.get(key, "") for key in ("class", "pyClass", "serializedClass"))
            if named := foreign_class(*names) if len(fields) == len(pairs) else "with a key given twice":
                found.append(f"The user-defined type {named}")
        found.extend(
            f"A column's {key} that is not a plain value"
            for key, value in pairs
            if key in _HOLD_SQL and not _PLAIN_VALUE.fullmatch(str(value))
        )

    try:
        json.loads(text, object_pairs_hook=look_at)
    except (ValueError, RecursionError):
        # Spark's parser takes some JSON that Python's does not.
        return "A schema in malformed JSON" if "{" in text.lstrip()[:2] else ""
    return next(iter(found), "")


class _Unopened(UserDefinedType):
    @classmethod
    def sqlType(cls) -> DataType:
        raise PlanError("A model cannot read a column of a user-defined type. Select plain values from it.")


def open_no_foreign_classes() -> None:
    """pyspark imports or unpickles the class that a schema names, and a file's footer can name any."""
    open_class = UserDefinedType.fromJson

    def from_json(described: dict[str, Any]) -> UserDefinedType:
        is_own = described.get("pyClass") in OWN_CLASSES.values()
        return open_class({"pyClass": described["pyClass"]}) if is_own else _Unopened()

    UserDefinedType.fromJson = from_json
