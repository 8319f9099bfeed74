"""The step that migrates a store as a server opens it.

format.json changes first, and lists the records that are still to do. So an older server refuses the store
from then on, and after a crash the next server goes on with that list. Each record is replaced in one write.
"""

from __future__ import annotations

import io
import json
import logging
import math
import tarfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from sparkloom_protos.errors import CorruptFileError, StoreError
from sparkloom_server.coordinator.migration import records
from sparkloom_server.coordinator.migration.records import Json
from sparkloom_server.coordinator.tenancy.job_records import ScoringJob, TrainingJob
from sparkloom_server.coordinator.tenancy.records import AliasRecord, FunctionRecord, ModelRecord
from sparkloom_server.store import codec
from sparkloom_server.store.layout import FORMAT_FILE, FORMAT_VERSION, MODELS, OWNERS, Format, open_format
from sparkloom_server.store.store import Store

log = logging.getLogger(__name__)

BACKUP = "format-1.tar.gz"
# By folder: the type of its records, and what makes one current. That changes nothing a second time.
_KINDS: dict[str, tuple[Any, Callable[[Store, str, Json], Json]]] = {
    "jobs": (TrainingJob | ScoringJob, records.job),
    MODELS: (ModelRecord, records.model),
    "aliases": (AliasRecord, records.alias),
    "functions": (FunctionRecord, records.function),
}
# On an object store, nearly all of a record's time is spent waiting.
_THREADS = 32


def open_store(store: Store) -> Format:
    """Only for the holder of the lease. A record that cannot be migrated is tried again at each opening."""
    found = open_format(store)
    is_old = found.format_version < FORMAT_VERSION
    if not (is_old or found.unmigrated):
        return found
    with ThreadPoolExecutor(_THREADS) as pool:
        paths = _record_paths(store, pool) if is_old else found.unmigrated
        log.info("Migrating %d record(s) of the store to format %d", len(paths), FORMAT_VERSION)
        stored = {
            path: data
            for path, data in zip(paths, pool.map(store.read, paths), strict=True)
            if data is not None
        }
        if is_old:
            store.write(
                BACKUP, _backup({FORMAT_FILE: store.read(FORMAT_FILE) or b"", **stored}), durable=True
            )
            store.write_json(FORMAT_FILE, Format(FORMAT_VERSION, found.store_id, paths), durable=True)
        done = pool.map(partial(_migrate, store), stored, stored.values())
        left = [path for path, is_done in zip(stored, done, strict=True) if not is_done]
    found = replace(found, format_version=FORMAT_VERSION, unmigrated=left)
    store.write_json(FORMAT_FILE, found, durable=True)
    return found


def _record_paths(store: Store, pool: ThreadPoolExecutor) -> list[str]:
    def paths_in(folder: str) -> list[str]:
        # An earlier coordinator that only stalled could still move one into place.
        store.delete_drafts(folder, -math.inf)
        return [f"{folder}/{name}" for name in store.list(folder)]

    folders = [f"{OWNERS}/{owner}/{kind}" for owner in store.list(OWNERS) for kind in _KINDS]
    return sorted(path for paths in pool.map(paths_in, folders) for path in paths)


def _backup(files: dict[str, bytes]) -> bytes:
    """Clean-up will remove the models' old copies, so a server that is given these must make them again."""
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w:gz", compresslevel=1) as archive:
        for path, data in files.items():
            if f"/{MODELS}/" in path:
                with suppress(ValueError, TypeError):
                    data = codec.encode(json.loads(data) | {"merged": None, "exports": {}})
            (member := tarfile.TarInfo(path)).size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return buffer.getvalue()


def _migrate(store: Store, path: str, data: bytes) -> bool:
    owner_folder, kind, _ = path.rsplit("/", 2)
    record_type, make_current = _KINDS[kind]
    try:
        current = codec.encode(make_current(store, owner_folder, json.loads(data)))
        record = codec.decode(current, record_type)
    except Exception as error:  # A damaged record can fail in any way.
        if isinstance(error, StoreError) and not isinstance(error, CorruptFileError):
            raise
        log.error("Cannot migrate %s in the store, so it stays as it is: %r", path, error)
        return False
    if current != data:
        store.write_json(path, record, durable=True)
    return True
