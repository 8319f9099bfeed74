"""`sparkloom serve`: runs Spark's Connect server in the foreground, and takes it down when told to stop."""

from __future__ import annotations

import argparse
import fcntl
import os
import secrets
import shutil
import stat
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from sparkloom_protos.errors import SetupError, SparkloomError, from_wire, to_wire
from sparkloom_server.config import Config
from sparkloom_server.launch import options
from sparkloom_server.launch.class_archive import ClassArchive
from sparkloom_server.launch.clients import Clients
from sparkloom_server.launch.ports import SECRET
from sparkloom_server.launch.properties import (
    ADDRESS,
    CLASS_PATH,
    PORT,
    STOCK_TOKEN_VARIABLE,
    as_file,
    compose,
    spark_defaults,
)
from sparkloom_server.launch.shim import spark_home

SERVER_CLASS = "org.apache.spark.sql.connect.service.SparkConnectServer"
# Where the coordinator writes its port once it serves, or the reason why it cannot.
READY_FILE_VARIABLE = "SPARKLOOM_READY_FILE"
# Set for the coordinator of a private server, whose user is waiting for it.
PRIVATE_VARIABLE = "SPARKLOOM_PRIVATE"
# Ten times the JVM's own. Its optimizing compiler would take a third of a start, on code that runs only then.
_LATER_OPTIMIZING = (
    *("-XX:Tier4InvocationThreshold=50000", "-XX:Tier4MinInvocationThreshold=6000"),
    *("-XX:Tier4CompileThreshold=150000", "-XX:Tier4BackEdgeThreshold=400000"),
)
_STOP_SECONDS = 60
_SCRATCH_PREFIX, _LOCK = "sparkloom-serve-", "lock"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--master", help="the Spark cluster (default: local[*])")
    options.add_arguments(parser, "15002")
    parser.add_argument(
        "--print-conf",
        action="store_true",
        help="start nothing, and print a file for start-connect-server.sh --properties-file",
    )
    # A listening socket's descriptor. It makes this the private server of the processes that connect there.
    parser.add_argument("--guests", dest="clients_socket", type=int, help=argparse.SUPPRESS)


def serve(arguments: argparse.Namespace) -> int:
    if arguments.print_conf:
        _print_conf(compose(_given_properties(arguments)))
        return 0
    stop = options.stop_signal(arguments)
    if arguments.clients_socket is None:
        _run(arguments, "", stop, lambda store, url: print(f"Sparkloom serves {store} at {url}", flush=True))
        return 0
    # Spark's own shared secret suits a server with one user.
    clients, token = Clients(arguments.clients_socket, stop), secrets.token_hex(32)
    try:
        _run(arguments, token, stop, lambda _, url: clients.tell(f"{url}/;token={token}"))
    except SparkloomError as error:
        clients.tell(to_wire(error))
        raise
    finally:
        clients.close()
    return 0


def _run(
    arguments: argparse.Namespace, token: str, stop: threading.Event, announce: Callable[[str, str], None]
) -> None:
    properties = compose(_given_properties(arguments))
    config, address = Config.from_spark(properties), properties[ADDRESS]
    options.require_free_port(address, properties[PORT])
    host = options.in_url(address)
    with scratch_folder() as (scratch, lock):
        # With a user's own jars ahead of Spark's, the JVM would ignore an archive.
        archived = token and os.pathsep not in properties[CLASS_PATH]
        archive = ClassArchive(properties[CLASS_PATH], scratch) if archived else None
        spark = _start_spark(properties, token, scratch, lock, archive)
        try:
            _watch(spark, scratch / "ready", stop, lambda port: announce(config.store, f"sc://{host}:{port}"))
        finally:
            spark.terminate()
            try:
                spark.wait(config.drain_seconds + _STOP_SECONDS)
            except subprocess.TimeoutExpired:
                spark.kill()
        if archive:
            archive.renew()


def _given_properties(arguments: argparse.Namespace) -> dict[str, str]:
    master = {"spark.master": arguments.master} if arguments.master else {}
    given = options.given_properties(arguments) | master
    on_command_line = any(entry.startswith(f"{SECRET}=") for entry in arguments.conf)
    if on_command_line and Config.from_spark(spark_defaults() | given).authenticates:
        raise SetupError(f"Others can read a command line. Put {SECRET} in the file of --config.")
    return given


