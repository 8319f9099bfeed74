"""The one process of a host that writes its counts, and what it has loaded, to the store.

It is a process and not a thread, since Spark kills a worker as soon as its session ends or its LIMIT is met,
and since only another process can tell that one has died.
"""

from __future__ import annotations

import logging
import select
import socket
import threading
import time
import uuid
from contextlib import suppress
from functools import partial
from pathlib import Path

import msgspec

from sparkloom_protos.errors import StoreError
from sparkloom_server.inference.metering.receipts import Meter, Predicted, Receipt, Spent
from sparkloom_server.inference.metering.wire import (
    BEAT_SECONDS,
    HOSTS,
    Account,
    Count,
    Holds,
    HostReport,
    Loaded,
)
from sparkloom_server.store.layout import FORMAT_FILE
from sparkloom_server.store.store import Store

log = logging.getLogger(__name__)

_TICK_SECONDS = 1
# A receipt that has not grown for so long is made final.
_QUIET_SECONDS = 10
# For the coordinator to see that, its tenant is named for so long after its last count.
_NAMED_SECONDS = 3 * _QUIET_SECONDS
# With no process to serve, it waits for the next one, and longer for a store that is down.
_LINGER_SECONDS, _OUTAGE_SECONDS = 3, 600


class Reporter:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._path = f"{HOSTS}/{uuid.uuid4().hex}.json"
        # The threads that listen change these three, and never wait for the store.
        self._lock = threading.Lock()
        self._counted: dict[Account, Predicted] = {}
        self._loaded: dict[socket.socket, frozenset[Loaded]] = {}
        self._left_at = time.monotonic()
        self._meters: dict[Account, Meter[Predicted]] = {}
        self._counted_at: dict[Account, float] = {}
        self._report, self._reported_at = HostReport(socket.gethostname(), [], []), 0.0
        self._is_failing = False

    def serve(self, listener: socket.socket) -> None:
        self._serve_until_idle(listener, _LINGER_SECONDS)
        path = Path(listener.getsockname())
        if not self._is_failing:
            path.with_suffix(".log").unlink(missing_ok=True)
        path.with_suffix(".pid").unlink(missing_ok=True)
        # From here on a caller starts a successor, but one may just have connected.
        path.unlink(missing_ok=True)
        self._serve_until_idle(listener, 0)
        while not self._save(is_ending=True) and self._idle_seconds < _OUTAGE_SECONDS:
            time.sleep(_TICK_SECONDS)

    def _serve_until_idle(self, listener: socket.socket, seconds: float) -> None:
        while True:
            while select.select([listener], [], [], 0)[0]:
                connection = listener.accept()[0]
                with self._lock:
                    self._loaded[connection] = frozenset()
                threading.Thread(target=self._listen, args=[connection], daemon=True).start()
            if self._idle_seconds > seconds:
                return
            select.select([listener], [], [], _TICK_SECONDS)
            self._save(is_ending=False)

    @property
    def _idle_seconds(self) -> float:
        with self._lock:
            return 0 if self._loaded else time.monotonic() - self._left_at

    def _listen(self, connection: socket.socket) -> None:
        decode = msgspec.json.Decoder(Count | Holds).decode
        with suppress(OSError), connection, connection.makefile("rb") as lines:
            for line in lines:
                # A line is cut if its sender dies, or had begun to send it to a reporter that died.
                with suppress(msgspec.DecodeError), self._lock:
                    if isinstance(message := decode(line), Holds):
                        self._loaded[connection] = message.models
                    else:
                        so_far = self._counted.get(message.account, Predicted())
                        self._counted[message.account] = so_far + message.predicted
        with self._lock:
            del self._loaded[connection]
            self._left_at = time.monotonic()

    def _save(self, *, is_ending: bool) -> bool:
        """Says whether no count is left to write. A report that is not written lapses by itself."""
        with self._lock:
            counted, self._counted = self._counted, {}
            loaded = sorted(model for models in self._loaded.values() for model in models)
        now = time.monotonic()
        for account, predicted in counted.items():
            meter = Meter(self._store, account.tenant, Predicted(), partial(_receipt, account))
            self._meters.setdefault(account, meter).total += predicted
            self._counted_at[account] = now
        self._counted_at = {
            account: at
            for account, at in self._counted_at.items()
            if account in self._meters or now - at < _NAMED_SECONDS
        }
        # A write would bring back the folder of a store that was deleted with its server.
        with suppress(StoreError):
            if self._store.is_local and not self._store.is_file(FORMAT_FILE):
                return True
        writes = [partial(self._save_meter, each, is_ending) for each in self._meters]
        failure = None
        for write in [*writes, partial(self._save_report, loaded)]:
            try:
                write()
            except StoreError as error:
                failure = error
        if failure and not self._is_failing:
            log.warning("Counts wait until the store takes them: %s", failure)
        self._is_failing = failure is not None
        return not self._meters

    def _save_meter(self, account: Account, is_ending: bool) -> None:
        meter = self._meters[account]
        meter.save(is_final=False)
        if meter.is_saved and (is_ending or time.monotonic() - self._counted_at[account] > _QUIET_SECONDS):
            # It is not tried twice. A write that seems to fail may have arrived, and been added up.
            self._meters.pop(account).save(is_final=True)

    def _save_report(self, loaded: list[Loaded]) -> None:
        report = HostReport(self._report.host, loaded, sorted({each.tenant for each in self._counted_at}))
        is_due = time.monotonic() - self._reported_at > BEAT_SECONDS and (report.loaded or report.tenants)
        if is_due or report != self._report:
            self._store.write_json(self._path, report)
            self._report, self._reported_at = report, time.monotonic()


def _receipt(account: Account, predicted: Predicted) -> Receipt:
    return Receipt("", account.job, Spent(), model=account.model, predicted=predicted)
