"""Answering the shim, which sees what a tenant's SQL asks for. A question that fails raises its refusal."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Sequence
from functools import cache

from sparkloom_server.coordinator.confinement import lists, tables
from sparkloom_server.coordinator.confinement.rules import Confinement


def answer(confinement: Confinement, payload: bytes) -> bytes:
    question, *arguments = json.loads(payload)
    return json.dumps(_QUESTIONS[question](confinement, *arguments)).encode()


def _plan(confinement: Confinement, jvm_class: str, must_be_listed: bool) -> None:
    """A node that is no command, and that an operator's extension makes in the analysis, need not be."""
    name = listed_name(jvm_class)
    group = groups().get(name, "refused" if must_be_listed else "reading")
    if group == "refused":
        raise confinement.refusal(_as_sql(name))
    if group == "changing":
        confinement.change(_as_sql(name))


def _in_added_catalog(confinement: Confinement, jvm_class: str) -> None:
    """Nothing is temporary there, and the shim does not guard it."""
    if groups().get(name := listed_name(jvm_class)) == "temporary_or_lasting":
        confinement.change(_as_sql(name))


def listed_name(jvm_class: str) -> str:
    is_sparks = re.match(r"org\.apache\.spark\.sql\.(catalyst|execution|hive|metricview)\.", jvm_class)
    return jvm_class.rpartition(".")[2].removesuffix("$") if is_sparks else jvm_class


@cache
def groups() -> dict[str, str]:
    """By the name of each class of Spark's logical plans that is listed. Each SQL command has its own."""
    plans = lists.load("plans")
    every = {**plans["allowed"], "refused": plans["refused"]}
    return {name: group for group, names in every.items() for name in names.split()}


def _as_sql(name: str) -> str:
    """AddJarsCommand is ADD JARS."""
    return name if "." in name else re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name.removesuffix("Command")).upper()


def _refuse(confinement: Confinement, what: str) -> None:
    raise confinement.refusal(what)


def _read(confinement: Confinement, paths: Sequence[str]) -> None:
    for path in paths:
        confinement.read(path)


def _write(confinement: Confinement, paths: Sequence[str]) -> None:
    for path in paths:
        confinement.write(path)


def _directory(confinement: Confinement, source: str, options: dict[str, str], paths: Sequence[str]) -> None:
    confinement.source(source, options, writing=True)
    _write(confinement, paths)


def _logged(confinement: Confinement, files: Sequence[str]) -> None:
    if not all(confinement.paths.allows(file, writing=False) for file in files):
        raise confinement.refusal(
            "A stream's log that names files outside your allowedRoots and readableRoots"
        )


def _resumed(confinement: Confinement, value: str) -> None:
    if "." in value and not value.startswith("org.apache.spark.sql.execution.streaming.state."):
        raise confinement.refusal(f"A checkpoint that names the class {value}")


def _setting(confinement: Confinement, key: str, value: str | None, changing: bool) -> None:
    if key in ("", "-v"):
        raise confinement.refusal(f"{'RESET' if changing else 'SET'} without a key", "Name one setting.")
    if changing:
        confinement.set_setting(key, value)
    else:
        confinement.get_setting(key)


def _is_plain_function(_: Confinement, name: str) -> bool:
    """Whether any call of it would pass."""
    return name.lower() in lists.names("functions", "allowed")


_QUESTIONS: dict[str, Callable[..., object]] = {
    "refuse": _refuse,
    "change": Confinement.change,
    "read": _read,
    "write": _write,
    "directory": _directory,
    "logged": _logged,
    "resumed": _resumed,
    "source": Confinement.source,
    "options": Confinement.options,
    "setting": _setting,
    "is_plain_function": _is_plain_function,
    "function": Confinement.function,
    "data_type": Confinement.data_type,
    "plan": _plan,
    "in_added_catalog": _in_added_catalog,
    "definition": tables.check_definition,
    "stored_sql": tables.check_stored_sql,
    "database_folder": tables.database_folder,
    "is_open": tables.is_open,
    "use": tables.use,
    "own": tables.own,
    "visible": tables.visible,
    "read_table": tables.read,
    "write_table": tables.write,
    "own_table": tables.own_table,
    "partitions": tables.check_partitions,
}
