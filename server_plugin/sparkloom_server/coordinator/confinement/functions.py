"""Spark's built-in functions. A few are allowed only with arguments that can be seen to be harmless."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cache
from typing import TYPE_CHECKING

from sparkloom_server.coordinator.confinement import lists

if TYPE_CHECKING:
    from sparkloom_server.coordinator.confinement.rules import Confinement

# A string or a map of strings that is written out, and None for any other expression. A call of a
# schema_of_ function counts as "", since it gives DDL.
Argument = str | Mapping[str, str] | None

_CALLS_JAVA = ("java_method", "reflect", "try_reflect")
# It sets what input_file_name() gives in this task. `transform` needs it after a shuffle.
_RESTORES_FILE = ["org.apache.spark.rdd.InputFileBlockHolder", "set"]


def check(confinement: Confinement, name: str, arguments: Sequence[Argument]) -> None:
    name = name.lower()
    if name in listed("allowed") or (name in _CALLS_JAVA and list(arguments[:2]) == _RESTORES_FILE):
        return
    if name in listed("with_schema"):
        schema = arguments[1] if len(arguments) > 1 else None
        if not isinstance(schema, str):
            raise confinement.refusal(
                f"{name} with a schema that is computed", "Write the schema as a string."
            )
        confinement.data_type(schema)
        _check_options(confinement, name, arguments[2:])
    elif name in listed("with_options"):
        _check_options(confinement, name, arguments[1:])
    elif name in listed("refused") or name in confinement.installed.functions:
        raise confinement.refusal(f"The function {name}")


def _check_options(confinement: Confinement, name: str, arguments: Sequence[Argument]) -> None:
    for options in arguments:
        if not isinstance(options, Mapping):
            raise confinement.refusal(
                f"{name} with options that are computed", "Write them as map('key', 'value')."
            )
        confinement.options(options)


@cache
def listed(group: str) -> frozenset[str]:
    return frozenset(lists.load("functions")[group].split())
