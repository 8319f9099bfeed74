"""`sparkloom serve`: runs Spark's Connect server in the foreground, and takes it down when told to stop."""

from __future__ import annotations

import argparse
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Mapping
from pathlib import Path

from sparkloom_protos.errors import SetupError, from_wire
from sparkloom_server.config import PREFIX
from sparkloom_server.launch.properties import ADDRESS, PORT, as_file, compose
from sparkloom_server.launch.shim import spark_home

_SERVER_CLASS = "org.apache.spark.sql.connect.service.SparkConnectServer"
# Where the coordinator writes its port once it serves, or the reason why it cannot.
READY_FILE_VARIABLE = "SPARKLOOM_READY_FILE"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--master", help="the Spark cluster (default: local[*])")
    parser.add_argument("--host", help="the address to listen on (default: 127.0.0.1)")
    parser.add_argument("--port", type=int, help="the port to listen on; 0 takes a free one (default: 15002)")
    parser.add_argument(
        "--store", metavar="URI", help="where jobs and models are kept (default: $SPARKLOOM_STORE)"
    )
    parser.add_argument("--conf", metavar="KEY=VALUE", action="append", default=[], help="any Spark property")
    parser.add_argument(
        "--print-conf",
        action="store_true",
        help="start nothing, and print a file for start-connect-server.sh --properties-file",
    )
    parser.add_argument("--until-stdin-closes", action="store_true", help=argparse.SUPPRESS)


def serve(arguments: argparse.Namespace) -> int:
    properties = compose(_given_properties(arguments))
    if arguments.print_conf:
        print(as_file(properties), end="")
        return 0
    _require_free_port(properties[ADDRESS], int(properties[PORT]))
    stop = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: stop.set())
    if arguments.until_stdin_closes:
        threading.Thread(target=_set_when_stdin_closes, args=(stop,), daemon=True).start()
    with tempfile.TemporaryDirectory(prefix="sparkloom-serve-") as scratch:
        spark = _start_spark(properties, Path(scratch))
        try:
            return _watch(spark, properties, Path(scratch) / "ready", stop)
        finally:
            spark.terminate()
            try:
                spark.wait(60)
            except subprocess.TimeoutExpired:
                spark.kill()


def _given_properties(arguments: argparse.Namespace) -> dict[str, str]:
    given = {}
    for entry in arguments.conf:
        key, equals, value = entry.partition("=")
        if not equals or not key.startswith("spark."):
            raise SetupError(f"--conf takes a Spark property as spark.key=value, not {entry!r}.")
        given[key] = value
    flags = {
        "spark.master": arguments.master,
        ADDRESS: arguments.host,
        PORT: arguments.port,
        f"{PREFIX}store": arguments.store,
    }
    return given | {key: str(value) for key, value in flags.items() if value is not None}


def _require_free_port(host: str, port: int) -> None:
    try:
        socket.create_server((host, port), family=socket.getaddrinfo(host, None)[0][0]).close()
    except (OSError, OverflowError) as error:
        raise SetupError(
            f"Cannot listen on {host}:{port} ({error}). Choose another --port or --host."
        ) from None


def _set_when_stdin_closes(stop: threading.Event) -> None:
    while os.read(0, 1024):
        pass
    stop.set()


def _start_spark(properties: Mapping[str, str], scratch: Path) -> subprocess.Popen[bytes]:
    # In a file, since other users can read a command line. Spark's defaults file still applies.
    (scratch / "spark.conf").write_text(as_file({"spark.log.level": "WARN", **properties}), encoding="utf-8")
    environment = {
        **os.environ,
        "SPARK_HOME": str(spark_home()),
        "PYSPARK_PYTHON": properties["spark.sql.execution.pyspark.python"],
        READY_FILE_VARIABLE: str(scratch / "ready"),
    }
    for name in ("SPARK_REMOTE", "SPARK_CONNECT_MODE_ENABLED"):
        environment.pop(name, None)
    if properties["spark.master"].startswith("local"):
        # Keeps Spark's other ports, and the gang's, on loopback too.
        environment.setdefault("SPARK_LOCAL_IP", "127.0.0.1")
        environment.setdefault("SPARK_SCALA_VERSION", "2.13")
    command: list[str | Path] = [
        *(spark_home() / "bin" / "spark-submit", "--class", _SERVER_CLASS, "--name", "Sparkloom"),
        *("--properties-file", scratch / "spark.conf", "--load-spark-defaults"),
    ]
    return subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, stdout=sys.stderr)


def _watch(
    spark: subprocess.Popen[bytes], properties: Mapping[str, str], ready: Path, stop: threading.Event
) -> int:
    announced = False
    while not stop.is_set():
        if spark.poll() is not None:
            raise SetupError(f"Spark ended with status {spark.returncode}; its log says why.")
        if not announced and ready.exists():
            if error := from_wire(ready.read_text()):
                raise error
            host = f"[{properties[ADDRESS]}]" if ":" in properties[ADDRESS] else properties[ADDRESS]
            print(
                f"Sparkloom serves {properties[f'{PREFIX}store']} at sc://{host}:{ready.read_text()}",
                flush=True,
            )
            announced = True
        time.sleep(0.05)
    return 0
