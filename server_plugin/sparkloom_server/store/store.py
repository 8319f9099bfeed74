"""Reading and writing files under one URI, on a local disk, S3, GCS, Azure or HDFS."""

from __future__ import annotations

import errno
import hashlib
import os
import posixpath
import time
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from typing import Any
from urllib.parse import quote, urlsplit

import msgspec
import pyarrow as pa
from pyarrow import fs

from sparkloom_protos.errors import CorruptFileError, StoreError
from sparkloom_protos.rules import CHUNK_BYTES
from sparkloom_server.store import codec, pacing
from sparkloom_server.store.uris import AZURE_SCHEMES, normalise_uri, without_options

_DRAFT = ".draft-"
_ASIDE = ".aside-"
_REREAD_SECONDS = (0, 0, 0.01, 0.02, 0.05, 0.1, 0.2, 0.4, 0.8)


@dataclass(frozen=True)
class StoredFile:
    """A file that is written once, and checked whenever it is read."""

    path: str
    size: int
    sha256: str
    # Whether any tenant could have it too: the hub gave it without a token. If not, records leave this out.
    is_public: bool | msgspec.UnsetType = msgspec.UNSET


# A model's folder: from each file's name in it to where the file is stored.
Files = dict[str, StoredFile]


def are_public(files: Files) -> bool:
    return all(file.is_public is True for file in files.values())


@cache
def _open(uri: str) -> tuple[fs.FileSystem, str]:
    try:
        if urlsplit(uri).scheme in AZURE_SCHEMES:
            filesystem, root = _on_azure(uri)
        else:
            filesystem, root = fs.FileSystem.from_uri(_with_single_puts(uri))
    except (OSError, pa.ArrowException) as error:
        raise StoreError(without_options(f"Cannot open {uri}: {error}")) from None
    return filesystem, root.rstrip("/")


def _on_azure(uri: str) -> tuple[fs.FileSystem, str]:
    try:
        from sparkloom_server.store.azure_blobs import open_container
    except ModuleNotFoundError as error:
        raise OSError(f"{error}. Install sparkloom[azure] on every host.") from None
    return open_container(uri)


def _with_single_puts(uri: str) -> str:
    """Or else each small file is a multipart upload of three requests."""
    if not uri.startswith("s3://") or "allow_delayed_open" in uri or int(pa.__version__.split(".")[0]) < 21:
        return uri
    return f"{uri}{'&' if '?' in uri else '?'}allow_delayed_open=true"


