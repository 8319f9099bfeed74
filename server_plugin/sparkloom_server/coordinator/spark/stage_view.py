"""What the store shows of a stage that is running."""

from __future__ import annotations

import time
from collections import Counter
from contextlib import suppress
from typing import Any

from sparkloom_protos.errors import CorruptFileError, StoreError
from sparkloom_protos.v1.jobs_pb2 import LogLine
from sparkloom_server.executor.channel import BEATS, DONE, EVENTS, MEMBERS, STOP, Heartbeat
from sparkloom_server.executor.entry import FAILED
from sparkloom_server.executor.task_log import LOGS, LastLines
from sparkloom_server.store.store import Store


class Stage:
    def __init__(self, store: Store, folder: str, tasks: int) -> None:
        self.folder = folder
        self.tasks = tasks
        self.done: set[int] = set()
        self.stopping = False
        self._store = store
        self._began = time.monotonic()
        self._first_seen_at: float | None = None
        self._last_running_at = self._began
        self._events_taken = Counter[int]()
        self._refreshed_at = self._began
        self._slot_seconds = 0.0
        # For each task's log, its time in the store and the number of its lines when we last read it.
        self._logs: dict[str, tuple[Any, int]] = {}
        # For each task that has begun, its last beat's time in the store and when we first saw that.
        self._beats: dict[int, tuple[Any, float]] = {}

    @property
    def started(self) -> set[int]:
        return self._beats.keys() | self.done

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._began

    @property
    def seconds_since_first_start(self) -> float:
        return 0 if self._first_seen_at is None else time.monotonic() - self._first_seen_at

    @property
    def idle_seconds(self) -> float:
        """For how long no task has been running."""
        return time.monotonic() - self._last_running_at

    def refresh(self) -> None:
        before, self._refreshed_at = self._refreshed_at, time.monotonic()
        self._slot_seconds += len(self.started - self.done) * (self._refreshed_at - before)
        for name, entry in self._store.list(f"{self.folder}/{BEATS}").items():
            index = int(name.removesuffix(DONE))
            if name.endswith(DONE):
                self.done.add(index)
            elif self._beats.get(index, (None, 0))[0] != entry.mtime_ns:
                self._beats[index] = (entry.mtime_ns, time.monotonic())
        if self.started and self._first_seen_at is None:
            self._first_seen_at = self._last_running_at = time.monotonic()
        if self.started - self.done:
            self._last_running_at = time.monotonic()

    def silent_task(self, seconds: float) -> int | None:
        running = (index for index in self._beats if index not in self.done)
        return next((index for index in running if time.monotonic() - self._beats[index][1] > seconds), None)

    def leading_beat(self) -> Heartbeat | None:
        running = self.started - self.done
        return self._beat_of(min(running)) if running else None

    def step_of(self, task: int) -> int:
        beat = self._beat_of(task)
        return (beat and beat.step) or 0

    def _beat_of(self, task: int) -> Heartbeat | None:
        # It is only for show, and is being rewritten as we read.
        with suppress(StoreError):
            return self._store.read_json(f"{self.folder}/{BEATS}/{task}", Heartbeat)
        return None

    def take_slot_seconds(self) -> float:
        """For how long tasks have been running since the last call, all added up."""
        taken, self._slot_seconds = self._slot_seconds, 0.0
        return taken

    def take_log_lines(self) -> list[LogLine]:
        folder, lines = f"{self.folder}/{LOGS}", []
        with suppress(StoreError):
            for name, entry in self._store.list(folder).items():
                read_at, taken = self._logs.get(name, (None, 0))
                stamp = (entry.mtime_ns, entry.size)
                if stamp == read_at or not (latest := self._store.read_json(f"{folder}/{name}", LastLines)):
                    continue
                new = latest.lines[max(0, len(latest.lines) - latest.count + taken) :]
                if lost := latest.count - taken - len(new):
                    new.insert(0, (new[0][0], f"({lost:,} lines came too fast, and are left out)"))
                lines += [
                    LogLine(at=at, source=f"worker {name.partition('-')[0]}", text=text) for at, text in new
                ]
                self._logs[name] = (stamp, latest.count)
        return sorted(lines, key=lambda line: line.at)

    def activity(self, usual: str) -> str:
        """What the leading task is doing, if that is some long step."""
        beat = self.leading_beat()
        return (beat and str(beat.progress)) or usual

    def take_events(self, kind: Any) -> list[Any]:
        """Each task's in the order sent, and each only once."""
        folder, events = f"{self.folder}/{EVENTS}", []
        for task, number in sorted(tuple(map(int, name.split("-"))) for name in self._store.list(folder)):
            # A listing may show a new file and miss the one just before it.
            if number == self._events_taken[task] + 1:
                try:
                    events.append(self._store.read_json(f"{folder}/{task}-{number}", kind))
                except CorruptFileError as error:
                    raise StoreError(str(error)) from None  # The next attempt does not need that file.
                self._store.delete(f"{folder}/{task}-{number}")
                self._events_taken[task] = number
        return events

    def failures(self) -> list[str]:
        folder = f"{self.folder}/{FAILED}"
        return [(self._store.read(f"{folder}/{name}") or b"").decode() for name in self._store.list(folder)]

    def ask_to_stop(self) -> None:
        if not self.stopping:
            self._store.write(f"{self.folder}/{STOP}", b"")
            self.stopping = True

    def announce_members(self, tasks: set[int]) -> None:
        self._store.write_json(f"{self.folder}/{MEMBERS}", sorted(tasks))
