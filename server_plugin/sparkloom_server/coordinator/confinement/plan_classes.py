"""The classes of Spark's logical plans, of which each SQL command has its own."""

from __future__ import annotations

import re
from functools import cache

from sparkloom_server.coordinator.confinement import lists
from sparkloom_server.coordinator.confinement.rules import Confinement


def check(confinement: Confinement, jvm_class: str, must_be_listed: bool) -> None:
    """A node that is no command, and that an operator's extension makes in the analysis, need not be."""
    name = listed_name(jvm_class)
    group = groups().get(name, "refused" if must_be_listed else "reading")
    if group == "refused":
        raise confinement.refusal(_as_sql(name))
    if group == "changing":
        confinement.change(_as_sql(name))


def check_in_added_catalog(confinement: Confinement, jvm_class: str) -> None:
    """Nothing is temporary there, and the shim does not guard it."""
    if groups().get(name := listed_name(jvm_class)) == "temporary_or_lasting":
        confinement.change(_as_sql(name))


def listed_name(jvm_class: str) -> str:
    is_sparks = re.match(r"org\.apache\.spark\.sql\.(catalyst|execution|hive|metricview)\.", jvm_class)
    return jvm_class.rpartition(".")[2].removesuffix("$") if is_sparks else jvm_class


@cache
def groups() -> dict[str, str]:
    """By the name of each class that is listed."""
    plans = lists.load("plans")
    every = {**plans["allowed"], "refused": plans["refused"]}
    return {name: group for group, names in every.items() for name in names.split()}


def _as_sql(name: str) -> str:
    """AddJarsCommand is ADD JARS."""
    return name if "." in name else re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name.removesuffix("Command")).upper()
