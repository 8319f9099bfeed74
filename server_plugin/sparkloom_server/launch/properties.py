"""The Spark properties that load Sparkloom, and the file format that Spark reads them in."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping

from sparkloom_server.config import PREFIX, Config
from sparkloom_server.launch.shim import shim_jar
from sparkloom_server.store.store import normalise_uri

ADDRESS = "spark.connect.grpc.binding.address"
PORT = "spark.connect.grpc.binding.port"
_SHIM = "org.apache.spark.sparkloom"


def compose(given: Mapping[str, str]) -> dict[str, str]:
    """The operator's properties, with ours added. Where both fill a list, it holds both."""
    config = Config.from_spark(given)
    python = config.python or sys.executable
    defaults = {
        ADDRESS: "127.0.0.1",
        PORT: "15002",
        "spark.master": "local[*]",
        f"{PREFIX}python": python,
        "spark.sql.execution.pyspark.python": os.environ.get("PYSPARK_PYTHON", python),
        # A client should not be shown the JVM's stack.
        "spark.sql.connect.serverStacktrace.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
    }
    properties = {**defaults, **given, f"{PREFIX}store": normalise_uri(config.store)}
    lists = {
        "spark.driver.extraClassPath": (os.pathsep, str(shim_jar())),
        "spark.extraListeners": (",", f"{_SHIM}.Lifecycle"),
        "spark.connect.extensions.command.classes": (",", f"{_SHIM}.Commands"),
        "spark.connect.extensions.relation.classes": (",", f"{_SHIM}.Relations"),
        "spark.connect.extensions.expression.classes": (",", f"{_SHIM}.Expressions"),
    }
    for key, (separator, ours) in lists.items():
        theirs = [entry for entry in given.get(key, "").split(separator) if entry and entry != ours]
        properties[key] = separator.join([*theirs, ours])
    return properties


def as_file(properties: Mapping[str, str]) -> str:
    escapes = str.maketrans({"\\": "\\\\", "\n": "\\n", "\r": "\\r"})
    return "".join(f"{key}={value.translate(escapes)}\n" for key, value in sorted(properties.items()))
