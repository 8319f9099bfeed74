"""A user-defined type names a JVM class to make, or holds a Python class as a pickle."""

from __future__ import annotations

import json
from typing import Any

from pyspark.sql.types import DataType, UserDefinedType

from sparkloom_protos.errors import PlanError

# Spark ML's vectors and matrices, from their JVM class to their Python class.
OWN_CLASSES = {
    f"org.apache.spark.{package}.linalg.{name}": f"pyspark.{package}.linalg.{name}"
    for package in ("ml", "mllib")
    for name in ("VectorUDT", "MatrixUDT")
}


def foreign_class(jvm_class: str, python_class: str, pickled: str) -> str:
    """Its name, unless it is one of Spark's own."""
    if not pickled and jvm_class in OWN_CLASSES and python_class in ("", OWN_CLASSES[jvm_class]):
        return ""
    return jvm_class or python_class or "without a name"


def class_in(text: str) -> str:
    """The first foreign class in a type's JSON. DDL cannot name one."""
    found = []

    def look_at(pairs: list[tuple[str, Any]]) -> None:
        if ("type", "udt") in pairs:
            fields = {key: str(value or "") for key, value in pairs}
            names = (fields.get(key, "") for key in ("class", "pyClass", "serializedClass"))
            found.append(foreign_class(*names) if len(fields) == len(pairs) else "with a key given twice")

    try:
        json.loads(text, object_pairs_hook=look_at)
    except (ValueError, RecursionError):
        # Spark's parser takes some JSON that Python's does not.
        return "that this malformed JSON may name" if "{" in text.lstrip()[:2] else ""
    return next(filter(None, found), "")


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
