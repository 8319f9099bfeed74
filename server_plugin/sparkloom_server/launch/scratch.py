"""A server's temporary folder. One that a killed server left behind is removed by the next to start."""

from __future__ import annotations

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

_PREFIX = "sparkloom-serve-"
_LOCK = "lock"


@contextmanager
def scratch_folder() -> Iterator[tuple[Path, IO[str]]]:
    """The folder, and the open file that keeps it from being removed by others."""
    _remove_abandoned()
    folder = Path(tempfile.mkdtemp(prefix=_PREFIX))
    try:
        # It gets its name only once it is held.
        with (folder / "draft").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            (folder / "draft").rename(folder / _LOCK)
            yield folder, lock
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _remove_abandoned() -> None:
    for folder in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
        with suppress(OSError):
            if folder.lstat().st_uid == os.getuid():
                with (folder / _LOCK).open() as lock:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    shutil.rmtree(folder)
