"""Running one Spark stage of a job, while watching its tasks for silence."""

from __future__ import annotations

import re
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from pyspark.errors import PySparkException

from sparkloom_protos.errors import (
    NoRouteError,
    SetupError,
    SparkloomError,
    StoreError,
    UnreachableError,
    from_wire,
)
from sparkloom_protos.spark_errors import summary
from sparkloom_server.coordinator.spark import plans
from sparkloom_server.coordinator.spark.background import in_background
from sparkloom_server.coordinator.spark.sessions import Sessions, explain
from sparkloom_server.coordinator.spark.stage_view import Stage
from sparkloom_server.coordinator.tenancy.namespace import WORK, Namespace
from sparkloom_server.executor.channel import Channel
from sparkloom_server.executor.entry import RESULT_SCHEMA, StageEntry, pack_calls
from sparkloom_server.executor.environment import Environment
from sparkloom_server.executor.memory import out_of_memory, ran_out_of_memory
from sparkloom_server.executor.preloading import WANTS_TORCH
from sparkloom_server.store import codec

# After one task fails, the others get this long to end by themselves and keep their process warm.
_GRACE_SECONDS = 3
_INTERRUPT_SECONDS = 30
_TOUCH_SECONDS = 3
_ACCOUNT_SECONDS = 1
# Many tasks beat less often, so that together they write about this many files a second.
_BEATS_PER_SECOND = 16
# Tasks that never start wait for a slot, or were handed to a frozen process. After this many times
# `stall_seconds` with none running, the stage is submitted anew.
_STALLS_UNTIL_OVERDUE = 10
# Each service words it in its own way. A "failed barrier" stage is one that did run.
_BARRIER_REFUSED = re.compile("(?<!failed )barrier", re.IGNORECASE)


class Interrupted(Exception):
    """The job was cancelled."""


class NotStarted(Exception):
    """Spark did not start all of a stage's tasks in time."""


class BarrierRefused(Exception):
    """This cluster runs no barrier stages, for the reason given."""


class Overdue(UnreachableError):
    """No task has run for a long time, which on a busy cluster is no fault."""


@dataclass(frozen=True)
class StageLauncher:
    sessions: Sessions
    environment: Environment

    def stages(
        self,
        owner: str,
        folder: str,
        cancelled: threading.Event | None = None,
        account: Callable[[Stage], None] = lambda stage: None,
    ) -> Stages:
        """`account` gets each stage now and then, and once more when it has ended in any way."""
        return Stages(self.sessions, self.environment, owner, folder, cancelled or threading.Event(), account)

    @contextmanager
    def errand(self, namespace: Namespace, seconds: float) -> Iterator[Stages]:
        """Stages that leave no files, and that raise Interrupted after `seconds`."""
        folder, given_up = namespace.new_folder(WORK), threading.Event()
        timer = threading.Timer(seconds, given_up.set)
        timer.start()
        try:
            yield self.stages(namespace.owner, folder, given_up)
        finally:
            timer.cancel()
            namespace.store.delete_folder(folder)


