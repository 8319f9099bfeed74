"""The files that a stream's log lists. Spark reads them wherever they lie, so a forged log leads anywhere."""

from __future__ import annotations

import json
import posixpath
import threading
from pathlib import Path
from urllib.parse import unquote

from cachetools import LRUCache, cached

from sparkloom_protos.errors import NotAllowedError, StoreError
from sparkloom_server.coordinator.tenancy.roots import LOCAL, Location
from sparkloom_server.store.store import Store


def folders_named_in(folder: Location, name: str) -> set[str]:
    if folder.file_system == LOCAL and not Path(folder.path, name).is_dir():
        return set()
    store = Store(folder.uri)
    try:
        entries = store.list(name, recursive=True).items()
        versions = (
            (f"{name}/{file}", entry.size, entry.mtime_ns) for file, entry in entries if entry.is_file
        )
        return {path for version in versions for path in _folders_in(store.uri, *version)}
    except StoreError as error:
        raise NotAllowedError(
            f"{folder.path} cannot be checked for a stream's log. Its operator can give the server access "
            f"to the roots in spark.sparkloom.allowedRoots. {error}"
        ) from None


@cached(LRUCache(10_000), lock=threading.Lock())
def _folders_in(uri: str, file: str, *_version: object) -> frozenset[str]:
    """An entry is a line of JSON. One that cannot be read counts as naming "", which is under no root."""
    lines = (Store(uri).read(file) or b"").splitlines()
    try:
        paths = [str(json.loads(line)["path"]) for line in lines if b"{" in line]
    except (ValueError, LookupError, TypeError, RecursionError):
        paths = [""]
    return frozenset(path if ".." in unquote(path) else posixpath.dirname(path) for path in paths)
