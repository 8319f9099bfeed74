"""Every owner's jobs: submitting, finding, cancelling, resuming and deleting them."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterable
from typing import Any

from sparkloom_protos.errors import (
    BusyError,
    NotAllowedError,
    NotFoundError,
    PlanError,
    TrainingError,
    UnreachableError,
)
from sparkloom_protos.v1.jobs_pb2 import JobInfo
from sparkloom_server.config import PREFIX, Config
from sparkloom_server.coordinator.jobs.admission import Admission
from sparkloom_server.coordinator.jobs.job import Job
from sparkloom_server.coordinator.jobs.kind import Kind, Submission
from sparkloom_server.coordinator.jobs.runner import Runner, labelled
from sparkloom_server.coordinator.tenancy import limits
from sparkloom_server.coordinator.tenancy.access import Access
from sparkloom_server.coordinator.tenancy.identity import Caller
from sparkloom_server.coordinator.tenancy.job_parts import Part, Scoring
from sparkloom_server.coordinator.tenancy.job_records import CANCELLED, FAILED, QUEUED, SUBMITTING, SUCCEEDED
from sparkloom_server.coordinator.tenancy.namespace import Namespaces
from sparkloom_server.coordinator.tenancy.roots import Location

# How long `cancel` waits to be able to answer that the job has stopped.
_CANCEL_SECONDS = 2


class Jobs:
    def __init__(
        self, config: Config, namespaces: Namespaces, admission: Admission, kinds: Iterable[Kind]
    ) -> None:
        self._config = config
        self._namespaces = namespaces
        self.admission = admission
        self._kinds = {kind.record: kind for kind in kinds}
        self._jobs: dict[tuple[str, str], Job] = {}
        self._lock = threading.RLock()

    def recover(self) -> None:
        """Takes up whatever was unfinished when the last coordinator ended."""
        found = [
            Job(namespace, record)
            for namespace in self._namespaces.every()
            for record in namespace.jobs.readable()
        ]
        for job in sorted(found, key=lambda job: job.record.in_line_since):
            self._add(job)
            if job.record.status == SUBMITTING:
                job.finish(
                    FAILED,
                    TrainingError("The server stopped while it copied the data. Submit the job again."),
                )
            elif job.record.cancel_requested and not job.record.finished:
                job.finish(CANCELLED)
            elif not job.record.finished:
                part = job.record.current
                job.note(f"The server restarted. Continuing from {part.unit} {part.committed}.")
                self._start(job)

    def every(self) -> list[Job]:
        """In no order."""
        with self._lock:
            return list(self._jobs.values())

    def of(self, owner: str) -> list[Job]:
        return [job for job in self.every() if job.record.owner == owner]

    def status(self, job: Job) -> str:
        """A job that has paused is queued again, whatever its record says."""
        return QUEUED if self.admission.place(job) and not job.record.finished else job.record.status

    def describe(self, job: Job) -> JobInfo:
        place, info = self.admission.place(job), job.describe()
        if place and not info.HasField("finished_at"):
            info.status, info.activity, info.queue_position = QUEUED, place.words, place.position
        return info

    def find(self, owner: str, job_id: str) -> Job | None:
        if job := self._jobs.get((owner, job_id)):
            return job
        if namespace := self._namespaces.find(owner):
            namespace.jobs.get(job_id)  # Raises if its record is corrupt.
        return None

    def submit(self, kind: Kind, caller: Caller, access: Access, job_id: str, plan: Any) -> Job:
        owner, job = access.tenant, None
        if (known := self._jobs.get((owner, job_id))) and known.record.slots:
            return known
        self.require_room(owner, *kind.asks_for(plan))
        limits.check_room(self._config, access.namespace)

        def announce(part: Part) -> None:
            nonlocal job
            with self._lock:
                self._require_own_output([part])
                if job is None:
                    # Again, since others may have been submitted meanwhile.
                    self.require_room(owner)
                    record = kind.record(
                        id=job_id,
                        owner=owner,
                        person=access.person,
                        status=SUBMITTING,
                        created_at=time.time(),
                        parts=[part],
                    )
                    job = self._add(Job(access.namespace, record))
                    job.activity = "copying the data"
                job.amend(part)
            job.update()

        submission = Submission(caller, access, job_id, announce)
        try:
            with self.admission.submitting(), labelled(owner, job_id, "copying the data"):
                parts = kind.submit(submission, plan)
                ready = self._jobs[owner, job_id]
                ready.activity = ""
                ready.update(status=QUEUED, parts=parts, notes=submission.notes, **kind.fields(plan))
                self.admission.enqueue(ready)
        except BaseException:
            # A refused plan leaves no job behind.
            if job:
                self._remove(job)
            raise
        self._start(ready)
        return ready

    def cancel(self, job: Job) -> None:
        with job.lock:
            if job.record.finished:
                return
            job.cancelled.set()
            job.update(cancel_requested=True)
        if job.record.status != SUBMITTING:
            job.wait_for_end(_CANCEL_SECONDS)

    def resume(self, job: Job, token_budget: int = 0, max_failed: float | None = None) -> None:
        with job.lock:
            if job.record.status == SUCCEEDED:
                raise PlanError(job.record.current.nothing_left)
            if not job.record.finished:
                if job.cancelled.is_set():
                    raise PlanError(
                        "The job is still being cancelled. Resume it once its status is 'cancelled'."
                    )
                if token_budget or max_failed is not None:
                    limit = "token_budget" if token_budget else "max_failed"
                    raise PlanError(f"The job is under way. To change its {limit}, cancel it first.")
                return
            left = [part for part in job.record.parts if not part.ended]
            if any(part.snapshot is None for part in left):
                raise NotFoundError(
                    "The job's data is no longer kept, so it cannot be resumed. Submit it again."
                )
            widest = max(job.record.parts, key=lambda part: part.slots)
            self.require_room(job.record.owner, widest.workers, widest.shards)
            # A cascade's limits are those of its scoring step.
            part = job.record.parts[-1]
            part = part.with_token_budget(token_budget) if token_budget else part
            part = part if max_failed is None else part.with_max_failed(max_failed)
            # So that no submission takes the output between the check and the change.
            with self._lock:
                self._require_own_output(left)
                job.update(
                    part,
                    status=QUEUED,
                    failure=None,
                    finished_at=None,
                    cancel_requested=False,
                    resumed_at=time.time(),
                )
            job.cancelled.clear()
            self._start(job)

    def delete(self, job: Job) -> None:
        with job.lock:
            if not job.record.finished:
                raise PlanError(f"The job is {job.record.status}. Cancel it before you delete it.")
            self._remove(job)

    def _require_own_output(self, parts: Iterable[Part]) -> None:
        unfinished = [job.record for job in self.every() if not job.record.finished]
        taken = [part for record in unfinished for part in record.parts_of(Scoring)]
        for part in parts:
            if isinstance(part, Scoring) and any(_overlap(part, other) for other in taken):
                raise BusyError(f"Another job is writing to {part.to}. Let it end, or choose another output.")

    def require_room(self, owner: str, workers: int = 0, shards: int = 0) -> None:
        quota = self._config.for_tenant(owner)
        if self.admission.draining:
            raise UnreachableError("The server is stopping, and takes no new job. Try again once it is back.")
        if 0 < quota.max_workers < (slots := (workers or 1) * (shards or 1)):
            asked = "workers x shards" if shards > 1 else "workers"
            raise NotAllowedError(
                f"{asked} is {slots}, and your quota is {quota.max_workers} ({PREFIX}maxWorkers)."
            )
        waiting = sum(self.status(job) in (SUBMITTING, QUEUED) for job in self.of(owner))
        if 0 < quota.max_queued_jobs <= waiting:
            raise NotAllowedError(
                f"You have {waiting} job(s) waiting, which is your quota ({PREFIX}maxQueuedJobs). Let one "
                "start, or cancel one."
            )

    def _add(self, job: Job) -> Job:
        with self._lock:
            self._jobs[job.record.owner, job.record.id] = job
        return job

    def _remove(self, job: Job) -> None:
        with self._lock:
            self._jobs.pop((job.record.owner, job.record.id), None)
        job.erase()

    def _start(self, job: Job) -> None:
        self.admission.enqueue(job)
        threading.Thread(target=Runner(self._kinds[type(job.record)], job).run, daemon=True).start()


def _overlap(first: Scoring, second: Scoring) -> bool:
    if first.is_table or second.is_table:
        return first.place == second.place
    return Location.of(first.uri).overlaps(Location.of(second.uri))
