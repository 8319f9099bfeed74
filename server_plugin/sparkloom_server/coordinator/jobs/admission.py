"""The queue in which jobs wait for slots, and the turns that tenants take when there are too few.

A tenant's jobs start in the order they came. Between tenants, the one that holds fewest slots goes first,
and then the one that was served longest ago. The jobs' records are all that a restart needs to rebuild it.
"""

from __future__ import annotations

import math
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from sparkloom_server.config import Config
from sparkloom_server.coordinator.jobs.job import Job
from sparkloom_server.coordinator.spark.cluster import Cluster
from sparkloom_server.coordinator.spark.stages import Interrupted

_TICK_SECONDS = 0.2
_SHORTEST_TURN_SECONDS = 2
# A job gives way to queries once it has worked this many times as long as it took to start.
_WORK_PER_START = 4


@dataclass(frozen=True)
class Place:
    position: int
    words: str


@dataclass(eq=False)
class _Ticket:
    job: Job
    has_paused: bool = False
    issued_at: float = field(default_factory=time.monotonic)
    admitted: threading.Event = field(default_factory=threading.Event)
    place: Place | None = None
    first_step: int = 0
    admitted_at: float = math.inf
    # A turn is counted from the first step, so that loading a large model does not use it up.
    training_since: float = math.inf
    pausing: bool = False

    @property
    def tenant(self) -> str:
        return self.job.record.owner


