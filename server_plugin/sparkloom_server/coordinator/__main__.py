"""Started by the shim, with its private folder as the argument, and ended by the close of standard input."""

from __future__ import annotations

import json
import os
import shutil
import signal
import sys
import threading
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

from sparkloom_protos.errors import SparkloomError, to_wire
from sparkloom_server.config import Config
from sparkloom_server.coordinator.process import prepare_process
from sparkloom_server.coordinator.spark.cluster import Cluster
from sparkloom_server.executor.device import executor_process
from sparkloom_server.executor.liveness import TICK_SECONDS, StoppedWorkers
from sparkloom_server.executor.preloading import importing_much
from sparkloom_server.inference.model_process.address import start_ahead
from sparkloom_server.launch.serve import PRIVATE_VARIABLE, READY_FILE_VARIABLE
from sparkloom_server.store.layout import FORMAT_FILE, Format
from sparkloom_server.store.store import Store


def main() -> None:
    # Ctrl-C reaches the whole process group, and the JVM decides when we end.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    folder = Path(sys.argv[1])
    cluster = Cluster(json.loads(sys.stdin.buffer.readline()))
    prepare_process(cluster.properties)
    if PRIVATE_VARIABLE in os.environ and sys.platform == "linux":
        threading.Thread(target=_start_model_process, args=(cluster,), daemon=True).start()
    with importing_much():
        from sparkloom_server.coordinator.api.shim_socket import ShimSocket
        from sparkloom_server.coordinator.service import Service

    service = Service(cluster, partial(_tell_serve, cluster), ledger=Store(str(folder)))
    threading.Thread(target=ShimSocket(folder / "socket", service.answer).serve_forever, daemon=True).start()
    threading.Thread(target=service.run, daemon=True).start()
    threading.Thread(target=_end_stopped_workers, args=(cluster,), daemon=True).start()
    try:
        for line in sys.stdin.buffer:
            cluster.update(**json.loads(line))
            # The shim replaces a coordinator that has stopped doing this.
            with suppress(OSError):
                (folder / "alive").touch()
        service.close()
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        # Threads that wait on Spark would hold up an orderly exit, and all that matters is in the store.
        os._exit(0)


def _start_model_process(cluster: Cluster) -> None:
    """So that it imports torch while Spark starts, and not once the first batch waits for it."""
    with suppress(SparkloomError, OSError):  # The service, or a worker, reports these.
        config = Config.from_spark(cluster.properties)
        if found := Store(config.store).read_json(FORMAT_FILE, Format):
            start_ahead(found.store_id, config.stall_seconds)


def _end_stopped_workers(cluster: Cluster) -> None:
    """Those of the driver's JVM. An executor's are left to its host's model process."""
    with suppress(SparkloomError):  # The service reports a wrong setting.
        seconds, workers = Config.from_spark(cluster.properties).stall_seconds, StoppedWorkers()
        driver = set(filter(None, [executor_process()]))
        while True:
            time.sleep(TICK_SECONDS)
            workers.end(driver, seconds)


def _tell_serve(cluster: Cluster, error: SparkloomError | None) -> None:
    if ready := os.environ.get(READY_FILE_VARIABLE):
        with suppress(OSError):
            draft = Path(f"{ready}.draft")
            draft.write_text(to_wire(error) if error else str(cluster.port))
            draft.replace(ready)


main()
