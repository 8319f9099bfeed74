"""The Spark properties that load Sparkloom, and the file format that Spark reads them in."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Mapping
from pathlib import Path

from sparkloom_protos.errors import SetupError
from sparkloom_protos.places import is_loopback
from sparkloom_server.config import PREFIX, Config
from sparkloom_server.executor.capacity import host_cores
from sparkloom_server.executor.gpus import visible_gpus
from sparkloom_server.launch.ports import closed_ports
from sparkloom_server.launch.shim import shim_jar, spark_home
from sparkloom_server.store.uris import normalise_uri

ADDRESS = "spark.connect.grpc.binding.address"
PORT = "spark.connect.grpc.binding.port"
CLASS_PATH = "spark.driver.extraClassPath"
STOCK_TOKEN_VARIABLE = "SPARK_CONNECT_AUTHENTICATE_TOKEN"
_ENTRY = re.compile(r"(spark\.[^\s=:]+)\s*[=:]?\s*(.*)")
_REDACTION, _SPARKS_REDACTION = "spark.redaction.regex", "(?i)secret|password|token|access[.]?key|credential"
_SHIM = "org.apache.spark.sparkloom"


def compose(given: Mapping[str, str]) -> dict[str, str]:
    """The operator's properties, with ours added. Where both fill a list, it holds both."""
    usual = spark_defaults()
    config = Config.from_spark({**usual, **given})
    master = {**usual, **given}.get("spark.master", "local[*]")
    python = config.python or sys.executable
    defaults = {
        ADDRESS: "127.0.0.1",
        PORT: "15002",
        "spark.master": master,
        f"{PREFIX}python": python,
        "spark.sql.execution.pyspark.python": os.environ.get("PYSPARK_PYTHON", python),
        # A client should not be shown the JVM's stack.
        "spark.sql.connect.serverStacktrace.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
        "spark.scheduler.mode": "FAIR",
    }
    if sys.platform == "linux" and master.startswith("local"):
        # Not on a cluster, where an executor without the package could then run no Python at all.
        defaults["spark.python.daemon.module"] = "sparkloom_server.executor.daemon"
    if config.authenticates:
        defaults |= closed_ports(master, {**usual, **given})
    # Spark reads the rest of that file itself, so the secrets in it are not copied.
    kept = {key: value for key, value in usual.items() if key in defaults or key.startswith(PREFIX)}
    properties = {**defaults, **kept, **given, f"{PREFIX}store": normalise_uri(config.store)}
    if "spark.task.cpus" not in usual | properties:
        properties |= _slot_for_each_gpu(master)
    require_safe(config, usual | properties)
    if variables := [each.key_variable for each in config.endpoint.values() if each.key_variable]:
        # The Spark UI and the event log show spark.executorEnv.*, but for the names that match this.
        hidden = (usual | properties).get(_REDACTION, _SPARKS_REDACTION)
        properties[_REDACTION] = "|".join([hidden, *(f"Env[.]{each}" for each in sorted(set(variables)))])
    lists = {
        CLASS_PATH: (os.pathsep, str(shim_jar())),
        "spark.extraListeners": (",", f"{_SHIM}.Lifecycle"),
        "spark.sql.extensions": (",", f"{_SHIM}.Extensions"),
        "spark.connect.grpc.interceptor.classes": (",", f"{_SHIM}.Gate"),
        "spark.connect.extensions.command.classes": (",", f"{_SHIM}.Commands"),
        "spark.connect.extensions.relation.classes": (",", f"{_SHIM}.Relations"),
        "spark.connect.extensions.expression.classes": (",", f"{_SHIM}.Expressions"),
    }
    for key, (separator, ours) in lists.items():
        theirs = [
            entry.strip() for source in (given, usual) for entry in source.get(key, "").split(separator)
        ]
        # gRPC runs the first interceptor last, so the operator's own see every call before ours answers it.
        # A JVM's class archive holds only while the start of the class path stays the same.
        entries = [*theirs, ours] if key.endswith("ClassPath") else [ours, *theirs]
        properties[key] = separator.join(dict.fromkeys(filter(None, entries)))
    return properties


def _slot_for_each_gpu(master: str) -> dict[str, str]:
    """A local master hands out no GPUs, so it gets as many slots as GPUs, and workers choose their own."""
    local = re.fullmatch(r"local\[(\*|[1-9]\d*)(\s*,\s*\d+)?]", master)
    if not local or not (gpus := len(visible_gpus())):
        return {}
    threads = max(host_cores(), gpus) if local[1] == "*" else int(local[1])
    slots = min(gpus, threads)
    cpus = threads // slots
    # With the threads named, it does not matter how the JVM counts, and no remainder makes a further slot.
    return {"spark.master": f"local[{slots * cpus}{local[2] or ''}]", "spark.task.cpus": str(cpus)}


def require_safe(config: Config, properties: Mapping[str, str]) -> None:
    if not config.authentication and not is_loopback(properties[ADDRESS]):
        raise SetupError(
            f"On {properties[ADDRESS] or 'every address'}, whoever reaches the server could act as any user. "
            f"Set {PREFIX}authentication to tokens or proxy, or to none if you mean that."
        )
    if config.trusts("tokens") and "spark.connect.authenticate.token" in properties:
        raise SetupError("A request can carry only one token. Leave out spark.connect.authenticate.token.")


def spark_defaults() -> dict[str, str]:
    path = Path(os.environ.get("SPARK_CONF_DIR") or spark_home() / "conf", "spark-defaults.conf")
    return read_file(path, strict=False) if path.is_file() else {}


def read_file(path: Path | None, *, strict: bool = True) -> dict[str, str]:
    """As Spark reads spark-defaults.conf. If `strict`, a line that is no Spark property is an error."""
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n") if path else []
    except (OSError, UnicodeDecodeError) as error:
        raise SetupError(f"Cannot read {path}: {getattr(error, 'strerror', 'it is not UTF-8')}.") from None
    properties, begun = {}, ""
    for number, text in enumerate([*lines, ""], 1):
        line, begun = begun + text.strip(), ""
        if not line or line.startswith(("#", "!")):
            continue
        if (len(line) - len(line.rstrip("\\"))) % 2:
            begun = line[:-1]
        elif entry := _ENTRY.fullmatch(line):
            properties[entry[1]] = re.sub(r"\\(u[0-9a-fA-F]{4}|.)", _unescape, entry[2])
        elif strict:
            # Not quoted, since it may be a secret.
            raise SetupError(f"Line {number} of {path} is not of the form spark.key=value.")
    return properties


def _unescape(found: re.Match[str]) -> str:
    code = found[1]
    return chr(int(code[1:], 16)) if len(code) > 1 else {"n": "\n", "r": "\r", "t": "\t"}.get(code, code)


def as_file(properties: Mapping[str, str]) -> str:
    escapes = str.maketrans({"\\": "\\\\", "\n": "\\n", "\r": "\\r"})
    return "".join(f"{key}={value.translate(escapes)}\n" for key, value in sorted(properties.items()))