def _print_conf(properties: Mapping[str, str]) -> None:
    if SECRET in properties and stat.S_ISREG(mode := os.fstat(sys.stdout.fileno()).st_mode):
        # The shell has made the file, as a rule for all to read.
        os.fchmod(sys.stdout.fileno(), stat.S_IMODE(mode) & ~stat.S_IRWXO)
    print(as_file(properties), end="")


def _start_spark(
    properties: Mapping[str, str], token: str, scratch: Path, lock: IO[str], archive: ClassArchive | None
) -> subprocess.Popen[bytes]:
    if archive:
        properties = {**properties, CLASS_PATH: archive.class_path}
    # In a file, since other users can read a command line. Spark's defaults file still applies.
    (scratch / "spark.conf").write_text(as_file({"spark.log.level": "WARN", **properties}), encoding="utf-8")
    java_options = (
        # So that Spark's temporary files go with ours, even after a kill.
        f'-Djava.io.tmpdir="{scratch}"',
        # G1 grows its heap for any array of over half a region, such as each chunk of a model in transfer.
        "-XX:G1HeapRegionSize=32m",
        *(archive.java_options if archive else ()),
        *(_LATER_OPTIMIZING if token else ()),
    )
    environment = {
        **os.environ,
        "SPARK_HOME": str(spark_home()),
        "PYSPARK_PYTHON": properties["spark.sql.execution.pyspark.python"],
        READY_FILE_VARIABLE: str(scratch / "ready"),
        "SPARK_SUBMIT_OPTS": " ".join((*java_options, os.environ.get("SPARK_SUBMIT_OPTS", ""))),
    }
    if sys.platform == "darwin":
        # Spark forks its Python workers, and macOS would end one as soon as it used an Objective-C class.
        environment.setdefault("OBJC_DISABLE_INITIALIZE_FORK_SAFETY", "YES")
    if token:
        environment |= {STOCK_TOKEN_VARIABLE: token, PRIVATE_VARIABLE: "1"}
    elif Config.from_spark(properties).authenticates:
        # Here it holds the operator's own token, which Spark would demand of everyone.
        environment.pop(STOCK_TOKEN_VARIABLE, None)
    for name in ("SPARK_REMOTE", "SPARK_CONNECT_MODE_ENABLED"):
        environment.pop(name, None)
    if properties["spark.master"].startswith("local"):
        # Keeps Spark's other ports, and the gang's, on loopback too.
        environment.setdefault("SPARK_LOCAL_IP", "127.0.0.1")
        environment.setdefault("SPARK_SCALA_VERSION", "2.13")
    command: list[str | Path] = [
        *(spark_home() / "bin" / "spark-submit", "--class", SERVER_CLASS, "--name", "Sparkloom"),
        *("--properties-file", scratch / "spark.conf", "--load-spark-defaults"),
    ]
    return subprocess.Popen(
        command, env=environment, stdin=subprocess.DEVNULL, stdout=sys.stderr, pass_fds=[lock.fileno()]
    )


def _watch(
    spark: subprocess.Popen[bytes], ready: Path, stop: threading.Event, announce: Callable[[str], None]
) -> None:
    announced = False
    while not stop.is_set():
        if spark.poll() is not None:
            raise SetupError(f"Spark ended with status {spark.returncode}; its log says why.")
        if not announced and ready.exists():
            if error := from_wire(ready.read_text()):
                raise error
            announce(ready.read_text())
            announced = True
        time.sleep(0.05)


@contextmanager
def scratch_folder() -> Iterator[tuple[Path, IO[str]]]:
    """With the open file that keeps it. One that a killed server left is removed by the next to start."""
    _remove_abandoned()
    folder = Path(tempfile.mkdtemp(prefix=_SCRATCH_PREFIX))
    try:
        # It gets its name only once it is held.
        with (folder / "draft").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            (folder / "draft").rename(folder / _LOCK)
            yield folder, lock
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _remove_abandoned() -> None:
    for folder in Path(tempfile.gettempdir()).glob(f"{_SCRATCH_PREFIX}*"):
        with suppress(OSError):
            if folder.lstat().st_uid == os.getuid():
                with (folder / _LOCK).open() as lock:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    shutil.rmtree(folder)
