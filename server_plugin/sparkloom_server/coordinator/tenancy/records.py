"""A tenant's records. Their JSON is the store's format, so a new field needs a default."""

from __future__ import annotations

import hashlib
import logging
import math
import threading
from dataclasses import dataclass, field
from typing import Generic, TypeVar

import msgspec

from sparkloom_protos.errors import CorruptFileError
from sparkloom_protos.v1.inference_pb2 import InferenceOptions
from sparkloom_protos.v1.jobs_pb2 import Example, Failure
from sparkloom_protos.v1.training_pb2 import TrainingOptions
from sparkloom_server.store.pieces import Piece, Range
from sparkloom_server.store.store import Files, Store, StoredFile
from sparkloom_server.store.tables import StoredTable
from sparkloom_server.tasks.label_summary import LabelSummary
from sparkloom_server.tasks.model_spec import ModelSpec
from sparkloom_server.training.data.encoding_ahead import Unencoded
from sparkloom_server.training.data.row_keys import ClassCounts
from sparkloom_server.training.profile import JobProfile
from sparkloom_server.training.run import Checkpoint
from sparkloom_server.training.state.base import Slice

log = logging.getLogger(__name__)

SUBMITTING, QUEUED, RUNNING = "submitting", "queued", "running"
SUCCEEDED, FAILED, CANCELLED = "succeeded", "failed", "cancelled"
# Fields that have another name in the store.
_STORED_NAMES = {"model_spec": "blueprint"}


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


class JobRecord(msgspec.Struct, frozen=True, rename=_STORED_NAMES):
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


class ModelRecord(msgspec.Struct, frozen=True, rename=_STORED_NAMES):
    id: str
    # Empty, with version 0, for a model that was only imported.
    name: str
    version: int
    model_spec: ModelSpec
    base_model: str
    created_at: float
    job_id: str = ""
    # As text, since JSON has no NaN.
    metrics: dict[str, str] = msgspec.field(default_factory=dict)
    # Only from earlier releases, which may have merged in too few bits. Kept until it is converted again.
    merged: Files | None = None
    # The record stays, so that its version is never given to another model.
    deleted_at: float | None = None
    # Set with its name. The folder that it lies in holds only a hash of this.
    owner: str = ""
    shared_with: list[str] = msgspec.field(default_factory=list)
    # A copy of what the job's record says, since that can be deleted.
    provenance: str = ""
    # By format and precision, once something has needed that.
    exports: dict[str, Files] = msgspec.field(default_factory=dict)
    # Hashes of the rows that it and its predecessors were trained on. They never leave the store.
    seen_rows: StoredFile | None = None

    @property
    def title(self) -> str:
        return f"{self.name}:{self.version}" if self.name else self.base_model

    @property
    def is_from_hub(self) -> bool:
        return not self.name and "://" not in self.base_model

    @property
    def every_files(self) -> list[Files]:
        return [self.model_spec.files, self.merged or {}, *self.exports.values()]


@dataclass(frozen=True)
class HubRecord:
    """One commit of a hub model, copied into the store."""

    id: str
    repository: str
    commit: str
    files: Files
    # The branches and tags that led to this commit, and when each first did.
    revisions: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class AliasChange:
    action: str
    version: int
    at: float
    command_id: str
    # Empty in records of earlier releases, where both are the owner.
    tenant: str = ""
    person: str = ""


@dataclass(frozen=True)
class AliasRecord:
    id: str
    name: str
    alias: str
    # The last is what it points at, and the one before is what a rollback restores. Empty once dropped.
    model_ids: list[str] = field(default_factory=list)
    history: list[AliasChange] = field(default_factory=list)

    @property
    def title(self) -> str:
        return f"{self.name}@{self.alias}"

    @property
    def model_id(self) -> str:
        return self.model_ids[-1] if self.model_ids else ""

    def was_changed_by(self, command_id: str) -> bool:
        return any(change.command_id == command_id for change in self.history)


def alias_id(name: str, alias: str) -> str:
    return hashlib.sha256(f"{name}@{alias}".encode()).hexdigest()[:32]


@dataclass(frozen=True)
class FunctionRecord:
    # Its name, in small letters.
    id: str
    # One of these two is empty. Another tenant's id follows its name and a slash.
    model_id: str
    alias_id: str
    options: InferenceOptions
    created_at: float
    # Its type when it was made, as a serialized spark.connect.DataType. Empty in records of earlier releases.
    returns: bytes = b""

    @property
    def definition(self) -> tuple[str, str, InferenceOptions]:
        return self.model_id, self.alias_id, self.options


@dataclass(frozen=True)
class DeletedUsage:
    """What a tenant's deleted jobs had used."""

    slot_seconds: float = 0
    rows: int = 0
    # So that a deletion which is repeated after a crash counts once.
    last_job: str = ""


Record = TypeVar("Record", JobRecord, ModelRecord, HubRecord, AliasRecord, FunctionRecord)


class Records(Generic[Record]):
    """A folder of records, read once. Memory stays true because no other process writes them."""

    def __init__(self, store: Store, folder: str, kind: type[Record]) -> None:
        self._store = store
        self._folder = folder
        self._lock = threading.Lock()
        self._by_id: dict[str, Record] = {}
        self.corrupt: dict[str, CorruptFileError] = {}
        # An earlier coordinator that only stalled could still move one into place.
        store.delete_drafts(folder, -math.inf)
        for name in store.list(folder):
            try:
                self._by_id[name.removesuffix(".json")] = store.read_json(f"{folder}/{name}", kind)
            except CorruptFileError as error:
                log.error("%s", error)
                self.corrupt[name.removesuffix(".json")] = error

    def get(self, record_id: str) -> Record | None:
        if record_id in self.corrupt:
            raise self.corrupt[record_id]
        return self._by_id.get(record_id)

    def readable(self) -> list[Record]:
        with self._lock:
            return list(self._by_id.values())

    def every(self) -> list[Record]:
        """For answers that would be wrong with a record missing, such as which version is the latest."""
        for error in self.corrupt.values():
            raise error
        return self.readable()

    def save(self, record: Record) -> None:
        self._store.write_json(f"{self._folder}/{record.id}.json", record, durable=True)
        with self._lock:
            self._by_id[record.id] = record

    def delete(self, record_id: str) -> None:
        self._store.delete(f"{self._folder}/{record_id}.json")
        with self._lock:
            self._by_id.pop(record_id, None)
