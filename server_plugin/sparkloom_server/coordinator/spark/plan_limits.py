"""Bounds on opening a plan that a client sent."""

from __future__ import annotations

import pyarrow as pa

from sparkloom_protos.errors import PlanError

# Spark's own default limit.
_LARGEST_PLAN = 512 << 20
# Each level that is opened holds a copy of all that is below it.
MOST_BYTES_OPENED = 4 * _LARGEST_PLAN
TOO_DEEP = "The plan is too deeply nested. Save a part of it with localCheckpoint()."


def decompressed(data: bytes) -> bytes:
    """Raises an OSError if it is not zstd."""
    plain = pa.CompressedInputStream(pa.BufferReader(data), "zstd").read(_LARGEST_PLAN + 1)
    if len(plain) > _LARGEST_PLAN:
        raise PlanError(f"The plan has over {_LARGEST_PLAN >> 20} MiB once it is decompressed.")
    return plain
