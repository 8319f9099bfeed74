"""What the store holds about each step of a job.

Their JSON is the store's format, so a new field needs a default.
"""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field
from typing import Self, TypeVar

import pyarrow as pa
from msgspec import Struct
from msgspec.structs import replace

from sparkloom_protos.errors import PlanError
from sparkloom_protos.v1.inference_pb2 import InferenceOptions
from sparkloom_protos.v1.jobs_pb2 import Example, JobInfo
from sparkloom_protos.v1.training_pb2 import TrainingOptions
from sparkloom_server.cascade.certificate import Promise
from sparkloom_server.cascade.state import State, StudentFiles
from sparkloom_server.store.pieces import Piece, Range, size_of
from sparkloom_server.store.store import Files, StoredFile
from sparkloom_server.store.tables import StoredTable
from sparkloom_server.tasks.label_summary import LabelSummary
from sparkloom_server.tasks.labels import Labels
from sparkloom_server.tasks.model_spec import ModelSpec
from sparkloom_server.training.data.encoding_ahead import Unencoded
from sparkloom_server.training.data.row_keys import ClassCounts
from sparkloom_server.training.profile import JobProfile
from sparkloom_server.training.run import Checkpoint
from sparkloom_server.training.schedule import Schedule
from sparkloom_server.training.state.base import Slice


@dataclass(frozen=True)
class Snapshot:
    folder: str
    # From role to the column that it was copied from.
    columns: dict[str, str]
    # The roles' types, as a serialized Arrow schema.
    schema: bytes
    training: StoredTable
    validation: StoredTable | None = None
    classes: ClassCounts = field(default_factory=list)
    skipped_rows: int = 0
    # What integer classes stand for, if a data set said so.
    class_names: list[str] = field(default_factory=list)
    # Of the training table.
    label_summary: LabelSummary = field(default_factory=LabelSummary)
    warnings: list[str] = field(default_factory=list)
    # The hashes of each table's rows. Only rows that have them can be split.
    keys: StoredTable | None = None
    validation_keys: StoredTable | None = None
    # Whether any text of the training table may have nothing to read.
    has_blanks: bool = True

    @property
    def arrow_schema(self) -> pa.Schema:
        return pa.ipc.read_schema(pa.py_buffer(self.schema))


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
    # Whether the job's counts include the rows that were encoded while it trained.
    counted_later_rows: bool = False


class _Part(Struct, frozen=True, kw_only=True, tag_field="step"):
    """One step's part of a job's record."""

    # Names its working folder, its history, and the model or files that it makes. An only step has the job's.
    id: str
    name: str
    base_model: str
    model_spec: ModelSpec
    # 0 until its data has been copied.
    workers: int = 0
    snapshot: Snapshot | None = None
    counts: dict[str, int] = {}
    warnings: list[str] = []
    ended: bool = False

    @property
    def shards(self) -> int:
        return 1

    @property
    def slots(self) -> int:
        return self.workers * self.shards

    @property
    def charged_files(self) -> Files:
        """Those of a model that count towards its owner's quota."""
        return {}

    @property
    def resumes_from_folder(self) -> bool:
        return False

    def with_token_budget(self, tokens: int) -> Self:
        raise PlanError("Only a job that scores with an endpoint has a token_budget.")

    def with_max_failed(self, limit: float) -> Self:
        raise PlanError("Only a scoring job has a max_failed.")

    def expired(self) -> Self:
        """Without any file."""
        return replace(self, snapshot=None, model_spec=dataclasses.replace(self.model_spec, files={}))


class Training(_Part, frozen=True, kw_only=True, tag="training"):
    # What its progress is counted in, and why it cannot be resumed once it has ended.
    unit = "step"
    nothing_left = "The job has succeeded. To train its model further, pass that to loom.train."

    # As the user gave them.
    options: TrainingOptions
    # With the server's choices filled in.
    settings: TrainingOptions | None = None
    profile: JobProfile = JobProfile()
    # A copy of the base model's, kept with the snapshot.
    base_seen_rows: StoredFile | None = None
    prepared: Prepared | None = None
    # Oldest first. Writing the record is what commits a checkpoint.
    checkpoints: list[Checkpoint] = []
    exchange: str = ""
    # Apart from `warnings`, which planning replaces.
    label_warnings: list[str] = []
    # A few encoded examples, kept as long as the snapshot.
    preview: list[Example] = []

    @property
    def shards(self) -> int:
        return self.options.shards or 1

    @property
    def committed(self) -> int:
        """What it would go on from."""
        return self.checkpoints[-1].step if self.checkpoints else 0

    @property
    def rows_used(self) -> int:
        return self.counts.get("rows", 0)

    @property
    def charged_files(self) -> Files:
        return self.model_spec.files if self.snapshot else {}

    @property
    def resumes_from_folder(self) -> bool:
        return self.prepared is not None

    def describe(self) -> JobInfo:
        return JobInfo(
            settings=self.settings,
            exchange=self.exchange,
            total_steps=Schedule(self.settings, self.counts["examples"]).total_steps if self.settings else 0,
            checkpoint_step=self.committed if self.checkpoints else None,
        )

    def at_end(self) -> Self:
        """Without what only an unfinished step needs."""
        return replace(self, prepared=None, checkpoints=[])

    def expired(self) -> Self:
        return replace(super().expired().at_end(), preview=[])


