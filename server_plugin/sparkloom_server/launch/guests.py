"""The processes that share one private server. Each holds a connection to a socket of their user's.

A guest is sent one line: the server's address, or why it has none. To leave, it sends a byte, and is told
whether it is the last. The server stops once the last has hung up, or died. The client's side is in local.py.
"""

from __future__ import annotations

import socket
import threading
from contextlib import suppress
from pathlib import Path

from sparkloom_protos.places import LAST_GUEST


class Guests:
    def __init__(self, descriptor: int, stop: threading.Event) -> None:
        self._listener = socket.socket(fileno=descriptor)
        self._stop = stop
        self._present: set[socket.socket] = set()
        # Kept open until this process ends, which is how the last guest knows that it has.
        self._last: socket.socket | None = None
        self._greeting = b""
        self._lock = threading.Lock()
        threading.Thread(target=self._admit, daemon=True).start()

    def tell(self, line: str) -> None:
        with self._lock:
            if not self._greeting:
                self._greeting = " ".join(line.splitlines()).encode(errors="replace") + b"\n"
                for guest in self._present:
                    _send(guest, self._greeting)

    def close(self) -> None:
        path = Path(self._listener.getsockname())
        path.unlink(missing_ok=True)
        path.with_suffix(".lock").unlink(missing_ok=True)

    def _admit(self) -> None:
        while True:
            guest, _ = self._listener.accept()
            with self._lock:
                if self._last or self._stop.is_set():
                    guest.close()
                    continue
                self._present.add(guest)
                _send(guest, self._greeting)
            threading.Thread(target=self._see_off, args=(guest,), daemon=True).start()

    def _see_off(self, guest: socket.socket) -> None:
        _wait_for(guest)
        with self._lock:
            self._present.remove(guest)
            if self._present:
                guest.close()
                return
            self._last = guest
        _send(guest, LAST_GUEST)
        _wait_for(guest)
        self._stop.set()


def _send(guest: socket.socket, data: bytes) -> None:
    with suppress(OSError):
        guest.sendall(data)


def _wait_for(guest: socket.socket) -> None:
    with suppress(OSError):
        guest.recv(1)
