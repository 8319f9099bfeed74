"""Its argument is the store's URI, and its standard input is the socket that it listens on."""

import socket
import sys

from sparkloom_server.inference.metering.reporter import Reporter
from sparkloom_server.store.store import Store

if __name__ == "__main__":
    Reporter(Store(sys.argv[1])).serve(socket.socket(fileno=0))
