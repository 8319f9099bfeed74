"""Removing what nothing needs any more. docs/store.md states how long each thing is kept."""

from __future__ import annotations

import logging
import posixpath
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from sparkloom_protos.errors import StoreError
from sparkloom_server.coordinator.context import Context
from sparkloom_server.coordinator.job import Job
from sparkloom_server.coordinator.space import FILES, SNAPSHOTS, UPLOADS, WORK, Space

log = logging.getLogger(__name__)

_ABANDONED_DRAFT_SECONDS = 60
# An upload is many calls, so only its age can tell that it was given up.
_ABANDONED_UPLOAD_SECONDS = 24 * 3600


def collect(context: Context, jobs: list[Job]) -> None:
    cutoff = time.time() - context.config.retention_hours * 3600
    for job in jobs:
        with _logging_failure():
            job.save_if_needed()
            _expire_job(job, cutoff)
    for space in context.spaces.every():
        with _logging_failure():
            _expire_models(space, cutoff)
            _sweep(space)
            for kind in ("jobs", "models", "hub", "history"):
                context.store.delete_drafts(f"{space.folder}/{kind}", _ABANDONED_DRAFT_SECONDS)
    context.store.delete_drafts("", _ABANDONED_DRAFT_SECONDS)


@contextmanager
def _logging_failure() -> Iterator[None]:
    """On a full disk a record cannot be rewritten, and that is when the rest must still be collected."""
    try:
        yield
    except StoreError as error:
        log.warning("Collecting old files: %s", error)


def _expire_job(job: Job, cutoff: float) -> None:
    with job.lock:
        record = job.record
        if record.finished_at and record.finished_at < cutoff and (record.snapshot or record.blueprint.files):
            job.update(
                snapshot=None, prepared=None, checkpoints=[], blueprint=replace(record.blueprint, files={})
            )


def _expire_models(space: Space, cutoff: float) -> None:
    with space.lock:
        for record in space.models.readable():
            if record.deleted_at and record.deleted_at < cutoff and record.blueprint.files:
                space.models.save(replace(record, blueprint=replace(record.blueprint, files={}), merged=None))


def _sweep(space: Space) -> None:
    """Deletes the folders that no record names. With any record unreadable, that cannot be known."""
    store = space.store
    present = [
        f"{space.folder}/{kind}/{name}"
        for kind in (FILES, SNAPSHOTS, WORK)
        for name in store.list(f"{space.folder}/{kind}")
    ]
    with space.lock:
        if space.writers or space.jobs.corrupt or space.models.corrupt or space.hub.corrupt:
            return
        needed = _needed(space)
    for folder in set(present) - needed:
        store.delete_folder(folder)
    for name in store.list(f"{space.folder}/{UPLOADS}"):
        folder = f"{space.folder}/{UPLOADS}/{name}"
        written = [entry.mtime_ns / 1e9 for entry in store.list(folder).values()]
        if written and max(written) < time.time() - _ABANDONED_UPLOAD_SECONDS:
            store.delete_folder(folder)


def _needed(space: Space) -> set[str]:
    jobs, models = space.jobs.readable(), space.models.readable()
    every_files = [
        *(record.blueprint.files for record in jobs),
        *(files for record in models for files in (record.blueprint.files, record.merged or {})),
        *(record.files for record in space.hub.readable()),
    ]
    return {
        *(posixpath.dirname(file.path) for files in every_files for file in files.values()),
        *(record.snapshot.folder for record in jobs if record.snapshot),
        *(f"{space.folder}/{WORK}/{record.id}" for record in jobs if record.prepared or not record.finished),
    }
