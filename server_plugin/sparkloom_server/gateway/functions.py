"""Has a tenant's lasting functions registered in the sessions that name them, as Functions.scala does."""

from __future__ import annotations

import json
import re
import threading
from collections.abc import Callable
from dataclasses import dataclass, field

from cachetools import LRUCache

from sparkloom_protos.errors import SparkloomError
from sparkloom_server.coordinator.tenancy.identity import Answer, Caller

# A request that is larger, or compressed, is taken to name every function.
_LARGEST_SEARCHED = 1 << 20
_ZSTD_FRAME = b"\x28\xb5\x2f\xfd"
# So is one that lists the functions.
_LISTING = re.compile(rb"show\s+(\w+\s+)?functions")
_LARGEST_DESCRIBING = 1 << 16


@dataclass
class _Registered:
    # The upstream's id for the session, which a restart changes.
    server_id: str = ""
    fingerprints: dict[str, str] = field(default_factory=dict)
    lock: threading.Lock = field(default_factory=threading.Lock)


class Functions:
    def __init__(self, answer: Answer, server_id_of: Callable[[Caller], str]) -> None:
        self._answer = answer
        self._server_id_of = server_id_of
        self._by_caller: LRUCache[Caller, _Registered] = LRUCache(10_000)
        self._lock = threading.Lock()

    def prepare(self, caller: Caller, method: str, request: bytes) -> bytes | None:
        """The request to go on with in its place, if it may describe one of the functions."""
        try:
            catalog: dict[str, str] = json.loads(self._answer("Functions", caller, b""))
        except SparkloomError:  # Plain Spark works while the coordinator cannot start.
            return None
        hidden = len(request) > _LARGEST_SEARCHED or _ZSTD_FRAME in request
        folded = b"" if hidden or not catalog else request.lower()
        names_all = hidden or _LISTING.search(folded)
        named = {name: "" for name in catalog if names_all or name.encode() in folded}
        with self._lock:
            held = self._by_caller.setdefault(caller, _Registered())
        with held.lock:
            # A session that is new here may be a clone, or older than this gateway, and so have functions.
            is_new = (server_id := self._server_id_of(caller)) != held.server_id
            present = named | ({} if is_new else held.fingerprints)
            if is_new or not present.items() <= catalog.items():
                reply = self._answer("RegisterFunctions", caller, json.dumps(present).encode())
                held.server_id, held.fingerprints = server_id, json.loads(reply)
        if named and method == "ExecutePlan" and _may_describe(folded):
            return self._answer("DescribeFunction", caller, request)
        return None


def _may_describe(folded: bytes) -> bool:
    return len(folded) < _LARGEST_DESCRIBING and b"desc" in folded and b"function" in folded
