"""What the shim, or a gateway, tells of the cluster."""

from __future__ import annotations

import math
import threading
import time

from sparkloom_server.executor.device import is_local_master

# Executors take this long to register after the driver starts.
_SETTLING_SECONDS = 30
# Shorter spells are only the gaps between the stages of one query.
_SPELL_SECONDS = 1


class Cluster:
    def __init__(self, properties: dict[str, str], *, has_plugin: bool = True) -> None:
        self.properties = properties
        self.has_plugin = has_plugin
        self.port = 0
        self.slots = 0
        self.busy_slots = 0
        self.listening = threading.Event()
        self._queries_seen_at = -math.inf
        self._starved_since = math.inf

    def update(
        self, port: int, slots: int, busy: int, queries: int, starved: int, reachable: bool = True
    ) -> None:
        self.port, self.slots, self.busy_slots = port, slots, busy
        if queries:
            self._queries_seen_at = time.monotonic()
        self._starved_since = min(self._starved_since, time.monotonic()) if starved else math.inf
        if port and reachable:
            self.listening.set()
        else:
            self.listening.clear()

    @property
    def dynamic_allocation(self) -> bool:
        enabled = self.properties.get("spark.dynamicAllocation.enabled", "").lower() == "true"
        return enabled and not self.in_one_process

    @property
    def in_one_process(self) -> bool:
        return is_local_master(self.properties.get("spark.master", ""))

    @property
    def spark_version(self) -> str:
        return self.properties["shim.spark"]

    @property
    def runs_queries(self) -> bool:
        """A query is any Spark work that is not a running job: scoring, SQL, or copying a new job's data."""
        return time.monotonic() - self._queries_seen_at < _SPELL_SECONDS

    @property
    def starves_queries(self) -> bool:
        return time.monotonic() - self._starved_since > _SPELL_SECONDS

    def settled_slots(self, wanted: int) -> int:
        """On a server that has just started, waits a little for `wanted` slots."""
        growing = not self.in_one_process and not self.dynamic_allocation
        started_at = int(self.properties.get("spark.app.startTime") or 0) / 1000
        while growing and self.slots < wanted and time.time() < started_at + _SETTLING_SECONDS:
            time.sleep(0.1)
        return self.slots

    def why_no_gang(self, workers: int) -> str | None:
        # One worker needs no barrier stage.
        if workers == 1:
            return None
        if self.dynamic_allocation:
            return "Spark refuses a gang under dynamic allocation"
        if (slots := self.settled_slots(workers)) < workers:
            return f"a gang of {workers} workers needs {workers} slots, and the cluster has {slots}"
        return None
