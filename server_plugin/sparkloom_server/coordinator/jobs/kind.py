"""What a kind of job implements, and the steps that it is made of."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic

from msgspec.structs import replace

from sparkloom_protos.errors import CorruptFileError, NotFoundError
from sparkloom_server.config import Config
from sparkloom_server.coordinator.catalog.sources import Sources
from sparkloom_server.coordinator.ingest.snapshots import Snapshots
from sparkloom_server.coordinator.jobs.admission import Admission
from sparkloom_server.coordinator.jobs.job import Job
from sparkloom_server.coordinator.spark.cluster import Cluster
from sparkloom_server.coordinator.spark.stages import StageLauncher, Stages
from sparkloom_server.coordinator.tenancy.access import Access
from sparkloom_server.coordinator.tenancy.identity import Caller
from sparkloom_server.coordinator.tenancy.job_parts import P, Part, Snapshot
from sparkloom_server.coordinator.tenancy.job_records import JobRecord
from sparkloom_server.coordinator.tenancy.outputs import Outputs


@dataclass(frozen=True)
class Services:
    config: Config
    cluster: Cluster
    launcher: StageLauncher
    admission: Admission
    sources: Sources
    snapshots: Snapshots
    outputs: Outputs
    # Raises if the caller may not run this SQL in its session.
    check_sql: Callable[[Caller, str], None]


@dataclass(frozen=True)
class Submission:
    caller: Caller
    access: Access
    # The job's. A kind with several steps gives each one a copy with a new id.
    id: str
    # Takes a part that has been checked, before its data is copied. The job can be seen from the first on.
    announce: Callable[[Part], None]
    notes: list[str] = field(default_factory=list)


class Kind(ABC):
    # The field of Command that submits one.
    command: ClassVar[str]
    record: ClassVar[type[JobRecord]]
    # What runs each type of part.
    steps: ClassVar[Mapping[type[Part], type[Step[Any]]]]

    def __init__(self, services: Services) -> None:
        self.services = services

    @abstractmethod
    def asks_for(self, plan: Any) -> tuple[int, int]:
        """Workers and shards, each 0 if the plan leaves it open."""

    @abstractmethod
    def submit(self, submission: Submission, plan: Any) -> list[Part]:
        """Checks the plan, and copies its data while the caller's session is still there."""

    def fields(self, plan: Any) -> dict[str, Any]:
        """The first values of the record's own fields."""
        return {}

    def arrange(self, job: Job) -> None:  # noqa: B027
        """May add parts, change those to come, and set the record's own fields.

        It is called before each step and after the last, often more than once, so it goes by the record.
        """


class Step(ABC, Generic[P]):
    """Runs one part of a job's record. A resumed job gets a new one."""

    def __init__(self, services: Services, job: Job, part_id: str) -> None:
        self.services = services
        self.job = job
        self.id = part_id
        self.store = job.namespace.store
        self.folder = job.namespace.work_folder(part_id)

    @property
    def part(self) -> P:
        part: P = self.job.part(self.id)
        return part

    @property
    def snapshot(self) -> Snapshot:
        if (snapshot := self.part.snapshot) is None:
            raise NotFoundError("The job's data is no longer kept. Submit it again.")
        return snapshot

    def update(self, *, notes: Sequence[str] = (), **changes: Any) -> None:
        """Changes its part, and adds to the job's notes, in one write."""
        with self.job.lock:
            self.job.update(replace(self.part, **changes), notes=[*self.job.record.notes, *notes])

    def warn(self, text: str) -> None:
        with self.job.lock:
            if text not in self.part.warnings:
                self.job.amend(replace(self.part, warnings=[*self.part.warnings, text]))

    @property
    @abstractmethod
    def doing(self) -> str:
        """For the Spark UI."""

    @abstractmethod
    def advance(self, stages: Stages) -> None:
        """Does what is left, unless the job has to pause."""

    @abstractmethod
    def is_done(self) -> bool: ...

    @abstractmethod
    def discard_uncommitted(self) -> None:
        """Frees what earlier attempts left. Only while no stage of the job runs."""

    def get_over(self, error: CorruptFileError) -> None:
        """Raises the error, unless the step can do without that file."""
        raise error
