"""The queue in which jobs wait for slots, in the order they came."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from sparkloom_server.coordinator.context import Context
from sparkloom_server.coordinator.job import Job
from sparkloom_server.coordinator.stages import Interrupted


class Admission:
    def __init__(self, context: Context) -> None:
        self._cluster = context.cluster
        self._waiting: list[Job] = []
        self._running: list[Job] = []
        self._changed = threading.Condition()

    def enqueue(self, job: Job) -> None:
        """Fixes the job's place before its thread gets to run."""
        with self._changed:
            if job not in self._waiting:
                self._waiting.append(job)

    @contextmanager
    def slots_for(self, job: Job) -> Iterator[None]:
        self.enqueue(job)
        with self._changed:
            try:
                while not self._may_start(job):
                    job.activity = f"number {self._waiting.index(job) + 1} in the queue"
                    if job.cancelled.is_set():
                        raise Interrupted
                    # Timed, since slots also come and go with executors.
                    self._changed.wait(0.2)
            finally:
                self._waiting.remove(job)
                self._changed.notify_all()
            self._running.append(job)
        try:
            yield
        finally:
            with self._changed:
                self._running.remove(job)
                self._changed.notify_all()

    def should_pause(self, job: Job) -> bool:
        return False

    def _may_start(self, job: Job) -> bool:
        if self._waiting[0] is not job:
            return False
        # Under dynamic allocation, it is waiting tasks that make the cluster grow.
        if self._cluster.dynamic_allocation or not self._running:
            return True
        return sum(each.record.workers for each in (*self._running, job)) <= self._cluster.slots
