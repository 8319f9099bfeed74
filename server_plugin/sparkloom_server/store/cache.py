"""The models that a host keeps on its own disk, within a limit, for all its workers."""

from __future__ import annotations

import hashlib
import os
import re
import shutil
import time
from contextlib import suppress
from pathlib import Path

import psutil

from sparkloom_protos.errors import CorruptFileError, StoreError
from sparkloom_protos.model_files import PROBE_FILE
from sparkloom_protos.rules import CHUNK_BYTES
from sparkloom_server.store.layout import OWNERS
from sparkloom_server.store.locks import locked
from sparkloom_server.store.progress import Progress, doing
from sparkloom_server.store.store import Files, Store, StoredFile

_DEFAULT_LIMIT_GB = 20
# A folder used this lately may still be being read by another process.
_IN_USE_SECONDS = 600
# Beside each folder, how its files stood when their checksums were last found right.
_CHECKED = ".checked"
_WEIGHTS, _NAMESPACE = re.compile(r"[^/]+\.(safetensors|bin)"), re.compile(f"({OWNERS}/[^/]+)?")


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


def weights_among(files: Files) -> Files:
    """Those that a base has in common with its adapters."""
    return {name: file for name, file in files.items() if _WEIGHTS.fullmatch(name) and name != PROBE_FILE}


def cached_folder(store: Store, files: Files) -> Path:
    """The files on this host's disk. If they are missing or damaged, they are fetched from the store."""
    # The weights have a folder of their own, to which each model that has them links.
    weights = weights_among(files) if weights_among(files) != files else {}
    home = cached_folder(store, weights) if weights else Path()
    links = {name: Path(home.name, name) for name in weights}
    own = {name: file for name, file in files.items() if name not in links}
    content = repr(sorted((name, file.sha256, _who_may_share(file)) for name, file in files.items()))
    models = cache_root() / "models"
    folder = models / hashlib.sha256(content.encode()).hexdigest()[:32]
    if not _is_untouched(folder, files):
        models.mkdir(exist_ok=True)
        with locked(models / ".lock"):
            if not _is_untouched(folder, files):
                if not (_is_intact(folder, own) and all(_links(folder, name, home) for name in links)):
                    _remove(folder)
                    _make_room(models, sum(file.size for file in own.values()), _draft_of(folder))
                    _fetch(store, own, links, folder)
                # Without room for this, the next use only has to check again.
                with suppress(OSError):
                    folder.with_suffix(_CHECKED).write_text(_stamp(folder, files))
    folder.touch()
    return folder


def cached_version(store: Store, files: Files) -> str:
    """Changes when the cached files do. A loaded model maps them into memory, and is damaged with them."""
    return _stamp(cached_folder(store, files), files)


def _who_may_share(file: StoredFile) -> object:
    """A tenant that found its private file already here would learn that another has the same."""
    return file.is_public is True or _NAMESPACE.findall(file.path)[0]


def _stamp(folder: Path, files: Files) -> str:
    """Any write changes it. So does a reboot, since a power cut can leave a file full of zeros."""
    found = [(folder / name).stat() for name in sorted(files)]
    return repr(
        [round(psutil.boot_time(), -1), *((each.st_ino, each.st_size, each.st_ctime_ns) for each in found)]
    )


def _is_untouched(folder: Path, files: Files) -> bool:
    with suppress(OSError):
        return folder.is_dir() and folder.with_suffix(_CHECKED).read_bytes() == _stamp(folder, files).encode()
    return False


def _is_intact(folder: Path, files: Files) -> bool:
    with suppress(OSError):
        return folder.is_dir() and all(_sha256(folder / name) == file.sha256 for name, file in files.items())
    return False


def _links(folder: Path, name: str, home: Path) -> bool:
    return (folder / name).resolve() == (home / name).resolve()


def _sha256(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def _remove(folder: Path) -> None:
    folder.with_suffix(_CHECKED).unlink(missing_ok=True)
    shutil.rmtree(folder, ignore_errors=True)


def _draft_of(folder: Path) -> Path:
    return folder.with_name(f"draft-{folder.name}")


def _fetch(store: Store, files: Files, links: dict[str, Path], folder: Path) -> None:
    """What a killed worker or a failing store left in the draft is not fetched again."""
    draft = _draft_of(folder)
    try:
        draft.mkdir(mode=0o700, exist_ok=True)
        with doing("fetching the model", sum(file.size for file in files.values())) as progress:
            for name, file in files.items():
                (draft / name).parent.mkdir(parents=True, exist_ok=True)
                if not _complete(store, file, draft / name, progress):
                    with (draft / name).open("wb") as target:
                        target.writelines(progress.counted(store.stream(file)))
        for name, path in links.items():
            (draft / name).unlink(missing_ok=True)
            (draft / name).symlink_to(".." / path)
        draft.rename(folder)
    except CorruptFileError:
        shutil.rmtree(draft, ignore_errors=True)
        raise
    except StoreError:
        raise
    except OSError as error:
        shutil.rmtree(draft, ignore_errors=True)
        raise StoreError(
            f"An executor cannot write its model cache {folder.parent}: {error.strerror}. Make room, or "
            "move it with spark.executorEnv.SPARKLOOM_CACHE."
        ) from None


def _complete(store: Store, file: StoredFile, begun: Path, progress: Progress) -> bool:
    """Adds the rest to a file that was begun, and returns whether it is now right."""
    if not begun.exists():
        return False
    with begun.open("ab") as target:
        progress.done_bytes += (start := target.tell())
        rest = (store.read_chunk(file, offset) for offset in range(start, file.size, CHUNK_BYTES))
        target.writelines(progress.counted(rest))
    return _sha256(begun) == file.sha256


def _make_room(models: Path, needed: int, own_draft: Path) -> None:
    # The caller holds the lock, so any other draft was left by a killed worker.
    for draft in set(models.glob("draft-*")) - {own_draft}:
        shutil.rmtree(draft, ignore_errors=True)
    limit = float(os.environ.get("SPARKLOOM_CACHE_GB", _DEFAULT_LIMIT_GB)) * 1e9
    folders = sorted(
        (entry for entry in models.iterdir() if entry.is_dir() and entry != own_draft),
        key=lambda entry: entry.stat().st_mtime,
    )
    sizes = [sum(file.lstat().st_size for file in folder.rglob("*")) for folder in folders]
    excess = sum(sizes) + needed - limit
    for folder, size in zip(folders, sizes, strict=True):
        if excess <= 0 or time.time() - folder.stat().st_mtime < _IN_USE_SECONDS:
            return
        _remove(folder)
        excess -= size
