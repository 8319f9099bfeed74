"""Taking one job from the queue to its end, through whatever faults come."""

from __future__ import annotations

import logging
from abc import ABC, abstractmethod
from contextlib import suppress
from typing import Any, ClassVar

from sparkloom_protos.errors import (
    CorruptFileError,
    SparkloomError,
    StoreError,
    TrainingError,
    UnreachableError,
)
from sparkloom_server.config import Config
from sparkloom_server.coordinator.failures import unexpected
from sparkloom_server.coordinator.jobs.admission import Admission
from sparkloom_server.coordinator.jobs.job import Job
from sparkloom_server.coordinator.spark.cluster import Cluster
from sparkloom_server.coordinator.spark.stages import (
    Interrupted,
    Overdue,
    StageLauncher,
    Stages,
)
from sparkloom_server.coordinator.tenancy import policy
from sparkloom_server.coordinator.tenancy.job_records import CANCELLED, FAILED, RUNNING, SUCCEEDED

log = logging.getLogger(__name__)

_LONGEST_BACKOFF_SECONDS = 30


class Runner(ABC):
    # What its steps are called.
    unit: ClassVar[str]

    def __init__(
        self, config: Config, cluster: Cluster, launcher: StageLauncher, admission: Admission, job: Job
    ) -> None:
        self._config = config
        self._cluster = cluster
        self._launcher = launcher
        self._admission = admission
        self._job = job

    def run(self) -> None:
        job = self._job
        try:
            self._run_with_retries()
        except Interrupted:
            self._discard_uncommitted()
            job.finish(CANCELLED)
        except Exception as error:
            self._discard_uncommitted()
            job.finish(FAILED, error if isinstance(error, SparkloomError) else unexpected(error))
        else:
            job.finish(SUCCEEDED, **self._no_longer_needed())
            if not job.unsaved:
                with suppress(StoreError):
                    job.namespace.store.delete_folder(job.folder)
        log.info("Job %s %s", job.record.id, job.record.status)

    def _run_with_retries(self) -> None:
        job, limit = self._job, self._config.max_retries
        failures, failed_at_step = 0, -1
        while not self._is_done():
            try:
                self._wait_for_spark()
                with self._admission.slots_for(job):
                    self._discard_uncommitted()
                    job.update(status=RUNNING)
                    # The operator may have withdrawn permission since the job was submitted.
                    policy.check_model_spec(self._config.for_tenant(job.record.owner), job.record.model_spec)
                    self._advance(
                        self._launcher.stages(job.record.owner, job.folder, job.cancelled, job.account)
                    )
            except Overdue:
                log.info("Job %s is still waiting for a slot", job.record.id)
            except CorruptFileError as error:
                self._get_over(error)
            except (UnreachableError, StoreError) as error:
                # Only failures in a row count, so that a long job on spot nodes is not worn down.
                step = self._committed_step()
                failures, failed_at_step = (
                    (1 if step > failed_at_step else failures + 1),
                    max(step, failed_at_step),
                )
                if failures > limit:
                    kind = StoreError if isinstance(error, StoreError) else TrainingError
                    raise kind(
                        f"{_sentence(error)} Gave up after {limit} retries. Resume the job to try again."
                    ) from None
                log.warning("Retrying job %s: %s", job.record.id, error)
                job.note(f"{_sentence(error)} Continuing from {self.unit} {step}.")
                job.activity = "waiting to retry"
                if job.cancelled.wait(min(_LONGEST_BACKOFF_SECONDS, 0.5 * 3 ** min(failures - 1, 9))):
                    raise Interrupted from None

    def _wait_for_spark(self) -> None:
        """A gateway's upstream may take longer to restart than all the retries do."""
        while not self._cluster.listening.wait(0.2):
            self._job.activity = "waiting for Spark"
            if self._job.cancelled.is_set():
                raise Interrupted

    @abstractmethod
    def _advance(self, stages: Stages) -> None:
        """Does what is left of the job, unless it has to pause."""

    @abstractmethod
    def _is_done(self) -> bool: ...

    @abstractmethod
    def _committed_step(self) -> int:
        """What the job would go on from."""

    @abstractmethod
    def _no_longer_needed(self) -> dict[str, Any]:
        """The changes to the record of a job that has succeeded."""

    def _discard_uncommitted(self) -> None:
        self._job.discard_uncommitted()

    def _get_over(self, error: CorruptFileError) -> None:
        """Raises the error, unless the job can do without that file."""
        raise error


def _sentence(error: Exception) -> str:
    return f"{str(error).rstrip('.')}."