class Admission:
    def __init__(self, config: Config, cluster: Cluster) -> None:
        self._config = config
        self._cluster = cluster
        self._turn_seconds = max(_SHORTEST_TURN_SECONDS, config.checkpoint_seconds)
        self._tickets: dict[Job, _Ticket] = {}
        self._served_at: dict[str, float] = {}
        # The first job that waits for nothing but slots.
        self._next: _Ticket | None = None
        self._queries_until = -math.inf
        self._submissions = 0
        self.draining = False
        self._lock = threading.RLock()
        threading.Thread(target=self._tick, daemon=True).start()

    def enqueue(self, job: Job) -> _Ticket:
        """Fixes the job's place before its thread gets to run."""
        with self._lock:
            ticket = self._tickets.setdefault(job, _Ticket(job))
            self._admit()
            return ticket

    @contextmanager
    def slots_for(self, job: Job) -> Iterator[None]:
        ticket, paused = self.enqueue(job), False
        try:
            while not ticket.admitted.wait(_TICK_SECONDS):
                if job.cancelled.is_set():
                    raise Interrupted
            yield
            paused = ticket.pausing
        finally:
            with self._lock:
                self._tickets.pop(job, None)
                if ticket.admitted.is_set():
                    self._served_at[ticket.tenant] = time.monotonic()
                if paused:
                    # At once, or the tenant's next job would take its place.
                    self._tickets[job] = _Ticket(job, has_paused=True)
                    self._queries_until = time.monotonic() + self._turn_beside_queries(ticket)
                self._admit()

    @contextmanager
    def submitting(self) -> Iterator[None]:
        """Copying a job's data takes several stages, and needs the slots between them too."""
        with self._lock:
            self._submissions += 1
        try:
            yield
        finally:
            with self._lock:
                self._submissions -= 1

    def should_pause(self, job: Job) -> bool:
        """Once this is true, the job is counted on to leave at its next checkpoint."""
        with self._lock:
            ticket = self._tickets[job]
            ticket.pausing = ticket.pausing or self.draining or self._is_in_the_way(ticket)
            return ticket.pausing

    def drain(self, seconds: float) -> bool:
        """Starts nothing more, and waits for running jobs to reach a checkpoint. False if some have not."""
        self.draining, deadline = True, time.monotonic() + seconds
        while busy := self._submissions or self.slots_held():
            if time.monotonic() > deadline:
                break
            time.sleep(0.05)
        return not busy

    def place(self, job: Job) -> Place | None:
        ticket = self._tickets.get(job)
        return ticket.place if ticket else None

    def positions(self) -> dict[Job, int]:
        """Of the jobs that wait for their turn."""
        with self._lock:
            places = {job: ticket.place for job, ticket in self._tickets.items() if not job.record.finished}
        return {job: place.position for job, place in places.items() if place}

    def slots_held(self) -> Counter[str]:
        held = Counter[str]()
        with self._lock:
            for ticket in self._running():
                held[ticket.tenant] += self._need(ticket)
        return held

    def longest_wait(self) -> float:
        with self._lock:
            return max((time.monotonic() - ticket.issued_at for ticket in self._waiting()), default=0)

    def _tick(self) -> None:
        """Executors come and go, and jobs take their first step, without telling us."""
        while True:
            time.sleep(_TICK_SECONDS)
            with self._lock:
                for ticket in self._running():
                    if ticket.job.step != ticket.first_step:
                        ticket.training_since = min(ticket.training_since, time.monotonic())
                self._admit()

    def _admit(self) -> None:
        self._tickets = {job: ticket for job, ticket in self._tickets.items() if not job.record.finished}
        while True:
            line, obstacles = self._line(), dict[str, str]()
            for ticket in line:
                if ticket.tenant not in obstacles:
                    obstacles[ticket.tenant] = self._obstacle(ticket)
            self._next = next((ticket for ticket in line if not obstacles[ticket.tenant]), None)
            # None may pass it, or a wide job would wait for ever.
            if self._next is None or not self._fits(self._next, self._running()):
                break
            self._next.place, self._next.first_step = None, self._next.job.step
            self._served_at[self._next.tenant] = self._next.admitted_at = time.monotonic()
            self._next.admitted.set()
        for position, ticket in enumerate(line, 1):
            words = (
                "paused" * ticket.has_paused,
                f"number {position} in the queue",
                obstacles[ticket.tenant],
            )
            ticket.place = Place(position, ", ".join(filter(None, words)))

    def _line(self) -> list[_Ticket]:
        ahead, keys = self.slots_held(), {}
        for ticket in sorted(self._waiting(), key=lambda ticket: ticket.job.record.in_line_since):
            keys[ticket] = (ahead[ticket.tenant], self._served_at.get(ticket.tenant, -math.inf))
            ahead[ticket.tenant] += self._need(ticket)
        return sorted(keys, key=keys.__getitem__)

    def _obstacle(self, ticket: _Ticket) -> str:
        """What, besides slots, holds back this first of a tenant's waiting jobs."""
        quota = self._config.for_tenant(ticket.tenant)
        theirs = [each.job.record for each in self._running() if each.tenant == ticket.tenant]
        workers = sum(record.slots for record in (*theirs, ticket.job.record))
        if self.draining:
            return "until the server has restarted"
        if 0 < quota.max_running_jobs <= len(theirs):
            return f"at the quota of {quota.max_running_jobs} running job(s)"
        if theirs and 0 < quota.max_workers < workers:
            return f"at the quota of {quota.max_workers} worker(s)"
        if (
            ticket.has_paused
            and self._is_the_turn_of_queries()
            and self._free(self._running()) <= self._need(ticket)
        ):
            return "while queries use the slots"
        return ""

    def _is_the_turn_of_queries(self) -> bool:
        lasts = time.monotonic() < self._queries_until
        return lasts and (self._submissions > 0 or self._cluster.runs_queries)

    def _turn_beside_queries(self, ticket: _Ticket) -> float:
        starting = ticket.training_since - ticket.admitted_at
        return min(self._turn_seconds, max(_SHORTEST_TURN_SECONDS, _WORK_PER_START * starting))

    def _is_in_the_way(self, ticket: _Ticket) -> bool:
        running, worked = self._running(), time.monotonic() - ticket.training_since
        staying = [each for each in running if not each.pausing]
        if (
            self._cluster.starves_queries
            and staying == running
            and worked >= self._turn_beside_queries(ticket)
        ):
            return True
        waiting = self._next
        if worked < self._turn_seconds:
            return False
        if waiting is None or waiting.tenant == ticket.tenant or self._fits(waiting, staying):
            return False
        # Only if the other would then come first in line.
        others = [each for each in staying if each is not ticket]
        mine, theirs = (
            sum(self._need(each) for each in others if each.tenant == tenant)
            for tenant in (ticket.tenant, waiting.tenant)
        )
        return theirs <= mine

    def _fits(self, ticket: _Ticket, beside: list[_Ticket]) -> bool:
        # Under dynamic allocation, it is waiting tasks that make the cluster grow.
        return self._cluster.dynamic_allocation or not beside or self._need(ticket) <= self._free(beside)

    def _free(self, beside: list[_Ticket]) -> int:
        return self._cluster.slots - sum(map(self._need, beside))

    def _need(self, ticket: _Ticket) -> int:
        return max(1, min(ticket.job.record.slots, self._cluster.slots))

    def _running(self) -> list[_Ticket]:
        return [ticket for ticket in self._tickets.values() if ticket.admitted.is_set()]

    def _waiting(self) -> list[_Ticket]:
        return [ticket for ticket in self._tickets.values() if not ticket.admitted.is_set()]
