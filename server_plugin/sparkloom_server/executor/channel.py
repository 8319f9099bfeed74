"""How a running task talks to the coordinator: through small files in the store.

Spark hands over a task's rows only when its stage ends, and executors may have no route to the driver's
private socket.
"""

from __future__ import annotations

import threading
from contextlib import suppress
from dataclasses import dataclass
from types import TracebackType
from typing import Any

from sparkloom_protos.errors import StoreError
from sparkloom_server.store.store import Store

BEATS = "beats"
EVENTS = "events"
DONE = ".done"
STOP = "stop"


@dataclass(frozen=True)
class Beat:
    # Makes each beat differ from the last.
    count: int
    step: int | None
    loss: float | None


class Channel:
    """One task's side. While open, it shows that the process is alive."""

    def __init__(self, store: Store, folder: str, index: int, beat_seconds: float) -> None:
        self.store = store
        self.folder = folder
        self.index = index
        # The coordinator wants the slots back at the next checkpoint. Only task 0 looks.
        self.stop_requested = False
        self._beat_seconds = beat_seconds
        self._progress: tuple[int | None, float | None] = (None, None)
        self._events_sent = 0
        self._closed = threading.Event()
        self._heart = threading.Thread(target=self._beat, daemon=True)

    def report(self, step: int, loss: float | None) -> None:
        self._progress = (step, loss)

    def send(self, event: Any) -> None:
        self._events_sent += 1
        self.store.write_json(f"{self.folder}/{EVENTS}/{self.index}-{self._events_sent}", event)

    def __enter__(self) -> Channel:
        self._heart.start()
        return self

    def __exit__(self, kind: object, error: object, trace: TracebackType | None) -> None:
        self._closed.set()
        self._heart.join()
        with suppress(StoreError):
            self.store.write(f"{self.folder}/{BEATS}/{self.index}{DONE}", b"")

    def _beat(self) -> None:
        count = 0
        while True:
            count += 1
            # A store that stays down shows as silence, or fails the work itself.
            with suppress(StoreError):
                self.store.write_json(f"{self.folder}/{BEATS}/{self.index}", Beat(count, *self._progress))
                if self.index == 0:
                    self.stop_requested = self.store.read(f"{self.folder}/{STOP}") is not None
            if self._closed.wait(self._beat_seconds):
                return
