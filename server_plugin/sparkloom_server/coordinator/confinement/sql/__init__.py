"""Checking SQL and tables without Spark's parser, as a gateway must."""

from __future__ import annotations

from collections.abc import Callable

from sparkloom_server.coordinator.confinement.nodes import Node
from sparkloom_server.coordinator.confinement.rules import Confinement
from sparkloom_server.coordinator.spark.sessions import Sessions


def checks(confinement: Confinement, sessions: Sessions) -> dict[str, Callable[[Node], None]]:
    """For one request. By a message's name, such as "Read.NamedTable", what checks each one of that kind."""
    return {}