class Scoring(_Part, frozen=True, kw_only=True, tag="scoring"):
    unit = "row"
    nothing_left = "The job has succeeded, and has no rows left to score."

    # The output's folder, as Spark reads it and as we do. A table has its full name, and no URI.
    to: str
    uri: str
    model_id: str
    options: InferenceOptions
    key: list[str]
    overwrite: bool
    incremental: bool = False
    max_failed: float | None = None
    # The output's, as a serialized Arrow schema.
    schema: bytes = b""
    # Whether it has begun to show its rows. A folder has been made ready for them.
    claimed: bool = False
    # The folder's files that hold failed rows of a job that was not incremental.
    with_failures: list[str] = []
    # Writing the record is what commits a piece.
    done: list[Range] = []
    # Those of these ranges that have no file, since all their rows failed.
    unwritten: list[Range] = []
    # The pieces of the last commit, which may not have been moved to their places.
    moving: list[Piece] = []
    # The folder of the store that keeps its failed rows, and a common error among them.
    failures: str = ""
    error: str = ""
    # 0 sets no bound.
    token_budget: int = 0
    # Whether its rows stay hidden until all are there, as those of a promise about the whole must.
    shows_at_end: bool = False

    @property
    def is_table(self) -> bool:
        return not self.uri

    @property
    def holds_keys_once(self) -> bool:
        """Such an output only ever grows, so it gets no failed row that a later job would have to replace."""
        return self.incremental or self.is_table

    @property
    def place(self) -> str:
        """The same for all jobs with this output."""
        return self.uri or self.to.casefold()

    @property
    def arrow_schema(self) -> pa.Schema:
        return pa.ipc.read_schema(pa.py_buffer(self.schema))

    @property
    def committed(self) -> int:
        return size_of(self.done)

    @property
    def has_predictions(self) -> bool:
        return self.committed > self.counts["failed_rows"]

    @property
    def rows_used(self) -> int:
        return self.committed

    def describe(self) -> JobInfo:
        return JobInfo(total_steps=self.counts.get("rows", 0), output_is_table=self.is_table)

    def with_token_budget(self, tokens: int) -> Self:
        return (
            replace(self, token_budget=tokens)
            if self.model_spec.endpoint
            else super().with_token_budget(tokens)
        )

    def with_max_failed(self, limit: float) -> Self:
        return replace(self, max_failed=limit)

    def at_end(self) -> Self:
        return replace(self, snapshot=None, with_failures=[], unwritten=[], moving=[])


class Distilling(_Part, frozen=True, kw_only=True, tag="distilling"):
    """Settles who answers each row of the scoring step that follows, and shares its snapshot.

    Its model_spec is that of the embedding model which the student is built on.
    """

    unit = "prediction"
    nothing_left = Scoring.nothing_left
    # The next step counts them.
    rows_used = 0

    promise: Promise
    seed: int
    # The large model's classes.
    labels: Labels
    embedder_id: str
    embedder_title: str
    # Whether the student reads an image, and the places of the inputs that it reads.
    images: bool
    inputs: list[int]
    # As in ModelRecord.
    purpose: str
    # A copy of the student that it starts with, if any, and that one's title if it is the owner's.
    earlier: StudentFiles | None = None
    earlier_title: str = ""
    # As in Training.
    base_seen_rows: StoredFile | None = None
    state: State = State()
    # Its student's title, once that is certified and stored.
    student: str = ""

    @property
    def committed(self) -> int:
        return self.state.predictions

    def describe(self) -> JobInfo:
        return JobInfo(total_steps=self.committed + (self.state.wanted.rows if self.state.wanted else 0))

    def at_end(self) -> Self:
        return replace(self, snapshot=None)


Part = Training | Scoring | Distilling
P = TypeVar("P", bound=Part)
