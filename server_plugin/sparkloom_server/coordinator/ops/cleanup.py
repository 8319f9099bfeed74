"""Removing what nothing needs any more. docs/store.md states how long each thing is kept."""

from __future__ import annotations

import logging
import posixpath
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import msgspec

from sparkloom_protos.errors import StoreError
from sparkloom_server.coordinator.jobs.job import Job
from sparkloom_server.coordinator.tenancy.job_parts import Scoring
from sparkloom_server.coordinator.tenancy.job_records import JobRecord, last_scorings
from sparkloom_server.coordinator.tenancy.namespace import (
    FILES,
    RESULTS,
    SNAPSHOTS,
    UPLOADS,
    WORK,
    Namespace,
    Namespaces,
)
from sparkloom_server.inference.metering.wire import HOSTS
from sparkloom_server.store.store import Store

log = logging.getLogger(__name__)

_RECORD_FOLDERS = ("jobs", "models", "hub", "history", "logs", "aliases", "functions", "receipts", RESULTS)
_ABANDONED_DRAFT_SECONDS = 60
# An upload is many calls, so only its age can tell that it was given up.
_ABANDONED_UPLOAD_SECONDS = 24 * 3600


def clean_up(store: Store, namespaces: Namespaces, retention_hours: float, jobs: list[Job]) -> None:
    cutoff = time.time() - retention_hours * 3600
    for job in jobs:
        with _logging_failure():
            job.save_if_needed()
            _expire_job(job, cutoff)
    with _logging_failure():
        _expire_failed_rows(jobs, cutoff)
    for namespace in namespaces.every():
        with _logging_failure():
            _expire_models(namespace, cutoff)
            _sweep(namespace)
            namespace.receipts.collect()
            for kind in _RECORD_FOLDERS:
                store.delete_drafts(f"{namespace.folder}/{kind}", _ABANDONED_DRAFT_SECONDS)
    for folder in ("", HOSTS):
        store.delete_drafts(folder, _ABANDONED_DRAFT_SECONDS)


@contextmanager
def _logging_failure() -> Iterator[None]:
    """On a full disk a record cannot be rewritten, and that is when the rest must still be collected."""
    try:
        yield
    except StoreError as error:
        log.warning("Could not delete old files: %s", error)


def _expire_job(job: Job, cutoff: float) -> None:
    with job.lock:
        record = job.record
        holds_files = any(part.snapshot or part.model_spec.files for part in record.parts)
        if record.finished_at and record.finished_at < cutoff and holds_files:
            job.log.erase()
            job.update(parts=[part.expired() for part in record.parts])


def _expire_failed_rows(jobs: list[Job], cutoff: float) -> None:
    """Those of an output's last jobs stay, for the next one."""
    by_owner: dict[str, list[JobRecord]] = {}
    for job in jobs:
        by_owner.setdefault(job.record.owner, []).append(job.record)
    lasts = (parts for records in by_owner.values() for parts in last_scorings(records).values())
    needed = {part.failures for parts in lasts for part in parts}
    for job in jobs:
        with job.lock:
            for part in job.record.parts_of(Scoring):
                if (
                    part.failures
                    and part.failures not in needed
                    and (job.record.finished_at or cutoff) < cutoff
                ):
                    job.update(msgspec.structs.replace(part, failures=""))


def _expire_models(namespace: Namespace, cutoff: float) -> None:
    with namespace.lock:
        for record in namespace.models.readable():
            if record.deleted_at and record.deleted_at < cutoff and record.model_spec.files:
                namespace.models.save(
                    msgspec.structs.replace(
                        record, model_spec=replace(record.model_spec, files={}), exports={}
                    )
                )


def _sweep(namespace: Namespace) -> None:
    """Deletes the folders that no record names. With any record unreadable, that cannot be known."""
    store = namespace.store
    present = [
        f"{namespace.folder}/{kind}/{name}"
        for kind in (FILES, SNAPSHOTS, WORK)
        for name in store.list(f"{namespace.folder}/{kind}")
    ]
    with namespace.lock:
        if namespace.writers or namespace.jobs.corrupt or namespace.models.corrupt or namespace.hub.corrupt:
            return
        needed = _needed(namespace)
    for folder in set(present) - needed:
        store.delete_folder(folder)
    for name in store.list(f"{namespace.folder}/{UPLOADS}"):
        folder = f"{namespace.folder}/{UPLOADS}/{name}"
        written = [entry.mtime_ns / 1e9 for entry in store.list(folder).values()]
        if written and max(written) < time.time() - _ABANDONED_UPLOAD_SECONDS:
            store.delete_folder(folder)


def _needed(namespace: Namespace) -> set[str]:
    jobs, models = namespace.jobs.readable(), namespace.models.readable()
    parts = [part for record in jobs for part in record.parts]
    every_files = [
        *(part.model_spec.files for part in parts),
        *(files for record in models for files in record.every_files),
        *(record.files for record in namespace.hub.readable()),
    ]
    return {
        *(posixpath.dirname(file.path) for files in every_files for file in files.values()),
        *(part.snapshot.folder for part in parts if part.snapshot),
        *(part.failures for part in parts if isinstance(part, Scoring)),
        *(namespace.work_folder(name) for record in jobs for name in record.work_folders),
    }
