"""A tenant's records. Their JSON is the store's format, so a new field needs a default."""

from __future__ import annotations

import hashlib
import logging
import math
import re
import threading
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Generic, TypeVar

import msgspec

from sparkloom_protos.errors import CorruptFileError, PlanError
from sparkloom_protos.v1.inference_pb2 import InferenceOptions
from sparkloom_protos.v1.models_pb2 import ModelRef
from sparkloom_protos.v1.production_pb2 import Evidence
from sparkloom_server.coordinator.tenancy.job_records import JobRecord
from sparkloom_server.store.store import Files, Store, StoredFile
from sparkloom_server.tasks.model_spec import ModelSpec

log = logging.getLogger(__name__)

_STORED_VERSION = re.compile(r"(?:(?P<owner>.*)/)?(?P<title>[\w.-]+:\d+)")
# An object store takes a round trip for each record.
_READS_AT_ONCE = 32


class ModelRecord(msgspec.Struct, frozen=True):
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
    # Of a cascade's student: a hash of the output, classes and columns by which a later job finds it, and the
    # vectors and classes that it has learned from. These too never leave the store.
    purpose: str = ""
    examples: StoredFile | None = None

    @property
    def title(self) -> str:
        return f"{self.name}:{self.version}" if self.name else self.base_model

    @property
    def parent(self) -> tuple[str, str] | None:
        """The owner and the title of the stored version that it was trained from. No title is given twice."""
        found = _STORED_VERSION.fullmatch(self.base_model) if self.job_id else None
        return found and (self.owner if found["owner"] is None else found["owner"], found["title"])

    @property
    def reference(self) -> ModelRef:
        """Of a record from `Access.usable_model`. It has an owner only if that is another tenant."""
        owner, slash, own_id = self.id.rpartition("/")
        return ModelRef(id=own_id, owner=owner if slash else None)

    def require_weights(self, action: str) -> None:
        if self.model_spec.endpoint:
            raise PlanError(
                f"{self.title} has no weights here, so it cannot be {action}. It can only be called."
            )

    @property
    def every_files(self) -> list[Files]:
        return [self.model_spec.files, *self.exports.values()]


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
    tenant: str
    person: str
    note: str = ""
    # Empty unless it was a promotion.
    evidence: Evidence = field(default_factory=Evidence)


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

    def needs_no_change(self, model_id: str, command_id: str) -> bool:
        return self.model_id == model_id or self.was_changed_by(command_id)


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
    # Its type when it was made, as a serialized spark.connect.DataType.
    returns: bytes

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
    slot_days: dict[str, float] = field(default_factory=dict)


Record = TypeVar("Record", JobRecord, ModelRecord, HubRecord, AliasRecord, FunctionRecord)


class Records(Generic[Record]):
    """A folder of records, read once. Memory stays true because no other process writes them."""

    def __init__(self, store: Store, folder: str, kind: type[Record]) -> None:
        self._store = store
        self._folder = folder
        self._lock = threading.Lock()
        self._by_id: dict[str, Record] = {}
        self._indexes: dict[str, dict[str, list[Record]]] = {}
        self.corrupt: dict[str, CorruptFileError] = {}
        # An earlier coordinator that only stalled could still move one into place.
        store.delete_drafts(folder, -math.inf)
        names = list(store.list(folder))

        def read(name: str) -> Record | CorruptFileError:
            try:
                record: Record = store.read_json(f"{folder}/{name}", kind)
            except CorruptFileError as error:
                log.error("%s", error)
                return error
            return record

        with ThreadPoolExecutor(_READS_AT_ONCE) as pool:
            for name, found in zip(names, (map if store.is_local else pool.map)(read, names), strict=True):
                if isinstance(found, CorruptFileError):
                    self.corrupt[name.removesuffix(".json")] = found
                else:
                    self._by_id[name.removesuffix(".json")] = found

    def get(self, record_id: str) -> Record | None:
        if record_id in self.corrupt:
            raise self.corrupt[record_id]
        return self._by_id.get(record_id)

    def readable(self) -> list[Record]:
        with self._lock:
            return list(self._by_id.values())

    def by(self, attribute: str) -> Mapping[str, list[Record]]:
        """The readable ones that have each value."""
        with self._lock:
            if attribute not in self._indexes:
                index = self._indexes[attribute] = {}
                for record in self._by_id.values():
                    index.setdefault(getattr(record, attribute), []).append(record)
            return self._indexes[attribute]

    def every(self) -> list[Record]:
        """For answers that would be wrong with a record missing, such as which version is the latest."""
        for error in self.corrupt.values():
            raise error
        return self.readable()

    def save(self, record: Record) -> None:
        self._store.write_json(f"{self._folder}/{record.id}.json", record, durable=True)
        with self._lock:
            self._by_id[record.id] = record
            self._indexes.clear()

    def delete(self, record_id: str) -> None:
        self._store.delete(f"{self._folder}/{record_id}.json")
        with self._lock:
            self._by_id.pop(record_id, None)
            self._indexes.clear()
