"""One owner's part of the store. Every id that a client sends is looked up here, never made into a path."""

from __future__ import annotations

import json
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from sparkloom_protos.errors import NotFoundError, suggest
from sparkloom_protos.v1.models_pb2 import ModelInfo
from sparkloom_server.coordinator.records import HubRecord, JobRecord, ModelRecord, Records
from sparkloom_server.store.layout import OWNERS, owner_folder
from sparkloom_server.store.store import Store

FILES, SNAPSHOTS, UPLOADS, WORK = "files", "snapshots", "uploads", "work"


class Space:
    def __init__(self, store: Store, folder: str) -> None:
        self.store = store
        self.folder = folder
        self.jobs = Records(store, f"{folder}/jobs", JobRecord)
        self.models = Records(store, f"{folder}/models", ModelRecord)
        self.hub = Records(store, f"{folder}/hub", HubRecord)
        # Calls under way, whose files no record may name yet.
        self.writers = 0
        self.lock = threading.RLock()

    def new_folder(self, kind: str) -> str:
        return f"{self.folder}/{kind}/{uuid.uuid4().hex}"

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Keeps the collector from taking files that are not yet committed for garbage."""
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
            raise NotFoundError("There is no such model. loom.models() lists yours.")
        # A handle, and a DataFrame built on one, work for as long as the files are kept.
        if record.deleted_at and not (even_deleted and record.blueprint.files):
            raise NotFoundError(f"The model {record.name}:{record.version} has been deleted.")
        return record

    def named_models(self) -> list[ModelRecord]:
        named = (record for record in self.models.every() if record.name and not record.deleted_at)
        return sorted(named, key=lambda record: (record.name, record.version))

    def model_by_name(self, name: str, version: int | None) -> ModelRecord:
        named = self.named_models()
        versions = {record.version: record for record in named if record.name == name}
        if not versions:
            raise NotFoundError(
                f"You have no model named {name!r}. {suggest(name, (each.name for each in named))}"
            )
        if version is not None and version not in versions:
            raise NotFoundError(f"{name!r} has no version {version}; it has {', '.join(map(str, versions))}.")
        return versions[max(versions) if version is None else version]

    def publish(self, record: ModelRecord) -> ModelRecord:
        """Gives the record the next version of its name. Publishing an id again changes nothing."""
        with self.lock:
            if existing := self.models.get(record.id):
                return existing
            taken = [each.version for each in self.models.every() if each.name == record.name]
            record = replace(record, version=max(taken, default=0) + 1)
            self.models.save(record)
            return record

    def delete_model(self, model_id: str) -> None:
        with self.lock:
            self.models.save(replace(self.model(model_id), deleted_at=time.time()))

    def describe(self, record: ModelRecord) -> ModelInfo:
        blueprint = record.blueprint
        task = blueprint.plan(self.store)
        return ModelInfo(
            id=record.id,
            name=record.name,
            version=record.version,
            task=blueprint.task,
            base_model=record.base_model,
            created_at=record.created_at,
            job_id=record.job_id,
            metrics={name: float(value) for name, value in record.metrics.items()},
            input_columns=task.input_columns().values(),
            size_bytes=sum(file.size for file in blueprint.files.values()),
            has_adapter=task.folder.has_adapter,
            labels=json.dumps(blueprint.labels.values) if blueprint.labels else "",
        )


class Spaces:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._by_folder: dict[str, Space] = {}
        self._lock = threading.Lock()

    def of(self, owner: str) -> Space:
        return self._at(owner_folder(owner))

    def every(self) -> list[Space]:
        return [self._at(f"{OWNERS}/{name}") for name in self._store.list(OWNERS)]

    def _at(self, folder: str) -> Space:
        with self._lock:
            if folder not in self._by_folder:
                self._by_folder[folder] = Space(self._store, folder)
            return self._by_folder[folder]
