"""Keeps a second coordinator off a store.

Object stores cannot create a file only if it is absent, so the holder rewrites a lease file, a newcomer
watches it for signs of life, and a holder that finds another's name in it stops.

A holder that only stalled may wake after the newcomer has taken over. So it reads the lease again between
writing a draft and moving it into place, and the newcomer deletes all drafts before it reads any record.
"""

from __future__ import annotations

import math
import os
import socket
import time
import uuid
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import psutil

from sparkloom_protos.errors import CorruptFileError, SetupError, StoreError
from sparkloom_server.store.store import Store

RENEW_SECONDS = 2.0
_SILENCE_SECONDS = 12.0
_LEASE_FILE = "lease.json"


@dataclass(frozen=True)
class _Holder:
    token: str
    host: str
    # Process ids can be compared only within one of these.
    process_table: str
    pid: int
    started_at: float
    renewals: int = 0


class Lease:
    def __init__(self, store: Store) -> None:
        self._store = store
        started_at = psutil.Process().create_time()
        self._me = _Holder(uuid.uuid4().hex, socket.gethostname(), _process_table(), os.getpid(), started_at)
        self._renewed_at = time.time()

    def acquire(self) -> None:
        holder = self._read()
        if holder is not None and holder.token != self._me.token and self._is_alive(holder):
            raise self._refusal(holder)
        self._store.write_json(_LEASE_FILE, self._me)
        self._store.delete_drafts("", -math.inf)
        self._renewed_at = time.time()
        # Of two that start together, the later write wins, and this gives it time to land.
        time.sleep(0.2 if self._store.is_local else 1.0)
        self.renew()

    def renew(self) -> None:
        """Raises SetupError if another coordinator has taken the store."""
        self.require_held()
        self._me = replace(self._me, renewals=self._me.renewals + 1)
        began = time.time()
        _RenewingStore(self._store.uri, self).write_json(_LEASE_FILE, self._me)
        self._renewed_at = began

    def require_held(self) -> None:
        holder = self._read()
        if holder is not None and holder.token != self._me.token:
            raise self._refusal(holder)
        if holder is None and time.time() - self._renewed_at > _SILENCE_SECONDS:
            raise SetupError(
                f"Another Sparkloom server may have used the store {self._store.shown} meanwhile."
            )

    def release(self) -> None:
        holder = self._read()
        if holder is not None and holder.token == self._me.token:
            self._store.delete(_LEASE_FILE)

    def _read(self) -> _Holder | None:
        try:
            return self._store.read_json(_LEASE_FILE, _Holder)
        except CorruptFileError:
            return None  # As a power cut leaves it.

    def _is_alive(self, holder: _Holder) -> bool:
        deadline = time.monotonic() + _SILENCE_SECONDS
        nearby = holder.process_table == self._me.process_table
        while not nearby or _is_running(holder):
            if time.monotonic() > deadline:
                return nearby
            time.sleep(0.25)
            latest = self._read()
            if latest != holder:
                return latest is not None
        return False

    def _refusal(self, holder: _Holder) -> SetupError:
        return SetupError(
            f"The store {self._store.shown} is in use by another Sparkloom server (process {holder.pid} on "
            f"{holder.host}). Connect to that one, stop it, or choose another store with SPARKLOOM_STORE."
        )


class LeasedStore(Store):
    """The store as a coordinator uses it: it commits and deletes only while it holds the lease."""

    def __init__(self, uri: str, lease: Lease) -> None:
        super().__init__(uri)
        self._lease = lease

    def __reduce__(self) -> tuple[type[Store], tuple[str]]:
        # Executors commit nothing.
        return Store, (self.uri,)

    def _before_change(self, lasting: bool) -> None:
        try:
            if lasting:
                self._lease.require_held()
        except SetupError as error:
            raise StoreError(str(error)) from None


class _RenewingStore(LeasedStore):
    def _before_change(self, lasting: bool) -> None:
        self._lease.require_held()


def _process_table() -> str:
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip() + str(
            Path("/proc/self/ns/pid").readlink()
        )
    return socket.gethostname()


def _is_running(holder: _Holder) -> bool:
    try:
        process = psutil.Process(holder.pid)
        return process.status() != psutil.STATUS_ZOMBIE and abs(process.create_time() - holder.started_at) < 2
    except psutil.NoSuchProcess:
        return False
