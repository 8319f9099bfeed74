"""Uploads and downloads model folders in chunks, and verifies each file's checksum."""

from __future__ import annotations

import hashlib
import json
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import urlsplit
from urllib.request import url2pathname

from sparkloom.display.progress import progress_bar
from sparkloom.transport.link import Link
from sparkloom_protos.errors import CorruptFileError, DataError, PlanError, UnreachableError
from sparkloom_protos.model_files import select_model_files
from sparkloom_protos.rules import CHUNK_BYTES, TASK_FILE
from sparkloom_protos.v1 import models_pb2

# Marks a folder as an earlier download, which a new download may replace.
_CHECKSUMS = ".sparkloom-download.json"
_CARD = "README.md"
# One slash is enough, since `Path` joins several. One letter is a Windows drive.
_URI = re.compile(r"[A-Za-z][\w+.-]+:/")


def local_path(location: str | os.PathLike[str]) -> Path:
    text = os.fspath(location)
    if not _URI.match(text):
        return Path(text).expanduser()
    uri = urlsplit(text, allow_fragments=False)
    if uri.scheme != "file" or uri.netloc not in ("", "localhost"):
        raise PlanError(f"{text!r} is not on this machine. Name a folder by its path, or as file:///path.")
    return Path(url2pathname(uri.path + (f"?{uri.query}" if uri.query else "")))


def upload(
    link: Link, folder: str | os.PathLike[str], request: models_pb2.FinishUpload, *, progress: bool
) -> models_pb2.ModelInfo:
    root = local_path(folder)
    if not root.is_dir():
        raise PlanError(f"{root} is not a folder on this machine.")
    names = select_model_files(_names_in(root), lambda name: (root / name).read_bytes())
    # The same files get the same id, so that an interrupted upload finds its chunks again.
    stamps = [(name, (stat := (root / name).stat()).st_size, stat.st_mtime_ns) for name in names]
    fingerprint = hashlib.sha256(repr((str(root.resolve()), request.name, stamps)).encode()).hexdigest()[:32]
    send = partial(_send, link, root, names, request, progress)
    # It starts afresh if the chunks have changed or gone meanwhile.
    with suppress(DataError):
        arrived = link.query(upload={"upload_id": fingerprint}).chunks.chunks
        request.upload_id, request.model_id = fingerprint, uuid.uuid4().hex
        return send({(chunk.file, chunk.offset) for chunk in arrived})
    request.ClearField("model_id")
    request.upload_id = uuid.uuid4().hex
    return send(set())


def _send(
    link: Link,
    root: Path,
    names: list[str],
    request: models_pb2.FinishUpload,
    progress: bool,
    arrived: set[tuple[int, int]],
) -> models_pb2.ModelInfo:
    del request.files[:]
    total = sum((root / name).stat().st_size for name in names)
    with _byte_bar(request.name, total, progress) as bar:
        for number, name in enumerate(names):
            digest, offset = hashlib.sha256(), 0
            for data in _chunks(root / name):
                if (number, offset) not in arrived:
                    place = {"upload_id": request.upload_id, "file": number, "offset": offset}
                    link.command(upload_chunk={**place, "data": data, "total_bytes": total})
                digest.update(data)
                offset += len(data)
                bar.update(len(data))
            request.files.add(name=name, size_bytes=offset, sha256=digest.hexdigest())
    return link.command(finish_upload=request, shown=progress).model


