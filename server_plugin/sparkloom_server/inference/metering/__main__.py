"""Its standard input is the socket that it listens on."""

import os
import socket

from sparkloom_server.inference.metering.reporter import Reporter
from sparkloom_server.store.store import Store

if __name__ == "__main__":
    Reporter(Store(os.environ["SPARKLOOM_STORE"])).serve(socket.socket(fileno=0))
