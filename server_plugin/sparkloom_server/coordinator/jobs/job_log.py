"""The last lines of a job's log, each with a number by which a reader goes on."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property

from sparkloom_protos.errors import StoreError
from sparkloom_protos.v1.jobs_pb2 import LogLine
from sparkloom_server.executor.task_log import LONGEST_LINE
from sparkloom_server.store.store import Store

_LINES_KEPT = 2000
_SAVE_SECONDS = 10


class JobLog:
    def __init__(self, store: Store, path: str) -> None:
        self._store, self._path = store, path
        self._unsaved_since: float | None = None
        self._lock = threading.RLock()

    def add(self, lines: Iterable[LogLine]) -> None:
        """A fault of the store loses lines, and never the job."""
        with self._lock, suppress(StoreError):
            for line in lines:
                # From the clock, so that the numbers of lines which a crash loses are not given out again.
                line.number = max(time.time_ns() // 1000, self._lines[-1].number + 1 if self._lines else 0)
                line.text = line.text[:LONGEST_LINE]
                self._lines.append(line)
                self._unsaved_since = self._unsaved_since or time.monotonic()
            if self._unsaved_since and time.monotonic() - self._unsaved_since > _SAVE_SECONDS:
                self.save()

    def say(self, text: str) -> None:
        self.add(LogLine(at=time.time(), source="server", text=line) for line in text.splitlines())

    def after(self, number: int) -> list[LogLine]:
        with self._lock:
            return [line for line in self._lines if line.number > number]

    def save(self) -> None:
        with self._lock, suppress(StoreError):
            if self._unsaved_since:
                self._store.write_json(self._path, list(self._lines))
                self._unsaved_since = None

    def erase(self) -> None:
        with self._lock:
            self._store.delete(self._path)
            self._lines, self._unsaved_since = deque(maxlen=_LINES_KEPT), None

    @cached_property
    def _lines(self) -> deque[LogLine]:
        return deque(self._store.read_json(self._path, list[LogLine]) or (), _LINES_KEPT)
