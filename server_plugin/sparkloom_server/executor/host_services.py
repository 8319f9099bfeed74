"""Processes that serve all of a host's workers. The first worker that finds none starts it."""

from __future__ import annotations

import os
import socket
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

from sparkloom_server.executor.host_folders import locked


def connect_or_start(
    path: Path,
    module_and_arguments: list[str],
    patience_seconds: float,
    *,
    blocking: bool = True,
    variables: Callable[[], dict[str, str]] = dict,
) -> socket.socket:
    """The process gets the socket as its standard input. Its id and its log are in files beside `path`."""
    with suppress(FileNotFoundError, ConnectionRefusedError):
        return _connect(path, blocking)
    with locked(path.parent, patience_seconds):
        with suppress(FileNotFoundError, ConnectionRefusedError):
            return _connect(path, blocking)
        _start(path, module_and_arguments, variables())
        return _connect(path, blocking)


def _connect(path: Path, blocking: bool) -> socket.socket:
    caller = socket.socket(socket.AF_UNIX)
    try:
        caller.setblocking(blocking)
        caller.connect(str(path))
    except OSError:
        caller.close()
        raise
    return caller


def _start(path: Path, module_and_arguments: list[str], variables: dict[str, str]) -> None:
    """The socket listens at once, so callers wait in its queue while the process imports its modules."""
    # As this worker was started, before any user's function could change it.
    environment = psutil.Process().environ()
    # A relative entry would be the session's folder, where users' files are.
    folders = filter(os.path.isabs, environment.get("PYTHONPATH", "").split(os.pathsep))
    environment |= {"PYTHONPATH": os.pathsep.join(folders), **variables}
    path.unlink(missing_ok=True)
    with socket.socket(socket.AF_UNIX) as listener, path.with_suffix(".log").open("w") as log:
        listener.bind(str(path))
        listener.listen(socket.SOMAXCONN)
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", *module_and_arguments],
            cwd=path.parent,
            env=environment,
            stdin=listener,  # type: ignore[call-overload]
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        path.with_suffix(".pid").write_text(str(process.pid))
