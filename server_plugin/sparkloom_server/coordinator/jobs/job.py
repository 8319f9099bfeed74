"""A job as the coordinator holds it: its record, its history, and how far it has come."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from msgspec.structs import replace

from sparkloom_protos.errors import SparkloomError, StoreError
from sparkloom_protos.v1.jobs_pb2 import Failure, JobInfo, Round
from sparkloom_server.coordinator.jobs.job_log import JobLog
from sparkloom_server.coordinator.spark.stage_view import Stage
from sparkloom_server.coordinator.spark.stages import Interrupted
from sparkloom_server.coordinator.tenancy.job_parts import Part
from sparkloom_server.coordinator.tenancy.job_records import JobRecord
from sparkloom_server.coordinator.tenancy.namespace import Namespace
from sparkloom_server.store.days import added_by_day, day_of

# Fields of the record that change too often to be written each time.
_KEPT_IN_MEMORY = ("slot_seconds", "slot_days", "run_seconds", "loss")


class Job:
    def __init__(self, namespace: Namespace, record: JobRecord) -> None:
        self.namespace = namespace
        self.record = record
        self.cancelled = threading.Event()
        self.lock = threading.RLock()
        self._ended = threading.Condition(self.lock)
        # Whether the store refused the latest record.
        self.unsaved = False
        self.activity = ""
        # Of the step under way.
        self.step = record.step if record.finished else record.current.committed
        self.loss = record.loss
        self._rounds: dict[str, list[Round]] = {}
        self.log = JobLog(namespace.store, f"{namespace.folder}/logs/{record.id}.json")
        self.slot_seconds = record.slot_seconds
        # It is replaced and never changed, so reading it needs no lock.
        self.slot_days = record.slot_days
        if record.slot_seconds and not record.slot_days:
            self.slot_days = {day_of(record.finished_at or record.created_at): record.slot_seconds}
        # For a record that has only its slots' time, that is the nearest measure.
        ran = record.run_seconds or record.slot_seconds / max(1, record.slots) or None
        # The seconds of its earlier turns, and when this one began. Reading it needs no lock.
        self._clock: tuple[float | None, float | None] = (ran, None)

    @property
    def sort_key(self) -> tuple[float, str, str]:
        """Newest first."""
        return -self.record.created_at, self.record.owner, self.record.id

    @property
    def run_seconds(self) -> float | None:
        earlier, since = self._clock
        return earlier if since is None else (earlier or 0) + time.monotonic() - since

    @contextmanager
    def running(self) -> Iterator[None]:
        """Around each turn that it holds its slots for."""
        self._clock, self.activity = (self.run_seconds, time.monotonic()), ""
        try:
            yield
        finally:
            self._clock = (self.run_seconds, None)

    @property
    def rows_used(self) -> int:
        return sum(part.rows_used for part in self.record.parts)

    def part(self, part_id: str) -> Any:
        return next(part for part in self.record.parts if part.id == part_id)

    def account(self, stage: Stage) -> None:
        seconds = stage.take_slot_seconds()
        self.slot_seconds += seconds
        self.slot_days = added_by_day(self.slot_days, {day_of(time.time()): seconds})
        self.log.add(stage.take_log_lines())

    def rounds(self, part_id: str) -> list[Round]:
        """Those past the last checkpoint are in memory only, until the job ends."""
        with self.lock:
            if part_id not in self._rounds:
                stored = self.namespace.store.read_json(self.history_path(part_id), list[Round])
                self._rounds[part_id] = stored or []
            return self._rounds[part_id]

    def history_path(self, part_id: str) -> str:
        return f"{self.namespace.folder}/history/{part_id}.json"

    def update(self, part: Part | None = None, /, **changes: Any) -> None:
        """Takes effect only once it is in the store. A part replaces the one with its id, or comes last."""
        with self.lock:
            record = self._changed(part, changes | {name: getattr(self, name) for name in _KEPT_IN_MEMORY})
            self.namespace.jobs.save(record)
            self.record, self.unsaved = record, False

    def amend(self, part: Part | None = None, /, **changes: Any) -> None:
        """Shows at once, and is stored with the next update."""
        with self.lock:
            self.record = self._changed(part, changes)

    def _changed(self, part: Part | None, changes: dict[str, Any]) -> JobRecord:
        if part:
            changes["parts"] = list({each.id: each for each in (*self.record.parts, part)}.values())
        return replace(self.record, **changes)

    @contextmanager
    def unless_cancelled(self) -> Iterator[None]:
        """Around a commit, so that none follows a cancellation."""
        with self.lock:
            if self.cancelled.is_set():
                raise Interrupted
            yield

    def note(self, text: str) -> None:
        self.log.say(text)
        with self.lock:
            self.amend(notes=[*self.record.notes, text])

    def finish(self, status: str, error: SparkloomError | None = None) -> None:
        """Shows at once, even if the store is what failed; `save_if_needed` catches up."""
        failure = Failure(kind=type(error).__name__, message=str(error)) if error else None
        if failure and error and error.remedy and error.value == self.record.id:
            failure.message, failure.remedy = error.problem, error.remedy
        self.log.say(f"The job has ended: {status}. {error or ''}".strip())
        self.log.save()
        with self.lock:
            self.amend(status=status, failure=failure, finished_at=time.time(), step=self.step)
            self.activity, self.unsaved = "", True
            self.save_if_needed()
            self._ended.notify_all()

    def wait_for_end(self, seconds: float) -> None:
        with self._ended:
            self._ended.wait_for(lambda: self.record.finished, seconds)

    def save_if_needed(self) -> None:
        with self.lock, suppress(StoreError):
            if self.unsaved:
                for part_id, rounds in self._rounds.items():
                    self.namespace.store.write_json(self.history_path(part_id), rounds)
                self.update()

    def erase(self) -> None:
        with self.lock:
            # On a full disk, deleting a job must still work.
            with suppress(StoreError):
                if self.slot_seconds:
                    used = (self.slot_seconds, self.rows_used, self.slot_days)
                    self.namespace.add_deleted_usage(self.record.id, *used)
            self.namespace.jobs.delete(self.record.id)
            self.unsaved = False
        self.log.erase()
        for part in self.record.parts:
            self.namespace.store.delete(self.history_path(part.id))
        self.delete_work()

    def delete_work(self) -> None:
        for part in self.record.parts:
            self.namespace.store.delete_folder(self.namespace.work_folder(part.id))

    def describe(self) -> JobInfo:
        info = self.record.describe()
        models = filter(None, (self.namespace.models.get(part.id) for part in reversed(self.record.parts)))
        model = next((self.namespace.describe(each) for each in models if not each.deleted_at), None)
        info.MergeFrom(
            JobInfo(
                activity=self.activity,
                step=self.step,
                loss=self.loss,
                model=model,
                run_seconds=self.run_seconds,
            )
        )
        return info
