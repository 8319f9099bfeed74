"""Every owner's jobs: submitting, finding, cancelling, resuming and deleting them."""

from __future__ import annotations

import threading

from sparkloom_protos.errors import NotFoundError, PlanError, TrainingError
from sparkloom_protos.v1.training_pb2 import Train
from sparkloom_server.coordinator.admission import Admission
from sparkloom_server.coordinator.context import Context
from sparkloom_server.coordinator.job import Job
from sparkloom_server.coordinator.records import CANCELLED, FAILED, QUEUED, SUBMITTING, SUCCEEDED, JobRecord
from sparkloom_server.coordinator.runner import Runner
from sparkloom_server.coordinator.shim_socket import Caller
from sparkloom_server.coordinator.submission import Submission

# How long `cancel` waits to be able to answer that the job has stopped.
_CANCEL_SECONDS = 2


class Jobs:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._admission = Admission(context)
        self._jobs: dict[tuple[str, str], Job] = {}
        self._lock = threading.Lock()

    def recover(self) -> None:
        """Takes up whatever was unfinished when the last coordinator ended."""
        found = [
            Job(space, record) for space in self._context.spaces.every() for record in space.jobs.readable()
        ]
        for job in sorted(found, key=lambda job: job.record.created_at):
            self._add(job)
            if job.record.status == SUBMITTING:
                job.finish(
                    FAILED,
                    TrainingError("The server stopped while it copied the data. Submit the job again."),
                )
            elif job.record.cancel_requested and not job.record.finished:
                job.finish(CANCELLED)
            elif not job.record.finished:
                job.note(f"The server restarted. Going on from step {job.record.step}.")
                self._start(job)

    def every(self) -> list[Job]:
        with self._lock:
            return list(self._jobs.values())

    def of(self, owner: str) -> list[Job]:
        mine = (job for job in self.every() if job.record.owner == owner)
        return sorted(mine, key=lambda job: job.record.created_at, reverse=True)

    def get(self, owner: str, job_id: str) -> Job:
        if job := self._jobs.get((owner, job_id)):
            return job
        self._context.spaces.of(owner).jobs.get(job_id)  # Raises if its record is corrupt.
        raise NotFoundError(f"You have no job {job_id!r}. loom.jobs() lists yours.")

    def submit(self, caller: Caller, job_id: str, plan: Train) -> Job:
        known = self._jobs.get((caller.user, job_id))
        if known and known.record.workers:
            return known
        space, announced = self._context.spaces.of(caller.user), list[Job]()

        def announce(record: JobRecord) -> None:
            job = Job(space, record)
            job.activity = "copying the data"
            job.update()
            announced.append(self._add(job))

        try:
            record = Submission(self._context, caller, job_id, plan).submit(announce)
            [job] = announced
            with job.lock:
                job.update(**{**vars(record), "cancel_requested": job.record.cancel_requested})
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
            job.update(status=QUEUED, failure=None, finished_at=None, cancel_requested=False)
            job.cancelled.clear()
            self._start(job)

    def delete(self, job: Job) -> None:
        with job.lock:
            if not job.record.finished:
                raise PlanError(f"The job is {job.record.status}. Cancel it before you delete it.")
            self._remove(job)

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
        if job.space.models.get(job.record.id) is None:
            self._admission.enqueue(job)
        threading.Thread(target=Runner(self._context, self._admission, job).run, daemon=True).start()
