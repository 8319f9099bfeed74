"""Moving a model's folder between the store and a host's disk, through a bounded cache."""

from __future__ import annotations

import hashlib
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock

from sparkloom_protos.errors import StoreError
from sparkloom_protos.rules import CHUNK_BYTES
from sparkloom_server.store.store import Files, Store

_DEFAULT_LIMIT_GB = 20
# A folder used this lately may still be being read by another process.
_IN_USE_SECONDS = 600


def cache_root() -> Path:
    chosen = os.environ.get("SPARKLOOM_CACHE")
    root = Path(chosen or Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "sparkloom")
    try:
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError:
        if chosen:
            raise
        # Containers often have no home to write in; their working folder is their own.
        root = Path.cwd() / "sparkloom-cache"
        root.mkdir(mode=0o700, exist_ok=True)
    return root


def put_folder(store: Store, source: Path, target: str) -> Files:
    files = (file for file in sorted(source.rglob("*")) if file.is_file())
    stored = {file.relative_to(source).as_posix(): store.put(target, file_chunks(file)) for file in files}
    # The checkpoints that could make these again are deleted next.
    for path in [*(file.path for file in stored.values()), *([target] if stored else [])]:
        store.make_durable(path)
    return stored


def file_chunks(file: Path) -> Iterator[bytes]:
    with file.open("rb") as stream:
        while chunk := stream.read(CHUNK_BYTES):
            yield chunk


def cached_folder(store: Store, files: Files) -> Path:
    """The files on this host's disk, fetched and checked once for all its workers."""
    content = repr(sorted((name, file.sha256) for name, file in files.items()))
    models = cache_root() / "models"
    folder = models / hashlib.sha256(content.encode()).hexdigest()[:32]
    if not folder.is_dir():
        models.mkdir(exist_ok=True)
        with FileLock(models / ".lock"):
            if not folder.is_dir():
                _make_room(models, sum(file.size for file in files.values()))
                _fetch(store, files, folder)
    folder.touch()
    return folder


def _fetch(store: Store, files: Files, folder: Path) -> None:
    draft = Path(tempfile.mkdtemp(prefix="draft-", dir=folder.parent))
    try:
        for name, file in files.items():
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            with (draft / name).open("wb") as target:
                target.writelines(store.stream(file))
        draft.rename(folder)
    except StoreError:
        raise
    except OSError as error:
        raise StoreError(
            f"An executor cannot write its model cache {folder.parent}: {error.strerror}. Make room, or "
            "move it with spark.executorEnv.SPARKLOOM_CACHE."
        ) from None
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _make_room(models: Path, needed: int) -> None:
    # The caller holds the lock, so any draft was left by a killed worker.
    for draft in models.glob("draft-*"):
        shutil.rmtree(draft, ignore_errors=True)
    limit = float(os.environ.get("SPARKLOOM_CACHE_GB", _DEFAULT_LIMIT_GB)) * 1e9
    folders = sorted(
        (entry for entry in models.iterdir() if entry.is_dir()), key=lambda entry: entry.stat().st_mtime
    )
    sizes = [sum(file.stat().st_size for file in folder.rglob("*")) for folder in folders]
    excess = sum(sizes) + needed - limit
    for folder, size in zip(folders, sizes, strict=True):
        if excess <= 0 or time.time() - folder.stat().st_mtime < _IN_USE_SECONDS:
            return
        # Renamed first, so that a kill halfway cannot leave a part that passes for the whole.
        shutil.rmtree(folder.rename(models / f"draft-{folder.name}"), ignore_errors=True)
        excess -= size
