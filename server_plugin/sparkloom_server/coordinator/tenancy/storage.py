"""What a tenant's bytes in the store are for."""

from __future__ import annotations

import math
import posixpath
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence

from sparkloom_protos.v1.models_pb2 import Storage, StoredPart
from sparkloom_server.coordinator.tenancy.job_parts import Scoring
from sparkloom_server.coordinator.tenancy.job_records import QUEUED, JobRecord
from sparkloom_server.coordinator.tenancy.records import HubRecord, ModelRecord
from sparkloom_server.store.store import Store, StoredFile

# Spark stops a cancelled job's workers some seconds late.
_SETTLE_SECONDS = 60
# For more folders than this, one listing of their parent takes the place of one for each.
_MOST_LISTINGS = 16
# From a path to its size, and the kind and name of the part that it is put down to.
_Claims = dict[str, tuple[int, tuple[str, str]]]


class FolderSizes:
    """The folders in one parent. Each is listed again only if a job may have changed it."""

    def __init__(self, store: Store, parent: str) -> None:
        self._store, self._parent = store, parent
        self._known: dict[tuple[str, float], int] = {}

    def total(self, changed_at: Mapping[str, float]) -> int:
        """Of the folders with these names. One that may be changing has the time infinity."""
        known, sizes = self._known, Counter[str]()
        unknown = [name for name, at in changed_at.items() if (name, at) not in known]
        for start in [""] if len(unknown) > _MOST_LISTINGS else unknown:
            for path, entry in self._store.list(f"{self._parent}/{start}", recursive=True).items():
                sizes[start or path.partition("/")[0]] += entry.size or 0
        found = {(name, at): known.get((name, at), sizes[name]) for name, at in changed_at.items()}
        self._known = {(name, at): size for (name, at), size in found.items() if at < math.inf}
        return sum(found.values())


def job_folders(jobs: Iterable[JobRecord]) -> tuple[dict[str, float], dict[str, float]]:
    """The names of the jobs' folders of data and of work, each with when it last changed."""
    data, work, settled = dict[str, float](), dict[str, float](), time.time() - _SETTLE_SECONDS
    for job in jobs:
        at = job.in_line_since if job.status == QUEUED else job.finished_at or math.inf
        at = at if at < settled else math.inf
        for part in job.parts:
            work[part.id] = at
            for folder in (
                part.snapshot and part.snapshot.folder,
                isinstance(part, Scoring) and part.failures,
            ):
                if folder:
                    name = posixpath.basename(folder)
                    data[name] = max(at, data.get(name, 0))
    return data, work


def of_models(
    folder: str, jobs: Sequence[JobRecord], models: Sequence[ModelRecord], hub: Sequence[HubRecord]
) -> Storage:
    """The files that records name. One that several use is put down to its hub copy, or else to the first."""
    copies = {file.path: f"{each.repository}@{each.commit}" for each in hub for file in each.files.values()}
    parts = [part for job in jobs for part in job.parts if part.model_spec.files]
    live = [each for each in models if not each.deleted_at]
    deleted = [each for each in models if each.deleted_at and each.model_spec.files]
    imported = [each for each in live if not each.name]
    counted: _Claims = {}
    uncounted: _Claims = {}

    def claim(claims: _Claims, files: Iterable[StoredFile], kind: str, name: str = "") -> None:
        for file in files:
            # A job may score with files that another tenant shares.
            if file.path not in counted and (claims is counted or file.path.startswith(f"{folder}/")):
                use = ("hub copy", copies[file.path]) if file.path in copies else (kind, name)
                claims.setdefault(file.path, (file.size, use))

    claim(counted, _own_files(each for each in live if each.name), "stored versions")
    for model in imported:
        claim(counted, _own_files([model]), "imported model", model.base_model)
    claim(counted, _exports(live), "exports")
    claim(counted, (file for part in parts for file in part.charged_files.values()), "base models of jobs")
    claim(uncounted, (file for each in hub for file in each.files.values()), "hub copy")
    of_jobs = (file for part in parts for file in part.model_spec.files.values())
    claim(uncounted, (*_own_files(deleted), *_exports(deleted), *of_jobs), "deleted models")

    storage = Storage(parts=_added_up(counted), uncounted=_added_up(uncounted))
    for part in storage.parts:
        part.imported.extend(each.id for each in imported if part.name and each.base_model == part.name)
    return storage


def _own_files(models: Iterable[ModelRecord]) -> Iterator[StoredFile]:
    for model in models:
        yield from model.model_spec.files.values()
        yield from filter(None, (model.seen_rows, model.examples))


def _exports(models: Iterable[ModelRecord]) -> Iterator[StoredFile]:
    return (file for model in models for files in model.exports.values() for file in files.values())


def _added_up(claims: _Claims) -> list[StoredPart]:
    sizes = Counter[tuple[str, str]]()
    for size, use in claims.values():
        sizes[use] += size
    return [StoredPart(kind=kind, name=name, size_bytes=size) for (kind, name), size in sizes.most_common()]
