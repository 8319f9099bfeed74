"""What the store holds about a job: what all jobs share, around a part for each of its steps.

Their JSON is the store's format, so a new field needs a default.
"""

from __future__ import annotations

from collections.abc import Iterable
from functools import reduce
from operator import attrgetter, or_
from typing import Any

from msgspec import Struct

from sparkloom_protos.v1.jobs_pb2 import Failure, JobInfo
from sparkloom_server.coordinator.tenancy.job_parts import Distilling, P, Part, Scoring, Training

SUBMITTING, QUEUED, RUNNING = "submitting", "queued", "running"
SUCCEEDED, FAILED, CANCELLED = "succeeded", "failed", "cancelled"


class JobRecord(Struct, frozen=True, kw_only=True, tag_field="kind"):
    """Each kind of job has a subclass, with a tag and any fields of its own."""

    id: str
    owner: str
    # Who of the owner's people submitted it.
    person: str
    status: str
    created_at: float
    # In the order in which their steps run. There is at least one.
    parts: list[Part]
    notes: list[str] = []
    cancel_requested: bool = False
    failure: Failure | None = None
    finished_at: float | None = None
    # How far its last step had come by then.
    step: int = 0
    # The latest, of a job that trains. One that is not finite is stored as None.
    loss: float | None = None
    resumed_at: float | None = None
    slot_seconds: float = 0
    # The same by day. Empty in a record that has only the total.
    slot_days: dict[str, float] = {}
    # How long it has held its slots. None until it has started.
    run_seconds: float | None = None

    @property
    def kind(self) -> str:
        return str(self.__struct_config__.tag)

    @property
    def output(self) -> str | None:
        return next((part.to for part in reversed(self.parts) if isinstance(part, Scoring)), None)

    @property
    def name(self) -> str:
        return self.parts[0].name

    @property
    def current(self) -> Part:
        """The first that has not ended, or else the last."""
        return next((part for part in self.parts if not part.ended), self.parts[-1])

    @property
    def slots(self) -> int:
        """It keeps them from one step to the next."""
        return max(part.slots for part in self.parts)

    @property
    def in_line_since(self) -> float:
        return self.resumed_at or self.created_at

    @property
    def finished(self) -> bool:
        return self.status in (SUCCEEDED, FAILED, CANCELLED)

    @property
    def work_folders(self) -> list[str]:
        """The names of those that are still needed."""
        return [part.id for part in self.parts if part.resumes_from_folder or not self.finished]

    def parts_of(self, step: type[P]) -> list[P]:
        return [part for part in self.parts if isinstance(part, step)]

    def describe(self) -> JobInfo:
        shared = JobInfo(
            id=self.id,
            name=self.name,
            owner=self.owner,
            person=self.person,
            status=self.status,
            base_model=self.parts[0].base_model,
            created_at=self.created_at,
            finished_at=self.finished_at,
            counts=self.current.counts,
            notes=self.notes,
            warnings=[
                *(text for part in self.parts_of(Training) for text in part.label_warnings),
                *(text for part in self.parts for text in part.warnings),
            ],
            failure=self.failure,
            output=self.output,
            kind=self.kind,
            slots=self.slots,
        )
        shared.MergeFrom(self.current.describe())
        return shared


class TrainingJob(JobRecord, frozen=True, tag="train"):
    pass


class ScoringJob(JobRecord, frozen=True, tag="score"):
    pass


class CascadeJob(JobRecord, frozen=True, tag="cascade"):
    def describe(self) -> JobInfo:
        info, scoring = super().describe(), self.parts_of(Scoring)[0]
        info.counts.update(scoring.counts)
        info.output_is_table = scoring.is_table
        info.cascade.SetInParent()
        # It has none while its data is copied.
        for part in self.parts_of(Distilling):
            info.cascade.MergeFrom(part.state.report)
            info.cascade.student = part.student
            info.cascade.student_is_reused = bool(part.student) and part.state.student == part.earlier
        return info


def last_scorings(records: Iterable[JobRecord]) -> dict[str, list[Scoring]]:
    """By place, those whose failed rows are not new to the next job there.

    They are the last that succeeded, and any since that ended early but had begun to show their rows.
    """
    found: dict[str, list[Scoring]] = {}
    for record in sorted((each for each in records if each.finished), key=attrgetter("finished_at")):
        for part in record.parts_of(Scoring):
            if record.status == SUCCEEDED:
                found[part.place] = [part]
            elif part.claimed:
                found.setdefault(part.place, []).append(part)
    return found


def job_types() -> Any:
    """The records of all kinds that have been imported, told apart by their tags."""
    return reduce(or_, JobRecord.__subclasses__())
