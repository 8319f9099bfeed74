"""The private server behind `connect("local")`.

A store can have only one server, so one user's processes share it. Each client connects to a Unix socket
that other users cannot open, and reads the address and token from it. The server stops after its last client.
"""

from __future__ import annotations

import atexit
import hashlib
import importlib.util
import os
import re
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import IO
from urllib.parse import unquote, urlsplit

from sparkloom.transport.link import Link
from sparkloom_protos.errors import SetupError, SparkloomError, from_wire
from sparkloom_protos.places import LAST_CLIENT, default_store

_SETTINGS = (
    # Safe here: the server's only user could run this code and read these files anyway.
    "spark.sparkloom.allowUserCode=true",
    "spark.sparkloom.allowRemoteCode=true",
    "spark.sparkloom.allowedRoots=/",
    "spark.sparkloom.drainSeconds=10",
    # Spark's other ports are closed to other users too.
    "spark.ui.enabled=false",
    "spark.authenticate=true",
)
_STOP_SECONDS = 80
# The first start compiles the shim.
_START_SECONDS = 900
# A traceback's indented lines are code, which may name an error too.
_CAUSE = re.compile(r"(?!\s).*(Exception|Error|coordinator ended)")
_NO_ANSWER = (
    "The local server on this store is running but does not answer. Stop its `sparkloom_server` process."
)


def server_command(*arguments: str) -> list[str]:
    if not all(importlib.util.find_spec(package) for package in ("torch", "transformers", "py4j")):
        raise SetupError(
            "Running a server here needs sparkloom[server]. Install that, or connect to one: sc://host:15002."
        )
    return [sys.executable, "-P", "-m", "sparkloom_server", *arguments]


class LocalServer:
    """A connection to the local server of this user's store. Starts the server if none is running."""

    def __init__(self) -> None:
        # Whatever spark-defaults.conf says.
        private = ("--master=local[*]", "--host=127.0.0.1", "--port=0", f"--store={default_store()}")
        command = server_command("serve", *private, *(f"--conf={setting}" for setting in _SETTINGS))
        self._connection, self.url = _join_or_start(_socket_path(), command)
        self._pid = os.getpid()
        atexit.register(self.release)

    def release(self) -> None:
        atexit.unregister(self.release)
        # A forked child inherits the connection, but only the process that opened it may release it.
        with self._connection, suppress(OSError):
            if os.getpid() != self._pid:
                return
            self._connection.settimeout(_STOP_SECONDS)
            self._connection.sendall(b"?")
            if self._connection.recv(1) == LAST_CLIENT:
                self._warn_of_unfinished_jobs()
                self._connection.shutdown(socket.SHUT_WR)
                self._connection.recv(1)

    def _warn_of_unfinished_jobs(self) -> None:
        link = Link(self.url)
        with suppress(SparkloomError):
            for job in link.query_once(5, jobs={}).jobs.jobs:
                if not job.HasField("finished_at"):
                    print(
                        f"sparkloom: job {job.id} is still {job.status}, and stops with the local server. It "
                        "continues from its last checkpoint the next time a server starts on this store.",
                        file=sys.stderr,
                    )
        link.close()


def _socket_path() -> Path:
    store = default_store()
    if store.startswith("file:"):
        store = unquote(urlsplit(store).path)
    store = store.rstrip("/") if "://" in store else str(Path(store).expanduser().resolve())
    # A socket's whole path may have about 100 bytes.
    temporary = tempfile.gettempdir() if len(tempfile.gettempdir().encode()) < 55 else "/tmp"
    folder = Path(temporary) / f"sparkloom-local-{os.getuid()}"
    folder.mkdir(mode=0o700, exist_ok=True)
    if folder.lstat().st_uid != os.getuid() or folder.lstat().st_mode & 0o077:
        raise SetupError(f"{folder} is open to other users. Remove it, or set TMPDIR to a private folder.")
    return folder / hashlib.sha256(store.encode()).hexdigest()[:16]


def _join_or_start(path: Path, command: list[str]) -> tuple[socket.socket, str]:
    import fcntl  # Not on Windows, where only a remote server can be used.

    lock_path, deadline = path.with_suffix(".lock"), time.monotonic() + 2 * _STOP_SECONDS
    while time.monotonic() < deadline:
        # A server holds the lock for as long as it lives, and removes the file at the end.
        with lock_path.open("a") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                no_server = os.path.samestat(os.fstat(lock.fileno()), lock_path.stat())
            except (BlockingIOError, FileNotFoundError):
                no_server = False
            if no_server:
                return _start(path, command, lock)
        # These mean a server that is only just starting, or that is stopping.
        with suppress(ConnectionError, FileNotFoundError):
            connection = _connect(path)
            if url := _read_address(connection):
                return connection, url
        time.sleep(0.1)
    raise SetupError(_NO_ANSWER)


def _start(path: Path, command: list[str], lock: IO[str]) -> tuple[socket.socket, str]:
    path.unlink(missing_ok=True)
    with tempfile.TemporaryFile("a+", errors="replace") as log:
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(str(path))
            listener.listen()
            connection = _connect(path)
            # In a session of its own, so that Ctrl-C detaches from a job and does not end the server.
            process = subprocess.Popen(
                [*command, f"--guests={listener.fileno()}"],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[listener.fileno(), lock.fileno()],
                start_new_session=True,
                umask=0o077,
            )
        threading.Thread(target=process.wait, daemon=True).start()
        try:
            if url := _read_address(connection):
                return connection, url
        except ConnectionError:
            pass
        except SetupError as error:
            # The user cannot open this server's log.
            if "log says why" not in str(error):
                raise
        log.seek(0)
        raise SetupError(_start_failure(log.read().splitlines()))


def _connect(path: Path) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX)
    connection.settimeout(_START_SECONDS)
    try:
        connection.connect(str(path))
    except OSError:
        connection.close()
        raise
    return connection


def _read_address(connection: socket.socket) -> str:
    """The server's address, or nothing if it hung up. The connection stays open only with an address."""
    url = ""
    try:
        with connection.makefile(encoding="utf-8") as stream:
            text = stream.readline().strip()
        if error := from_wire(text):
            raise error
        url = text
        return url
    except TimeoutError:
        raise SetupError(_NO_ANSWER) from None
    finally:
        if not url:
            connection.close()


def _start_failure(log: list[str]) -> str:
    causes = list(filter(_CAUSE.match, log)) or log or ["its log is empty"]
    return (
        f"The local server did not start ({causes[0].strip()[:300]}). `sparkloom serve` shows its whole log."
    )
