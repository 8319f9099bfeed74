"""A user-defined type names a JVM class to make, or holds a Python class as a pickle."""

from __future__ import annotations

import json
from typing import Any

# Spark ML's vectors and matrices, by their JVM class and their Python class.
_OWN = {
    (f"org.apache.spark.{package}.linalg.{name}", f"pyspark.{package}.linalg.{name}")
    for package in ("ml", "mllib")
    for name in ("VectorUDT", "MatrixUDT")
}


def foreign_class(jvm_class: str, python_class: str, pickled: str) -> str:
    """Its name, unless it is one of Spark's own."""
    if not pickled and any(jvm_class == jvm and python_class in ("", python) for jvm, python in _OWN):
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