def download(
    link: Link, request: models_pb2.ExportModel, folder: str | os.PathLike[str], *, progress: bool, card: str
) -> Path:
    """The folder appears whole or not at all. An interrupted download goes on where it stopped."""
    target = local_path(folder).resolve()
    try:
        _require_replaceable(target)
        listing = link.command(export_model=request, shown=progress).files
        files = listing.files
        target.parent.mkdir(parents=True, exist_ok=True)
        with _scratch(target) as scratch:
            # By content, so that nothing is kept of another model that was on its way to this folder.
            draft = (
                scratch
                / hashlib.sha256(repr([(each.name, each.sha256) for each in files]).encode()).hexdigest()[:16]
            )
            with _byte_bar(target.name, sum(file.size_bytes for file in files), progress) as bar:
                for file in files:
                    _fetch(link, request.model, file, draft, bar)
            checksums = {file.name: file.sha256 for file in files}
            for name, text in ((_CARD, card), (TASK_FILE, listing.saved_task)):
                if text:
                    (draft / name).write_text(text, encoding="utf-8")
                    checksums[name] = _sha256(draft / name)
            (draft / _CHECKSUMS).write_text(json.dumps(checksums))
            _move_into(draft, target)
    except OSError as error:
        if error.errno is None:
            raise
        raise DataError(f"Cannot write the model to {target}: {error.strerror}.") from None
    return target


@contextmanager
def _scratch(target: Path) -> Iterator[Path]:
    """A hidden folder beside the target. It stays only after an interruption."""
    folder = target.with_name(f".sparkloom-{target.name[:50]}.partial")
    folder.mkdir(exist_ok=True)
    try:
        yield folder
    except Exception as error:
        if not isinstance(error, UnreachableError):
            shutil.rmtree(folder, ignore_errors=True)
        raise
    shutil.rmtree(folder)


def _require_replaceable(target: Path) -> None:
    if not target.exists():
        return
    try:
        known = json.loads((target / _CHECKSUMS).read_text())
    except (OSError, ValueError):
        known = {}
    names = set(_names_in(target)) - {_CHECKSUMS}
    if not target.is_dir() or any(
        name not in known or known[name] != _sha256(target / name) for name in names
    ):
        raise PlanError(f"{target} holds files that are not from a download. Name a new or empty folder.")


def _move_into(draft: Path, target: Path) -> None:
    if not target.exists():
        draft.rename(target)
        return
    # The folder itself stays, since it may be a mount point or a shell's working folder.
    for old in target.iterdir():
        shutil.move(old, draft.parent / f"old-{old.name}")
    for new in draft.iterdir():
        shutil.move(new, target / new.name)


def _fetch(link: Link, model: models_pb2.ModelRef, file: models_pb2.FileInfo, folder: Path, bar: Any) -> None:
    path = (folder / PurePosixPath(file.name)).resolve()
    if not path.is_relative_to(folder):
        raise CorruptFileError(f"The server named a file outside the model's folder: {file.name!r}.")
    path.parent.mkdir(parents=True, exist_ok=True)
    digest = hashlib.sha256()
    with path.open("a+b") as stream:
        stream.seek(0)
        while data := stream.read(CHUNK_BYTES):
            digest.update(data)
            bar.update(len(data))
        for offset in range(kept := stream.tell(), file.size_bytes, CHUNK_BYTES):
            data = link.query(read_file={"model": model, "sha256": file.sha256, "offset": offset}).chunk
            stream.write(data)
            digest.update(data)
            bar.update(len(data))
    if digest.hexdigest() != file.sha256 and kept:
        # The part from before may be what is wrong, as after a power cut.
        bar.update(-path.stat().st_size)
        path.unlink()
        _fetch(link, model, file, folder, bar)
    elif digest.hexdigest() != file.sha256:
        raise CorruptFileError(
            f"{file.name} fails its checksum, so nothing was written. The store may be corrupt."
        )


def _names_in(folder: Path) -> Iterator[str]:
    return (file.relative_to(folder).as_posix() for file in folder.rglob("*") if not file.is_dir())


def _chunks(file: Path) -> Iterator[bytes]:
    with file.open("rb") as stream:
        while data := stream.read(CHUNK_BYTES):
            yield data


def _sha256(file: Path) -> str:
    digest = hashlib.sha256()
    for data in _chunks(file):
        digest.update(data)
    return digest.hexdigest()


def _byte_bar(name: str, total: int, shown: bool) -> Any:
    return progress_bar(name, shown=shown, total=total, unit="B", unit_scale=True, delay=0.5)
