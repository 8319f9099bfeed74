"""What a job's task prints, warns of and raises, on its way to the job's log."""

from __future__ import annotations

import sys
import threading
import time
import uuid
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from dataclasses import dataclass
from typing import Any

from sparkloom_protos.errors import StoreError
from sparkloom_server.store.store import Store

LOGS = "logs"
LONGEST_LINE = 500
_LINES_KEPT = 200


@dataclass(frozen=True)
class LastLines:
    # Of all the task's lines, including those no longer kept.
    count: int
    # Each with its time.
    lines: list[tuple[float, str]]


@contextmanager
def capturing_output(store: Store, folder: str, index: int, seconds: float) -> Iterator[None]:
    """Writes the last lines to the store every so many seconds. The executor's log still gets them all."""
    # Spark may run a task again, and that attempt counts its lines anew.
    log, ended = _TaskLog(store, f"{folder}/{LOGS}/{index}-{uuid.uuid4().hex}"), threading.Event()

    def keep_saving() -> None:
        while not ended.wait(seconds):
            log.save()

    saver = threading.Thread(target=keep_saving, daemon=True)
    streams = (_Tee(sys.stdout, log), _Tee(sys.stderr, log))
    saver.start()
    try:
        with redirect_stdout(streams[0]), redirect_stderr(streams[1]):
            yield
    finally:
        ended.set()
        saver.join()
        for stream in streams:
            log.add([stream.unfinished])
        log.save()


class _TaskLog:
    def __init__(self, store: Store, path: str) -> None:
        self._store, self._path = store, path
        self._lines = deque[tuple[float, str]](maxlen=_LINES_KEPT)
        self._count = self._saved = 0
        self._lock = threading.RLock()

    def add(self, lines: list[str]) -> None:
        with self._lock:
            for line in filter(str.strip, lines):
                self._lines.append((time.time(), line[:LONGEST_LINE].encode(errors="replace").decode()))
                self._count += 1

    def save(self) -> None:
        with self._lock:
            latest = LastLines(self._count, list(self._lines))
        with suppress(StoreError):
            if latest.count > self._saved:
                self._store.write_json(self._path, latest)
                self._saved = latest.count


class _Tee:
    def __init__(self, stream: Any, log: _TaskLog) -> None:
        self._stream, self._log = stream, log
        self.unfinished = ""

    def write(self, text: str) -> int:
        *lines, rest = (self.unfinished + text).split("\n")
        self.unfinished = rest[:LONGEST_LINE]
        self._log.add(lines)
        return self._stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)