class Store:
    """Paths are relative, with forward slashes. Pickles as its URI, so executors open it anew."""

    def __init__(self, uri: str) -> None:
        self.uri = normalise_uri(uri)

    @property
    def shown(self) -> str:
        """For messages, which tenants read too."""
        return without_options(self.uri)

    @property
    def is_local(self) -> bool:
        return self.uri.startswith("file:")

    def within(self, folder: str) -> Store:
        parts = urlsplit(self.uri)
        return Store(parts._replace(path=f"{parts.path.rstrip('/')}/{quote(folder)}").geturl())

    def write(self, path: str, data: bytes, *, durable: bool = False) -> None:
        """Readers see the old content or the new, never a part. A failed write leaves the old."""
        if not self._has_folders:
            if self._filesystem.type_name == "gcs":
                pacing.wait_for_turn(self._full(path))
            self._before_change(durable)
            self.write_new(path, [data])
            return
        draft = posixpath.join(posixpath.dirname(path), f"{_DRAFT}{uuid.uuid4().hex}")
        self._write(draft, [data], path)
        if durable:
            self.make_durable(draft)
        self._before_change(durable)
        with self._explained("write", path):
            self._replace(draft, path)
        if durable:
            self.make_durable(posixpath.dirname(path))

    def write_new(self, path: str, chunks: Iterable[Any]) -> None:
        """For a file that nobody reads before they are told of it."""
        self._write(path, chunks, path)

    def make_durable(self, path: str) -> None:
        """Lets a file, or a folder's list of names, survive a power cut. Other stores do so unasked."""
        if self.is_local:
            with self._explained("write", path):
                descriptor = os.open(self._full(path), os.O_RDONLY)
                try:
                    os.fsync(descriptor)
                finally:
                    os.close(descriptor)

    def read(self, path: str) -> bytes | None:
        """None if there is no such file."""
        # The second look at the path is for a write that has ended meanwhile.
        places = (path, _aside(path), path) if self._replaces_in_two_steps else (path,)
        return next((data for data in map(self._read, places) if data is not None), None)

    def _read(self, path: str) -> bytes | None:
        with suppress(FileNotFoundError), self.opened(path) as source:
            return source.read()
        return None

    def read_into(self, path: str, target: memoryview) -> None:
        """Leaves `target` as it is if there is no such file."""
        with suppress(FileNotFoundError), self.opened(path) as source:
            source.readinto(target)

    def write_json(self, path: str, value: Any, *, durable: bool = False) -> None:
        self.write(path, codec.encode(value), durable=durable)

    def read_json(self, path: str, kind: Any) -> Any:
        # An object store is asked for the size and then for the content, and may be written between.
        pauses = [] if self._has_folders else list(_REREAD_SECONDS)
        while (data := self.read(path)) is not None:
            try:
                return codec.decode(data, kind)
            except ValueError as error:
                if not pauses:
                    raise CorruptFileError(
                        f"{path} in the store is corrupt ({error}). Restore or remove it."
                    ) from None
                time.sleep(pauses.pop(0))
        return None

    def put(self, folder: str, content: Any, suffix: str = "") -> StoredFile:
        """Stores a buffer, or an iterator of them, under a name that no other attempt can take."""
        path = f"{folder}/{uuid.uuid4().hex}{suffix}"
        digest, size = hashlib.sha256(), 0

        def counted() -> Iterator[Any]:
            nonlocal size
            for chunk in content if isinstance(content, Iterator) else [content]:
                digest.update(chunk)
                size += len(chunk)
                yield chunk

        self.write_new(path, counted())
        return StoredFile(path, size, digest.hexdigest())

    def copy(self, file: StoredFile, folder: str) -> StoredFile:
        copied = self.put(folder, self.stream(file))
        for path in (copied.path, folder):
            self.make_durable(path)
        return copied

    def get(self, file: StoredFile) -> bytes:
        data = self.read(file.path)
        if data is None or hashlib.sha256(data).hexdigest() != file.sha256:
            raise _corrupt(file)
        return data

    def stream(self, file: StoredFile) -> Iterator[bytes]:
        """Like `get`, in bounded memory. A wrong checksum raises after the last chunk."""
        digest = hashlib.sha256()
        with suppress(FileNotFoundError):
            for chunk in self.chunks(file.path):
                digest.update(chunk)
                yield chunk
        if digest.hexdigest() != file.sha256:
            raise _corrupt(file)

    def chunks(self, path: str) -> Iterator[bytes]:
        with (
            self._explained("read", path),
            self._filesystem.open_input_stream(self._full(path), compression=None) as stream,
        ):
            while chunk := stream.read(CHUNK_BYTES):
                yield chunk

    def read_chunk(self, file: StoredFile, offset: int) -> bytes:
        with suppress(FileNotFoundError), self.opened(file.path) as source:
            if source.size() == file.size:
                return source.read_at(CHUNK_BYTES, min(offset, file.size))
        raise _corrupt(file)

    def list(self, folder: str, *, recursive: bool = False) -> dict[str, fs.FileInfo]:
        """By path within the folder. Leaves out hidden entries, which include unfinished writes."""
        base = self._full(folder)
        listed: dict[str, fs.FileInfo] = {}
        for entry in self._entries(folder, recursive=recursive):
            parent, name = posixpath.split(entry.path[len(base) :].lstrip("/"))
            if name.startswith(_ASIDE):
                listed.setdefault(posixpath.join(parent, name.removeprefix(_ASIDE)), entry)
            elif not name.startswith(".") and entry.type != fs.FileType.NotFound:
                listed[posixpath.join(parent, name)] = entry
        return listed

    def is_file(self, path: str) -> bool:
        with self._explained("read", path):
            return self._filesystem.get_file_info(self._full(path)).is_file

    def move(self, source: str, target: str) -> None:
        """The target appears whole. On an object store, a crash may leave the source too."""
        with self._explained("write", target):
            if self._has_folders:
                self._filesystem.create_dir(posixpath.dirname(self._full(target)))
            self._filesystem.move(self._full(source), self._full(target))

    def delete(self, path: str) -> None:
        self._before_change(True)
        for place in (_aside(path), path) if self._replaces_in_two_steps else (path,):
            with self._explained("delete", path):
                self._delete(place)

    def delete_drafts(self, folder: str, older_than_seconds: float) -> None:
        """Removes the unfinished writes of processes that were killed."""
        cutoff = time.time() - older_than_seconds
        for entry in self._entries(folder, recursive=False):
            if entry.is_file and entry.base_name.startswith(_DRAFT) and entry.mtime_ns / 1e9 < cutoff:
                self.delete(posixpath.join(folder, entry.base_name))

    def delete_folder(self, folder: str) -> None:
        """What is written meanwhile may stay: Spark ends a cancelled job's workers seconds late."""
        self._before_change(True)
        with self._explained("delete", folder):
            try:
                if self._filesystem.get_file_info(self._full(folder)).type == fs.FileType.Directory:
                    self._filesystem.delete_dir(self._full(folder))
            except OSError as error:
                # Arrow stops at the first entry that has come or gone since it looked.
                if not isinstance(error, FileNotFoundError) and error.errno != errno.ENOTEMPTY:
                    raise
                for name, entry in self.list(folder, recursive=True).items():
                    if entry.is_file:
                        self.delete(posixpath.join(folder, name))

    def _before_change(self, lasting: bool) -> None:
        """Called at the last moment at which a write or a deletion can still be refused."""

    def _replace(self, draft: str, path: str) -> None:
        in_two_steps = (
            self._replaces_in_two_steps and self._filesystem.get_file_info(self._full(path)).is_file
        )
        if in_two_steps:
            self._filesystem.move(self._full(path), self._full(_aside(path)))
        self._filesystem.move(self._full(draft), self._full(path))
        if in_two_steps:
            self._delete(_aside(path))

    def _delete(self, path: str) -> None:
        with suppress(FileNotFoundError):
            self._filesystem.delete_file(self._full(path))

    @property
    def _replaces_in_two_steps(self) -> bool:
        """On HDFS, Arrow deletes a file before it moves another onto it. So the old one is set aside."""
        return self._has_folders and not self.is_local

    @property
    def _filesystem(self) -> fs.FileSystem:
        return _open(self.uri)[0]

    @property
    def _has_folders(self) -> bool:
        return self._filesystem.type_name not in ("s3", "gcs", "abfs")

    def _full(self, path: str) -> str:
        if ".." in path.split("/"):
            raise StoreError(f"{path!r} leads outside the store.")
        return f"{_open(self.uri)[1]}/{path}".rstrip("/")

    def _entries(self, folder: str, *, recursive: bool) -> Sequence[fs.FileInfo]:
        if self._filesystem.type_name == "gcs" and not recursive:
            # There, Arrow leaves out the folders that only the names of files imply.
            return _top_level(self._full(folder), self._entries(folder, recursive=True))
        selector = fs.FileSelector(self._full(folder), allow_not_found=True, recursive=recursive)
        with self._explained("list", folder):
            # Arrow raises if a folder appears between its failing to open it and its asking if it exists.
            with suppress(FileNotFoundError):
                return self._filesystem.get_file_info(selector)
            return self._filesystem.get_file_info(selector)

    def _write(self, path: str, chunks: Iterable[Any], shown_as: str) -> None:
        try:
            with self._explained("write", shown_as):
                if self._has_folders:
                    self._filesystem.create_dir(posixpath.dirname(self._full(path)))
                with self._filesystem.open_output_stream(self._full(path), compression=None) as stream:
                    for chunk in chunks:
                        stream.write(chunk)
        except BaseException:
            # On a full disk, the part that was written holds the room that the job's record needs.
            if self._has_folders:
                with suppress(StoreError):
                    self.delete(path)
            raise

    @contextmanager
    def opened(self, path: str) -> Iterator[pa.NativeFile]:
        with self._explained("read", path), self._filesystem.open_input_file(self._full(path)) as source:
            yield source

    @contextmanager
    def _explained(self, verb: str, path: str) -> Iterator[None]:
        try:
            yield
        except StoreError:
            raise
        except FileNotFoundError as error:
            if verb == "read":
                raise
            raise StoreError(f"Cannot {verb} {path} in {self.shown}: {error}") from None
        except OSError as error:
            reason = os.strerror(error.errno) if error.errno else str(error)
            raise StoreError(
                f"Cannot {verb} {path} in {self.shown}: {reason.rstrip('.')}. Check its free space, "
                "its permissions and that it is up."
            ) from None


def _top_level(base: str, entries: Iterable[fs.FileInfo]) -> list[fs.FileInfo]:
    found = {}
    for entry in entries:
        name, below, _ = entry.path[len(base) :].lstrip("/").partition("/")
        found[name] = fs.FileInfo(f"{base}/{name}", fs.FileType.Directory) if below else entry
    return list(found.values())


def _aside(path: str) -> str:
    folder, name = posixpath.split(path)
    return posixpath.join(folder, _ASIDE + name)


def _corrupt(file: StoredFile) -> CorruptFileError:
    return CorruptFileError(
        f"{file.path} in the store is missing or fails its checksum. Restore it from a backup."
    )
