"""What `sparkloom doctor` checks, with each check after those that it depends on."""

from __future__ import annotations

import os
import platform

from sparkloom.connection import connect
from sparkloom.transport.link import Link
from sparkloom.transport.spark import VERSION, too_new_for
from sparkloom_protos import __version__
from sparkloom_protos.errors import NotAllowedError, SetupError, SparkloomError
from sparkloom_protos.v1.service_pb2 import Check, ServerInfo


def diagnose(remote: str | None) -> list[Check]:
    """Checks a server, by default $SPARK_REMOTE or else a local one. Stops if it cannot connect."""
    client = f"Sparkloom {__version__}, pyspark {VERSION}, Python {platform.python_version()}"
    checks = [Check(name="client", ok=True, detail=client)]
    try:
        with connect(remote or os.environ.get("SPARK_REMOTE") or "local") as loom:
            checks += _about(loom._link, loom._link.query(server={}).server)
            checks += loom._link.command(check_cluster={}).checks.checks
    except SparkloomError as error:
        checks.append(_failure(error))
    return checks


def _about(link: Link, server: ServerInfo) -> list[Check]:
    release = server.server.release
    same = release == __version__
    too_new, _, remedy = too_new_for(server.spark_version).partition(". ")
    return [
        Check(name="server", ok=True, detail=f"{link.address}, Spark {server.spark_version}"),
        Check(name="java", ok=True, detail=server.java_version),
        Check(name="plugin", ok=True, detail=f"protocol {server.server.protocol_version}"),
        Check(
            name="versions",
            ok=same,
            detail=f"Sparkloom {__version__} here, and {release} on the server",
            fix="" if same else f"Install sparkloom=={release} here, or newer options may be refused.",
        ),
        *([Check(name="pyspark", ok=False, detail=f"{too_new}.", fix=remedy)] if too_new else []),
        Check(name="identity", ok=True, detail=_identity(server)),
    ]


def _identity(server: ServerInfo) -> str:
    tenant = f"{server.tenant!r}{', an admin' * server.admin}"
    if not server.authenticates:
        return f"{tenant}, as claimed by the client, not authenticated"
    limits = (
        "confined: runs no code, and reaches only its roots" if server.confined else "trusted to run code"
    )
    return f"{server.person!r}, a {server.role} of {tenant}, authenticated, {limits}"


def _failure(error: SparkloomError) -> Check:
    """Our errors give the cause in their first sentence, and the remedy after it."""
    cause, _, remedy = str(error).partition(". ")
    name = "identity" if isinstance(error, NotAllowedError) else "server"
    if isinstance(error, SetupError):
        topics = {"Java": "java", "plugin": "plugin", "protocol": "versions", "store": "store"}
        name = next((topic for word, topic in topics.items() if word in cause), name)
    return Check(name=name, ok=False, detail=f"{cause.rstrip('.')}.", fix=remedy or "See the server's log.")
