"""How much memory the runners may hold between them."""

from __future__ import annotations

import os
from contextlib import suppress
from functools import cache

import psutil

from sparkloom_server.config import GB
from sparkloom_server.executor.capacity import host_memory

_DEFAULT_SHARE = 0.25


def is_over_bound(supervisor: psutil.Process) -> bool:
    """Counts what runners have added since their fork. Mapped weights are the system's to take back."""
    inherited, held = _anonymous_bytes(supervisor), 0
    for runner in supervisor.children():
        with suppress(psutil.NoSuchProcess):
            held += max(0, _anonymous_bytes(runner) - inherited)
    return held > _bound()


@cache
def _bound() -> float:
    given = os.environ.get("SPARKLOOM_MODEL_MEMORY_GB")
    return float(given) * GB if given else _DEFAULT_SHARE * host_memory()


def _anonymous_bytes(process: psutil.Process) -> int:
    memory = process.memory_info()
    return memory.rss - memory.shared
