"""Its standard input is the socket that it listens on."""

import socket
from pathlib import Path

from sparkloom_server.executor.preloading import preload
from sparkloom_server.inference.model_process.supervisor import Supervisor

if __name__ == "__main__":
    listener = socket.socket(fileno=0)
    path = Path(listener.getsockname())
    preload()
    try:
        Supervisor(listener).serve()
    finally:
        # While it still listens, so that this cannot be the socket of a successor.
        path.unlink(missing_ok=True)
    if (log := path.with_suffix(".log")).exists() and not log.stat().st_size:
        log.unlink(missing_ok=True)
