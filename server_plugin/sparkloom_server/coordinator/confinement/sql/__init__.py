"""Checking SQL and tables without Spark's parser, as a gateway must."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

from sparkloom_protos.spark_errors import minor_version
from sparkloom_server.coordinator.confinement.nodes import Node
from sparkloom_server.coordinator.confinement.rules import Confinement
from sparkloom_server.coordinator.confinement.sql import messages, races
from sparkloom_server.coordinator.confinement.sql.catalog import Catalog
from sparkloom_server.coordinator.confinement.sql.tables import Tables
from sparkloom_server.coordinator.confinement.sql.tokens import UncheckableError
from sparkloom_server.coordinator.spark.sessions import Sessions

# A later grammar may have more ways to name a table.
_LAST_KNOWN = (4, 3)


def checks(confinement: Confinement, sessions: Sessions) -> dict[str, Callable[[Node], None]]:
    """For one request. By a message's name, such as "Read.NamedTable", what checks each one of that kind."""
    return {name: partial(_run, check, confinement, sessions) for name, check in messages.CHECKS.items()}


def _run(check: messages.Check, rules: Confinement, sessions: Sessions, node: Node) -> None:
    history = races.history(rules.caller)
    try:
        if check in messages.OF_SQL and minor_version(rules.installed.version) > _LAST_KNOWN:
            raise UncheckableError(f"SQL for Spark {rules.installed.version}")
        with history.lock, ExitStack() as resources:
            check(Tables(rules, Catalog(rules, sessions, resources), history), node)
    except UncheckableError as error:
        what, way_out = (*error.args, "")[:2]
        why = "A gateway cannot check it, as a server with Sparkloom's plugin can."
        raise rules.refusal(what, f"{why} {way_out}".strip()) from None
