"""Every owner's jobs: submitting, finding, cancelling, resuming and deleting them."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable

import msgspec

from sparkloom_protos.errors import NotAllowedError, NotFoundError, PlanError, TrainingError, UnreachableError
from sparkloom_protos.v1.jobs_pb2 import JobInfo
from sparkloom_server.config import PREFIX, Config
from sparkloom_server.coordinator.jobs.admission import Admission
from sparkloom_server.coordinator.jobs.job import Job
from sparkloom_server.coordinator.spark import plans
from sparkloom_server.coordinator.tenancy import limits
from sparkloom_server.coordinator.tenancy.access import Access
from sparkloom_server.coordinator.tenancy.job_records import (
    CANCELLED,
    FAILED,
    QUEUED,
    SUBMITTING,
    SUCCEEDED,
    JobRecord,
)
from sparkloom_server.coordinator.tenancy.namespace import Namespaces
from sparkloom_server.coordinator.tenancy.roots import Location

log = logging.getLogger(__name__)

# How long `cancel` waits to be able to answer that the job has stopped.
_CANCEL_SECONDS = 2

# Checks a plan, hands a first record to its argument, copies the data, and gives the record to queue.
MakeRecord = Callable[[Callable[[JobRecord], None]], JobRecord]


class Jobs:
    def __init__(
        self,
        config: Config,
        namespaces: Namespaces,
        admission: Admission,
        run: Callable[[Job], None],
    ) -> None:
        self._config = config
        self._namespaces = namespaces
        self.admission = admission
        self._run_to_end = run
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
                unit = "row" if job.record.scoring else "step"
                job.note(f"The server restarted. Continuing from {unit} {job.record.step}.")
                self._start(job)

    def every(self) -> list[Job]:
        with self._lock:
            jobs = list(self._jobs.values())
        return sorted(jobs, key=lambda job: job.record.created_at, reverse=True)

    def of(self, owner: str) -> list[Job]:
        return [job for job in self.every() if job.record.owner == owner]

    def status(self, job: Job) -> str:
        """A job that has paused is queued again, whatever its record says."""
        return QUEUED if self.admission.place(job) and not job.record.finished else job.record.status

    def describe(self, job: Job) -> JobInfo:
        place, info = self.admission.place(job), job.describe()
        info.owner, info.person = job.record.owner, job.record.person or job.record.owner
        if place and not info.HasField("finished_at"):
            info.status, info.activity, info.queue_position = QUEUED, place.words, place.position
        return info

    def find(self, owner: str, job_id: str) -> Job | None:
        if job := self._jobs.get((owner, job_id)):
            return job
        if namespace := self._namespaces.find(owner):
            namespace.jobs.get(job_id)  # Raises if its record is corrupt.
        return None

    def submit(self, access: Access, job_id: str, make: MakeRecord, workers: int, shards: int = 0) -> Job:
        known = self._jobs.get((access.tenant, job_id))
        if known and known.record.workers:
            return known
        namespace, announced = access.namespace, list[Job]()
        self.require_room(access.tenant, workers or 1, shards)
        limits.check_room(self._config, namespace)

        def announce(record: JobRecord) -> None:
            job = Job(namespace, msgspec.structs.replace(record, person=access.person))
            job.activity = "copying the data"
            with self._lock:
                # Again, since others may have been submitted meanwhile.
                self.require_room(access.tenant, 0)
                self._require_own_output(record)
                announced.append(self._add(job))
            job.update()

        try:
            with (
                self.admission.submitting(),
                plans.labelled(f"{_label(access.tenant, job_id)}: copying the data"),
            ):
                record = make(announce)
                [job] = announced
                with job.lock:
                    kept = {"cancel_requested": job.record.cancel_requested, "person": access.person}
                    job.update(**{**msgspec.structs.asdict(record), **kept, "workers": self._workers(record)})
                self.admission.enqueue(job)
        except BaseException:
            # A refused plan leaves no job behind.
            for job in announced:
                self._remove(job)
            raise
        self._start(job)
        return job

    def cancel(self, job: Job) -> None:
        with job.lock:
            if job.record.finished:
                return
            job.cancelled.set()
            job.update(cancel_requested=True)
        if job.record.status != SUBMITTING:
            job.wait_for_end(_CANCEL_SECONDS)

    def resume(self, job: Job) -> None:
        with job.lock:
            if job.record.status == SUCCEEDED and job.record.scoring:
                raise PlanError("The job has succeeded, and has no rows left to score.")
            if job.record.status == SUCCEEDED:
                raise PlanError("The job has succeeded. To train its model further, pass that to loom.train.")
            if not job.record.finished:
                if job.cancelled.is_set():
                    raise PlanError(
                        "The job is still being cancelled. Resume it once its status is 'cancelled'."
                    )
                return
            if job.record.snapshot is None:
                raise NotFoundError(
                    "The job's data is no longer kept, so it cannot be resumed. Submit it again."
                )
            self.require_room(job.record.owner, job.record.workers, job.record.options.shards)
            self._require_own_output(job.record)
            job.update(
                status=QUEUED, failure=None, finished_at=None, cancel_requested=False, resumed_at=time.time()
            )
            job.cancelled.clear()
            self._start(job)

    def delete(self, job: Job) -> None:
        with job.lock:
            if not job.record.finished:
                raise PlanError(f"The job is {job.record.status}. Cancel it before you delete it.")
            self._remove(job)

    def _require_own_output(self, record: JobRecord) -> None:
        for other in (job.record for job in self.every() if not job.record.finished):
            if (
                record.scoring
                and other.scoring
                and Location.of(record.scoring.uri).overlaps(Location.of(other.scoring.uri))
            ):
                raise PlanError(
                    f"Another job is writing to {record.scoring.to}. Let it end, or choose another folder."
                )

    def require_room(self, owner: str, workers: int, shards: int = 0) -> None:
        quota = self._config.for_tenant(owner)
        if self.admission.draining:
            raise UnreachableError("The server is stopping, and takes no new job. Try again once it is back.")
        if 0 < quota.max_workers < (slots := workers * (shards or 1)):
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

    def _workers(self, record: JobRecord) -> int:
        """A number that the server chose is brought within the quota, and still divides the batch."""
        options = record.options
        most = self._config.for_tenant(record.owner).max_workers // (options.shards or 1)
        if not 0 < most < record.workers:
            return record.workers
        per_pass = options.global_batch_size // (options.gradient_accumulation_steps or 1)
        return max(count for count in range(1, most + 1) if per_pass % count == 0)

    def _add(self, job: Job) -> Job:
        with self._lock:
            self._jobs[job.record.owner, job.record.id] = job
        return job

    def _remove(self, job: Job) -> None:
        with self._lock:
            self._jobs.pop((job.record.owner, job.record.id), None)
        job.erase()

    def _start(self, job: Job) -> None:
        # A job whose model was published just before a crash needs no slots to be marked done.
        if job.namespace.models.get(job.record.id) is None:
            self.admission.enqueue(job)
        threading.Thread(target=self._run, args=(job,), daemon=True).start()

    def _run(self, job: Job) -> None:
        record = job.record
        fields = {"tenant": record.owner, "job": record.id, "workers": record.workers}
        log.info("Job %s is queued", record.id, extra={"fields": fields})
        work = f"scoring with {record.base_model}" if record.scoring else f"training {record.name}"
        with plans.labelled(f"{_label(record.owner, record.id)}: {work}"):
            self._run_to_end(job)


def _label(owner: str, job_id: str) -> str:
    return f"Sparkloom job {job_id} of {owner or 'an unnamed user'}"
