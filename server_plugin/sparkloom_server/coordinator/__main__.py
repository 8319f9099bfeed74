"""Started by the shim, with its private folder as the argument, and ended by the close of standard input."""

from __future__ import annotations

import json
import logging
import os
import shutil
import signal
import sys
import threading
from pathlib import Path

from sparkloom_server.coordinator.cluster import Cluster
from sparkloom_server.coordinator.service import Service
from sparkloom_server.coordinator.shim_socket import ShimSocket


def main() -> None:
    # Ctrl-C reaches the whole process group, and the JVM decides when we end.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    logging.basicConfig(format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    logging.getLogger("sparkloom_server").setLevel(logging.INFO)
    folder = Path(sys.argv[1])
    cluster = Cluster(json.loads(sys.stdin.buffer.readline()))
    service = Service(cluster, folder)
    threading.Thread(target=ShimSocket(folder / "socket", service.answer).serve_forever, daemon=True).start()
    threading.Thread(target=service.run, daemon=True).start()
    try:
        for line in sys.stdin.buffer:
            cluster.update(**json.loads(line))
        service.close()
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        # Threads that wait on Spark would hold up an orderly exit, and all that matters is in the store.
        os._exit(0)


main()
