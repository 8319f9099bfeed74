"""The files and classes that a stream's logs name. Spark trusts them, so a forged log leads anywhere."""

from __future__ import annotations

import json
import posixpath
import re
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from cachetools import LRUCache, cached

from sparkloom_protos.errors import NotAllowedError, StoreError
from sparkloom_server.coordinator.tenancy.roots import LOCAL, Location
from sparkloom_server.store.store import Store

_Pick = Callable[[Any], list[str]]


def folders_named_in(folder: Location, log: str) -> set[str]:
    """Those of the files that the log lists."""
    return _named_in(folder, log, _folders)


def classes_named_in(checkpoint: Location) -> set[str]:
    """A stream goes on with the settings that it began with."""
    return _named_in(checkpoint, "offsets", _classes)


def _folders(entry: Any) -> list[str]:
    path = str(entry["path"])
    return [path if ".." in unquote(path) else posixpath.dirname(path)]


def _classes(entry: Any) -> list[str]:
    return [value for value in map(str, entry.get("conf", {}).values()) if re.search(r"\.[^\W\d]", value)]


def _named_in(folder: Location, log: str, pick: _Pick) -> set[str]:
    if folder.file_system == LOCAL and not Path(folder.path, log).is_dir():
        return set()
    store = Store(folder.uri)
    try:
        entries = store.list(log, recursive=True).items()
        versions = ((f"{log}/{file}", entry.size, entry.mtime_ns) for file, entry in entries if entry.is_file)
        return {name for version in versions for name in _in_file(pick, store.uri, *version)}
    except StoreError as error:
        raise NotAllowedError(
            f"{folder.path} cannot be checked for a stream's log. The operator can give the gateway access "
            f"to the roots in spark.sparkloom.allowedRoots. {error}"
        ) from None


@cached(LRUCache(10_000), lock=threading.Lock())
def _in_file(pick: _Pick, uri: str, file: str, *_version: object) -> frozenset[str]:
    """An entry is a line of JSON. One that cannot be read counts as naming "?", which nothing allows."""
    lines = (Store(uri).read(file) or b"").splitlines()
    try:
        return frozenset(name for line in lines if b"{" in line for name in pick(json.loads(line)))
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return frozenset("?")