@dataclass
class Stages:
    """Those of one owner, with their working files in one folder."""

    _sessions: Sessions
    _environment: Environment
    _owner: str
    _folder: str
    _cancelled: threading.Event
    _account: Callable[[Stage], None]

    def __post_init__(self) -> None:
        self._store, self._stall_seconds = self._environment.store, self._environment.stall_seconds
        self._touch = in_background(partial(self._sessions.check, self._owner))
        while wait([self._touch], timeout=0.2).not_done:
            self._require_wanted()
        self._touch.result()

    def run(
        self,
        calls: Sequence[Callable[[Channel], Any]],
        result_type: Any,
        *,
        barrier: bool = False,
        watch: Callable[[Stage], None] = lambda stage: None,
        packages: tuple[str, ...] = (),
    ) -> list[Any]:
        """Runs each call as a task. A fault that a retry may cure raises UnreachableError.

        `watch` is called while the stage runs and once after; if it raises, the stage is interrupted.
        """
        self._require_wanted()
        tag = f"sparkloom-{uuid.uuid4().hex}"
        stage = Stage(self._store, f"{self._folder}/stages/{tag}", len(calls))
        beat_seconds = min(max(0.5, len(calls) / _BEATS_PER_SECOND), self._stall_seconds / 4)
        entry = StageEntry(self._environment, stage.folder, beat_seconds, pack_calls(calls), packages)
        try:
            with self._sessions.for_jobs(self._owner) as session:
                frame = plans.map_in_arrow(
                    session.range(0, len(calls), 1, len(calls)), ["id"], entry, RESULT_SCHEMA, barrier=barrier
                )
                rows = in_background(partial(_collect, session, tag, frame, "torch" in packages))
                try:
                    self._watch(stage, rows, watch, barrier)
                finally:
                    self._end(stage, partial(session.interruptTag, tag), rows, beat_seconds)
                return _results(rows.result(), result_type)
        except PySparkException as error:
            if isinstance(raised := from_wire(str(error)), UnreachableError):
                raise raised from None
            if ran_out_of_memory(error):
                raise out_of_memory() from None
            reason = summary(str(error))
            if barrier and not stage.started and _BARRIER_REFUSED.search(reason):
                raise BarrierRefused(reason.rstrip(".")) from None
            explained = explain(error)
            if isinstance(explained, SetupError):
                raise explained from None
            raise UnreachableError(f"Spark lost a worker: {reason}") from None
        finally:
            self._account(stage)
            with suppress(StoreError):
                self._store.delete_folder(stage.folder)

    def _watch(self, stage: Stage, rows: Future[Any], watch: Callable[[Stage], None], barrier: bool) -> None:
        failed_at, touched_at, accounted_at = None, time.monotonic(), time.monotonic()
        while wait([rows], timeout=self._pause(stage)).not_done:
            stage.refresh()
            if failures := stage.failures():
                failed_at = failed_at or time.monotonic()
                if time.monotonic() - failed_at > _GRACE_SECONDS:
                    raise _root_cause(failures)
            self._require_wanted()
            watch(stage)
            self._require_life(stage, barrier)
            if time.monotonic() - accounted_at > _ACCOUNT_SECONDS:
                self._account(stage)
                accounted_at = time.monotonic()
            # To Spark, a session whose query is running is idle, and may expire.
            if time.monotonic() - touched_at > _TOUCH_SECONDS and self._touch.done():
                self._touch = in_background(partial(self._sessions.check, self._owner))
                touched_at = time.monotonic()
        stage.refresh()
        self._require_wanted()
        watch(stage)

    def _require_wanted(self) -> None:
        """Before each `watch`, since that is what commits."""
        if self._cancelled.is_set():
            raise Interrupted

    def _end(
        self, stage: Stage, interrupt: Callable[[], object], rows: Future[Any], beat_seconds: float
    ) -> None:
        """Stops what may still run. If Spark does not answer, that is left until it does."""
        if rows.done() and not rows.exception():
            return
        listening, deadline = self._sessions.listening, time.monotonic() + _INTERRUPT_SECONDS
        in_background(partial(_keep_interrupting, interrupt, rows, listening))
        while wait([rows], timeout=0.2).not_done and time.monotonic() < deadline:
            if not listening.is_set():
                # Its workers may well be alive.
                with suppress(StoreError):
                    stage.ask_to_stop()
                wait([rows], timeout=3 * beat_seconds)
                return

    def _pause(self, stage: Stage) -> float:
        """Short while tasks are starting, since they may be waiting for us."""
        starting = len(stage.started) < stage.tasks and stage.seconds < 2
        return (0.03 if starting else 0.2) * (1 if self._store.is_local else 2.5)

    def _require_life(self, stage: Stage, barrier: bool) -> None:
        limit = self._stall_seconds
        silent = stage.silent_task(limit)
        absent = set(range(stage.tasks)) - stage.started
        if silent is None and barrier and absent and stage.seconds_since_first_start > limit:
            silent = min(absent)  # Spark starts a barrier stage's tasks together.
        if silent is not None:
            raise UnreachableError(f"Worker {silent} has not responded for {limit:g} s")
        if stage.idle_seconds > limit and not absent:
            raise UnreachableError(f"A worker did not return its result within {limit:g} s")
        if stage.idle_seconds > _STALLS_UNTIL_OVERDUE * limit:
            raise Overdue("Spark had no free slot for the work. Try again when the cluster is less busy.")


def _collect(session: Any, tag: str, frame: Any, needs_torch: bool) -> list[dict[str, Any]]:
    if needs_torch:
        with suppress(PySparkException):  # Without it, workers only start more slowly.
            session.conf.set(*WANTS_TORCH)
    session.addTag(tag)  # Tags belong to the thread.
    return plans.collect(frame)


def _keep_interrupting(
    interrupt: Callable[[], object], rows: Future[Any], listening: threading.Event
) -> None:
    """The first may arrive before the operation that it is meant for. One whose call broke may still run."""
    for _ in range(2 * _INTERRUPT_SECONDS):
        listening.wait()
        with suppress(PySparkException):
            interrupt()
            if rows.done():
                return
        time.sleep(0.5)


def _results(rows: list[dict[str, Any]], result_type: Any) -> list[Any]:
    if failures := [row["error"] for row in rows if row["error"]]:
        raise _root_cause(failures)
    return [codec.decode(row["result"], result_type) for row in sorted(rows, key=lambda row: row["index"])]


def _root_cause(failures: list[str]) -> SparkloomError:
    """When one member of a gang fails, the rest only report having lost it."""
    errors = [from_wire(text) or SparkloomError(text) for text in failures]
    return min(
        errors, key=lambda error: (isinstance(error, UnreachableError), type(error) is not NoRouteError)
    )
