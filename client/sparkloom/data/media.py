"""Images and recordings on the client, as the bytes of their files. Only executors decode them."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sparkloom_protos.errors import DataError

AUDIO_SUFFIXES = frozenset(
    {".aac", ".aif", ".aiff", ".flac", ".m4a", ".mp3", ".oga", ".ogg", ".opus", ".wav", ".webm"}
)


def file_bytes(value: Any, kind: str) -> bytes | None:
    """From bytes, a path on this machine, or a dict of either as `datasets` has it."""
    if isinstance(value, Mapping) and {"bytes", "path"} & value.keys():
        value = value["bytes"] if value.get("bytes") is not None else value.get("path")
    if value is None or isinstance(value, bytes | bytearray | memoryview):
        return None if value is None else bytes(value)
    if not isinstance(value, str | os.PathLike):
        raise DataError(f"Each {kind} must be a file's bytes or its path, not {type(value).__name__}.")
    try:
        return Path(value).expanduser().read_bytes()
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise DataError(f"Cannot read the {kind} {str(value)[:200]!r} on this machine: {reason}.") from None
