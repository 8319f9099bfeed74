"""Finding the host's model process, and starting it if there is none."""

from __future__ import annotations

import hashlib
import os
import sys
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

import psutil

import sparkloom_protos
from sparkloom_server.executor.host_folders import private_folder
from sparkloom_server.executor.host_services import connect_or_start


def socket_path(store_id: str) -> Path:
    """Executors share a process only if it would serve them alike."""
    alike = (store_id, sys.executable, __file__, sparkloom_protos.__version__)
    gpus = os.environ.get("CUDA_VISIBLE_DEVICES")
    return private_folder("models") / hashlib.sha256(repr((alike, gpus)).encode()).hexdigest()[:16]


def connect(store_id: str, patience_seconds: float) -> Connection:
    # The store's id only tells it from other processes.
    path, command = socket_path(store_id), [str(__package__), store_id]
    return Connection(connect_or_start(path, command, patience_seconds, variables=_variables).detach())


def start_ahead(store_id: str, patience_seconds: float) -> None:
    """For a process under the same JVM as the workers that will use it."""
    connect(store_id, patience_seconds).close()


def supervisor_of(store_id: str) -> psutil.Process | None:
    with suppress(OSError, ValueError, psutil.Error):
        found = psutil.Process(int(socket_path(store_id).with_suffix(".pid").read_text()))
        # The file outlives a supervisor that was killed, and another process may have got its id.
        if found.cmdline()[-2:] == [__package__, store_id]:
            return found
    return None


def _variables() -> dict[str, str]:
    from sparkloom_server.store.cache import cache_root

    # Spark sets the second for its workers. Each task then sets its own number of threads.
    return {
        "SPARKLOOM_CACHE": str(cache_root().absolute()),
        "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", "1"),
    }
