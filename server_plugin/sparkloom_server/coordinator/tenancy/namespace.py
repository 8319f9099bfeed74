"""One owner's part of the store. Every id that a client sends is looked up here, never made into a path."""

from __future__ import annotations

import json
import math
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager

from msgspec.structs import replace

from sparkloom_protos.errors import NotFoundError, PlanError
from sparkloom_protos.v1.models_pb2 import ModelInfo, Storage
from sparkloom_server.coordinator.tenancy.job_records import JobRecord, job_types
from sparkloom_server.coordinator.tenancy.receipts import Receipts
from sparkloom_server.coordinator.tenancy.records import (
    AliasRecord,
    DeletedUsage,
    FunctionRecord,
    HubRecord,
    ModelRecord,
    Records,
)
from sparkloom_server.coordinator.tenancy.storage import FolderSizes, job_folders, of_models
from sparkloom_server.store.days import added_by_day
from sparkloom_server.store.layout import MODELS, OWNERS, owner_folder
from sparkloom_server.store.store import Files, Store

FILES, SNAPSHOTS, UPLOADS, WORK, RESULTS = "files", "snapshots", "uploads", "work", "results"
_USAGE = "usage.json"


class Namespace:
    def __init__(self, store: Store, folder: str) -> None:
        self.store = store
        self.folder = folder
        self.jobs: Records[JobRecord] = Records(store, f"{folder}/jobs", job_types())
        self.models = Records(store, f"{folder}/{MODELS}", ModelRecord)
        self.hub = Records(store, f"{folder}/hub", HubRecord)
        self.aliases = Records(store, f"{folder}/aliases", AliasRecord)
        self.functions = Records(store, f"{folder}/functions", FunctionRecord)
        self.receipts = Receipts(
            store, folder, lambda job: job in self.jobs.corrupt or bool(self.jobs.get(job))
        )
        self._sizes = {kind: FolderSizes(store, f"{folder}/{kind}") for kind in (SNAPSHOTS, WORK)}
        # Known from a record, or else once the owner calls.
        owned: list[JobRecord | ModelRecord] = [*self.jobs.readable(), *self.models.readable()]
        self.owner = max((record.owner for record in owned), default="")
        # Calls under way, whose files no record may name yet.
        self.writers = 0
        self.lock = threading.RLock()

    def new_folder(self, kind: str) -> str:
        return f"{self.folder}/{kind}/{uuid.uuid4().hex}"

    def work_folder(self, name: str) -> str:
        return f"{self.folder}/{WORK}/{name}"

    def results_file(self, model_id: str) -> str:
        return f"{self.folder}/{RESULTS}/{model_id}.json"

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Keeps clean-up from taking files that are not yet committed for garbage."""
        with self.lock:
            self.writers += 1
        try:
            yield
        finally:
            with self.lock:
                self.writers -= 1

    def model(self, model_id: str, *, even_deleted: bool = False) -> ModelRecord:
        record = self.models.get(model_id)
        if record is None:
            raise NotFoundError("There is no such model.", remedy="list_models")
        # A handle, and a DataFrame built on one, work for as long as the files are kept.
        if record.deleted_at and not (even_deleted and record.model_spec.files):
            raise NotFoundError(f"The model {record.name}:{record.version} has been deleted.")
        return record

    def named_models(self) -> list[ModelRecord]:
        named = (record for record in self.models.every() if record.name and not record.deleted_at)
        return sorted(named, key=lambda record: (record.name, record.version))

    def publish(self, record: ModelRecord) -> ModelRecord:
        """Gives the record the next version of its name. Publishing an id again changes nothing."""
        with self.lock:
            if existing := self.models.get(record.id):
                return existing
            taken = [each.version for each in self.models.every() if each.name == record.name]
            record = replace(record, version=max(taken, default=0) + 1, owner=self.owner)
            self.models.save(record)
            return record

    def delete_model(self, model_id: str) -> None:
        with self.lock:
            record = self.model(model_id)
            users = [f"the alias {each.title}" for each in self.aliases.every() if each.model_id == model_id]
            users += [
                f"the function {each.id}" for each in self.functions.every() if each.model_id == model_id
            ]
            if users:
                raise PlanError(
                    f"{record.title} is in use by {' and '.join(users)}. Move or drop that first."
                )
            self.store.delete(self.results_file(record.id))
            self.models.save(replace(record, deleted_at=time.time()))

    def add_export(self, model_id: str, name: str, files: Files) -> None:
        with self.lock:
            record = self.model(model_id, even_deleted=True)
            self.models.save(replace(record, exports=record.exports | {name: files}))

    def deleted_usage(self) -> DeletedUsage:
        return self.store.read_json(f"{self.folder}/{_USAGE}", DeletedUsage) or DeletedUsage()

    def add_deleted_usage(self, job_id: str, slot_seconds: float, rows: int, days: dict[str, float]) -> None:
        with self.lock:
            if (so_far := self.deleted_usage()).last_job != job_id:
                days = added_by_day(so_far.slot_days, days)
                total = DeletedUsage(so_far.slot_seconds + slot_seconds, so_far.rows + rows, job_id, days)
                self.store.write_json(f"{self.folder}/{_USAGE}", total, durable=True)

    def share_model(self, model_id: str, tenant: str, *, withdraw: bool) -> ModelRecord:
        with self.lock:
            record = self.model(model_id)
            record.require_weights("shared")
            if not record.name:
                raise PlanError(
                    "Only a stored model can be shared. Others can call loom.pretrained themselves."
                )
            readers = set(record.shared_with) - {tenant} if withdraw else {*record.shared_with, tenant}
            record = replace(record, shared_with=sorted(readers))
            self.models.save(record)
            return record

    def storage(self) -> Storage:
        """What the owner's jobs, models and uploads hold. Deleting one frees its share at once."""
        jobs = self.jobs.readable()
        storage = of_models(self.folder, jobs, self.models.readable(), self.hub.readable())
        data, work = job_folders(jobs)
        present = {name: work.get(name, math.inf) for name in self.store.list(f"{self.folder}/{WORK}")}
        for kind, size in (
            ("job data", self._sizes[SNAPSHOTS].total(data)),
            ("checkpoints and working files", self._sizes[WORK].total(present)),
            ("unfinished uploads", self.bytes_in(f"{self.folder}/{UPLOADS}")),
            ("evaluation results", self.bytes_in(f"{self.folder}/{RESULTS}")),
        ):
            if size:
                storage.parts.add(kind=kind, size_bytes=size)
        storage.parts.sort(key=lambda part: (-part.size_bytes, part.kind, part.name))
        return storage

    def stored_bytes(self) -> int:
        return sum(part.size_bytes for part in self.storage().parts)

    def bytes_in(self, folder: str) -> int:
        return sum(entry.size or 0 for entry in self.store.list(folder, recursive=True).values())

    def describe(self, record: ModelRecord) -> ModelInfo:
        model_spec = record.model_spec
        task = model_spec.plan(self.store)
        return ModelInfo(
            id=record.id,
            name=record.name,
            version=record.version,
            task=model_spec.task,
            base_model=record.base_model,
            created_at=record.created_at,
            job_id=record.job_id,
            metrics={name: float(value) for name, value in record.metrics.items()},
            input_columns=task.input_columns().values(),
            size_bytes=sum(file.size for file in model_spec.files.values()),
            has_adapter=task.folder.has_adapter,
            labels=json.dumps(model_spec.labels.values) if model_spec.labels else "",
            provenance=record.provenance,
            owner=self.owner,
            shared_with=record.shared_with,
            aliases=sorted(each.alias for each in self.aliases.by("model_id").get(record.id, ())),
        )


class Namespaces:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._by_folder: dict[str, Namespace] = {}
        self._lock = threading.Lock()

    def of(self, owner: str) -> Namespace:
        namespace = self._at(owner_folder(owner))
        namespace.owner = owner
        return namespace

    def find(self, owner: str) -> Namespace | None:
        """For a name that a client gave, which must make nothing."""
        namespace = self._by_folder.get(owner_folder(owner))
        if namespace:
            namespace.owner = owner
        return namespace

    def loaded(self) -> list[Namespace]:
        """All that hold anything, since each was read when the server started."""
        with self._lock:
            return list(self._by_folder.values())

    def every(self) -> list[Namespace]:
        return [self._at(f"{OWNERS}/{name}") for name in self._store.list(OWNERS)]

    def _at(self, folder: str) -> Namespace:
        with self._lock:
            if folder not in self._by_folder:
                self._by_folder[folder] = Namespace(self._store, folder)
            return self._by_folder[folder]
