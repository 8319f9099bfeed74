"""What the store holds about a job."""

from __future__ import annotations

from dataclasses import dataclass, field

import msgspec

from sparkloom_protos.v1.inference_pb2 import InferenceOptions
from sparkloom_protos.v1.jobs_pb2 import Example, Failure
from sparkloom_protos.v1.training_pb2 import TrainingOptions
from sparkloom_server.store.pieces import Piece, Range
from sparkloom_server.store.store import StoredFile
from sparkloom_server.store.tables import StoredTable
from sparkloom_server.tasks.label_summary import LabelSummary
from sparkloom_server.tasks.model_spec import ModelSpec
from sparkloom_server.training.data.encoding_ahead import Unencoded
from sparkloom_server.training.data.row_keys import ClassCounts
from sparkloom_server.training.profile import JobProfile
from sparkloom_server.training.run import Checkpoint
from sparkloom_server.training.state.base import Slice

SUBMITTING, QUEUED, RUNNING = "submitting", "queued", "running"
SUCCEEDED, FAILED, CANCELLED = "succeeded", "failed", "cancelled"


@dataclass(frozen=True)
class Snapshot:
    folder: str
    # From role to the column that it was copied from.
    columns: dict[str, str]
    # The roles' types, as a serialized Arrow schema.
    schema: bytes
    training: StoredTable
    validation: StoredTable | None
    classes: ClassCounts
    skipped_rows: int
    # What integer classes stand for, if a data set said so.
    class_names: list[str] = field(default_factory=list)
    # Of the training table. Empty in records of earlier releases.
    label_summary: LabelSummary = field(default_factory=LabelSummary)
    warnings: list[str] = field(default_factory=list)
    # The hashes of each table's rows. None in records of earlier releases, which split by position.
    keys: StoredTable | None = None
    validation_keys: StoredTable | None = None
    # Whether any text of the training table may have nothing to read.
    has_blanks: bool = True


@dataclass(frozen=True)
class Prepared:
    """What a job's first stage makes."""

    examples: StoredTable
    validation: StoredTable | None
    slices: list[Slice]
    interleaved: bool
    unencoded: Unencoded | None = None
    # Those of the base model, and this job's.
    seen_rows: StoredFile | None = None


@dataclass(frozen=True)
class Scoring:
    """What a scoring job has beside its model and its snapshot."""

    # The output's folder, as Spark reads it and as we do.
    to: str
    uri: str
    model_id: str
    options: InferenceOptions
    key: list[str]
    overwrite: bool
    # Whether a job without rows has found the folder empty, or emptied it.
    claimed: bool = False
    # Writing the record is what commits a piece.
    done: list[Range] = field(default_factory=list)
    # The pieces of the last commit, which may not have been moved into view.
    moving: list[Piece] = field(default_factory=list)


class JobRecord(msgspec.Struct, frozen=True):
    id: str
    owner: str
    name: str
    status: str
    base_model: str
    created_at: float
    model_spec: ModelSpec
    # As the user gave them.
    options: TrainingOptions
    workers: int = 0
    # With the server's choices filled in.
    settings: TrainingOptions | None = None
    snapshot: Snapshot | None = None
    prepared: Prepared | None = None
    # Oldest first. Writing the record is what commits a checkpoint.
    checkpoints: list[Checkpoint] = msgspec.field(default_factory=list)
    step: int = 0
    exchange: str = ""
    counts: dict[str, int] = msgspec.field(default_factory=dict)
    notes: list[str] = msgspec.field(default_factory=list)
    warnings: list[str] = msgspec.field(default_factory=list)
    # Apart from `warnings`, which planning replaces.
    label_warnings: list[str] = msgspec.field(default_factory=list)
    # A few encoded examples, kept as long as the snapshot.
    preview: list[Example] = msgspec.field(default_factory=list)
    cancel_requested: bool = False
    failure: Failure | None = None
    finished_at: float | None = None
    resumed_at: float | None = None
    # None in a job from before defaults were chosen, which keeps the fixed ones that it was submitted under.
    profile: JobProfile | None = None
    # None in a training job.
    scoring: Scoring | None = None
    # A copy of the base model's, kept with the snapshot.
    base_seen_rows: StoredFile | None = None
    slot_seconds: float = 0
    # Who submitted it. Empty in records of earlier releases, whose person is the owner.
    person: str = ""

    @property
    def slots(self) -> int:
        return self.workers * (self.options.shards or 1)

    @property
    def in_line_since(self) -> float:
        return self.resumed_at or self.created_at

    @property
    def finished(self) -> bool:
        return self.status in (SUCCEEDED, FAILED, CANCELLED)
