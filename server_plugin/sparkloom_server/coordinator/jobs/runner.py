"""Taking one job from the queue to its end, through whatever faults come."""

from __future__ import annotations

import logging
from contextlib import AbstractContextManager, suppress
from typing import Any

from msgspec.structs import replace

from sparkloom_protos.errors import (
    CorruptFileError,
    SparkloomError,
    StoreError,
    TrainingError,
    UnreachableError,
)
from sparkloom_server.coordinator.failures import unexpected
from sparkloom_server.coordinator.jobs.job import Job
from sparkloom_server.coordinator.jobs.kind import Kind, Step
from sparkloom_server.coordinator.spark import plans
from sparkloom_server.coordinator.spark.stages import Interrupted, Overdue
from sparkloom_server.coordinator.tenancy import policy
from sparkloom_server.coordinator.tenancy.job_records import CANCELLED, FAILED, RUNNING, SUCCEEDED

log = logging.getLogger(__name__)

_LONGEST_BACKOFF_SECONDS = 30


class Runner:
    def __init__(self, kind: Kind, job: Job) -> None:
        self._kind = kind
        self._services = kind.services
        self._job = job
        self._step: Step[Any] | None = None

    def run(self) -> None:
        job, record = self._job, self._job.record
        fields = {"tenant": record.owner, "job": record.id, "workers": record.current.workers}
        log.info("Job %s is queued", record.id, extra={"fields": fields})
        try:
            self._run_with_retries()
        except Interrupted:
            self._discard_uncommitted()
            job.finish(CANCELLED)
        except Exception as error:
            self._discard_uncommitted()
            job.finish(FAILED, error if isinstance(error, SparkloomError) else unexpected(error))
        else:
            job.finish(SUCCEEDED)
            if not job.unsaved:
                with suppress(StoreError):
                    job.delete_work()
        log.info("Job %s %s", record.id, job.record.status)

    def _run_with_retries(self) -> None:
        job, admission, limit = self._job, self._services.admission, self._services.config.max_retries
        failures, failed_at = 0, (0, -1)
        while True:
            try:
                # A job whose model was published just before a crash needs no slots to be marked done.
                if not (step := self._next_step()):
                    return
                self._wait_for_spark()
                with admission.slots_for(job), job.running():
                    self._advance(step)
                    while (step := self._next_step()) and not admission.should_pause(job):
                        self._advance(step)
            except Overdue:
                log.info("Job %s is still waiting for a slot", job.record.id)
            except CorruptFileError as error:
                if self._step is None:
                    raise
                self._step.get_over(error)
            except (UnreachableError, StoreError) as error:
                # Only failures in a row count, so that a long job on spot nodes is not worn down.
                part = job.record.current
                reached = (sum(each.ended for each in job.record.parts), part.committed)
                failures, failed_at = 1 if reached > failed_at else failures + 1, max(reached, failed_at)
                if failures > limit:
                    kind = StoreError if isinstance(error, StoreError) else TrainingError
                    raise kind(
                        f"{_sentence(error)} Gave up after {limit} retries. Resume the job to try again."
                    ) from None
                log.warning("Retrying job %s: %s", job.record.id, error)
                job.note(f"{_sentence(error)} Continuing from {part.unit} {part.committed}.")
                job.activity = "waiting to retry"
                if job.cancelled.wait(min(_LONGEST_BACKOFF_SECONDS, 0.5 * 3 ** min(failures - 1, 9))):
                    raise Interrupted from None

    def _wait_for_spark(self) -> None:
        """A gateway's upstream may take longer to restart than all the retries do."""
        while not self._services.cluster.listening.wait(0.2):
            self._job.activity = "waiting for Spark"
            if self._job.cancelled.is_set():
                raise Interrupted

    def _next_step(self) -> Step[Any] | None:
        job = self._job
        while True:
            self._kind.arrange(job)
            if (part := job.record.current).ended:
                return None
            if self._step is None or self._step.id != part.id:
                self._step = self._kind.steps[type(part)](self._services, job, part.id)
            if not self._step.is_done():
                return self._step
            job.amend(replace(part.at_end(), ended=True))

    def _advance(self, step: Step[Any]) -> None:
        job, owner, services = self._job, self._job.record.owner, self._services
        self._discard_uncommitted()
        job.step = step.part.committed
        job.update(status=RUNNING)
        # The operator may have withdrawn permission since the job was submitted.
        policy.check_model_spec(services.config.for_tenant(owner), step.part.model_spec)
        with labelled(owner, job.record.id, step.doing):
            step.advance(services.launcher.stages(owner, step.folder, job.cancelled, job.account))

    def _discard_uncommitted(self) -> None:
        if step := self._step:
            with suppress(StoreError):
                step.discard_uncommitted()
                step.store.delete_folder(f"{step.folder}/stages")


def labelled(owner: str, job_id: str, doing: str) -> AbstractContextManager[None]:
    return plans.labelled(f"Sparkloom job {job_id} of {owner or 'an unnamed user'}: {doing}")


def _sentence(error: Exception) -> str:
    return f"{str(error).rstrip('.')}."
