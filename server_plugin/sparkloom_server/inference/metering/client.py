"""Telling the host's reporter what this process has predicted and loaded. It never waits for an answer."""

from __future__ import annotations

import hashlib
import logging
import socket
import sys
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from functools import cache

import msgspec

import sparkloom_protos
from sparkloom_server.executor.host_folders import private_folder
from sparkloom_server.executor.host_services import connect_or_start
from sparkloom_server.inference.metering.receipts import Predicted
from sparkloom_server.inference.metering.wire import Account, Count, Holds, Loaded

log = logging.getLogger(__name__)

# For another process that is starting the reporter, which takes milliseconds.
_PATIENCE_SECONDS = 1
# Until the next try, if it cannot be started, and if its socket is full.
_RETRY_SECONDS, _FULL_SECONDS = 10, 0.2
_MOST_UNSENT_BYTES = 1 << 20
# A GPU's models are dropped by another thread, and an endpoint's rows are counted by many.
_lock = threading.Lock()


def count(store_uri: str, account: Account, predicted: Predicted) -> None:
    if account.model and predicted.rows:
        with _lock:
            _line_for(store_uri).send(Count(account, predicted))


def report_loaded(store_uri: str, models: Iterable[Loaded]) -> None:
    holds = Holds(frozenset(models))
    with _lock:
        if (line := _line_for(store_uri)).holds != holds:
            line.holds = holds
            line.send(holds)


class _Line:
    def __init__(self, store_uri: str) -> None:
        self.holds = Holds(frozenset())
        self._store_uri = store_uri
        self._socket: socket.socket | None = None
        self._unsent = bytearray()
        self._retry_at = 0.0
        self._has_timer = False

    def send(self, message: Count | Holds) -> None:
        if len(self._unsent) < _MOST_UNSENT_BYTES:
            self._unsent += _line_of(message)
        if self._socket and self._flush(self._socket):
            return
        if time.monotonic() >= self._retry_at:
            try:
                self._socket = self._connect()
            except OSError as error:
                log.warning("Predictions are not counted for now: %s", error)
                self._retry_at = time.monotonic() + _RETRY_SECONDS
                return
            self._unsent += _line_of(self.holds)
            self._flush(self._socket)

    def _flush(self, connection: socket.socket) -> bool:
        """Says whether the reporter is still there."""
        try:
            with suppress(BlockingIOError):
                del self._unsent[: connection.send(self._unsent)]
        except OSError:
            connection.close()
            self._socket = None
            return False
        if self._unsent and not self._has_timer:
            timer = threading.Timer(_FULL_SECONDS, self._flush_later)
            timer.daemon = self._has_timer = True
            timer.start()
        return True

    def _flush_later(self) -> None:
        with _lock:
            self._has_timer = False
            if self._socket:
                self._flush(self._socket)

    def _connect(self) -> socket.socket:
        alike = repr((self._store_uri, sys.executable, __file__, sparkloom_protos.__version__))
        path = private_folder("meters") / hashlib.sha256(alike.encode()).hexdigest()[:16]
        # Not as an argument, which every user of the host could read. Its options may hold a credential.
        store = {"SPARKLOOM_STORE": self._store_uri}
        return connect_or_start(
            path, [str(__package__)], _PATIENCE_SECONDS, blocking=False, variables=store.copy
        )


_line_for = cache(_Line)


def _line_of(message: Count | Holds) -> bytes:
    return msgspec.json.encode(message) + b"\n"
