from __future__ import annotations

import os
import sys
import warnings
from contextlib import ExitStack

from sparkloom.loom import Loom
from sparkloom.transport.link import Link
from sparkloom.transport.local_server import LocalServer
from sparkloom.transport.spark import SparkSession, too_new_for
from sparkloom_protos.errors import PlanError


def connect(remote: str | SparkSession | None = None) -> Loom:
    """Connects to a Spark Connect server that has the Sparkloom plugin, or to a Sparkloom gateway.

    Args:
        remote: A URL such as "sc://host:15002", a Connect SparkSession, or "local" for a private server
            that ends with the last process that uses it. By default $SPARK_REMOTE, and without that "local".
    """
    if remote is None:
        remote = os.environ.get("SPARK_REMOTE")
        if not remote:
            print("sparkloom: SPARK_REMOTE is not set, so a local server is used.", file=sys.stderr)
            remote = "local"
    if not isinstance(remote, SparkSession) and not str(remote).startswith(("sc://", "local")):
        given = "a classic session" if hasattr(remote, "sparkContext") else "this"
        raise PlanError(f'connect takes "sc://host:15002", a Spark Connect session or "local", not {given}.')
    with ExitStack() as resources:
        if isinstance(remote, str) and not remote.startswith("sc://"):
            if remote not in ("local", "local[*]"):
                raise PlanError(
                    'connect takes "local" or "sc://host:15002". For other masters, use `sparkloom serve`.'
                )
            server = LocalServer()
            resources.callback(server.release)
            remote = server.url
        link = Link(remote)
        resources.callback(link.close)
        if advice := too_new_for(link.query(server={}).server.spark_version):
            warnings.warn(advice, stacklevel=2)
        return Loom(link, resources.pop_all())
