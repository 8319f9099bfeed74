"""What `sparkloom doctor` checks, with each check after those that it depends on."""

from __future__ import annotations

import os
import platform
from dataclasses import dataclass

from sparkloom.connection import connect
from sparkloom.transport.link import Link
from sparkloom.transport.spark import VERSION, too_new_for
from sparkloom_protos import __version__
from sparkloom_protos.errors import NotAllowedError, SetupError, SparkloomError
from sparkloom_protos.v1.service_pb2 import ServerInfo


@dataclass(frozen=True)
class Check:
    name: str
    ok: bool
    detail: str
    # Empty if it is ok.
    fix: str = ""


def diagnose(remote: str | None) -> list[Check]:
    """Checks a server, by default $SPARK_REMOTE or else a local one. Stops if it cannot connect."""
    client = f"Sparkloom {__version__}, pyspark {VERSION}, Python {platform.python_version()}"
    checks = [Check("client", True, client)]
    try:
        with connect(remote or os.environ.get("SPARK_REMOTE") or "local") as loom:
            checks += _about(loom._link, loom._link.query(server={}).server)
            found = loom._link.command(check_cluster={}).checks.checks
    except SparkloomError as error:
        return [*checks, _failure(error)]
    return checks + [Check(each.name, each.ok, each.detail, each.fix) for each in found]


def _about(link: Link, server: ServerInfo) -> list[Check]:
    release = server.server.release
    same = release == __version__
    too_new, _, remedy = too_new_for(server.spark_version).partition(". ")
    return [
        Check("server", True, f"{link.address}, Spark {server.spark_version}"),
        Check("java", True, server.java_version),
        Check("plugin", True, f"protocol {server.server.protocol_version}"),
        Check(
            "versions",
            same,
            f"Sparkloom {__version__} here, and {release} on the server",
            "" if same else f"Install sparkloom=={release} here, or newer options may be refused.",
        ),
        *([Check("pyspark", False, f"{too_new}.", remedy)] if too_new else []),
        Check("identity", True, _identity(server)),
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
    return Check(name, False, f"{cause.rstrip('.')}.", remedy or "See the server's log.")
