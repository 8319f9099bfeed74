"""Following the reports that executors' hosts write into the store, so that no call or scrape must."""

from __future__ import annotations

import logging
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from sparkloom_protos.errors import CorruptFileError, StoreError
from sparkloom_protos.v1.usage_pb2 import LoadedModel
from sparkloom_server.coordinator.tenancy.namespace import Namespaces
from sparkloom_server.inference.metering.wire import BEAT_SECONDS, HOSTS, HostReport
from sparkloom_server.store.store import Store

log = logging.getLogger(__name__)

_LOOK_SECONDS = 2
_SILENT_SECONDS = 3 * BEAT_SECONDS


@dataclass(frozen=True)
class _Seen:
    report: HostReport
    # The file's time and size. Only a change in them is trusted, since the store's clock is not ours.
    version: tuple[int, int]
    at: float


class Hosts:
    def __init__(
        self, store: Store, namespaces: Namespaces, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._store, self._namespaces, self._clock = store, namespaces, clock
        self._seen: dict[str, _Seen] = {}

    def loaded(self) -> list[LoadedModel]:
        reports = (seen.report for seen in self._seen.values() if not self._is_silent(seen))
        copies = Counter((report.host, model) for report in reports for model in report.loaded)
        return [
            LoadedModel(host=host, tenant=model.tenant, model=model.model, device=model.device, copies=count)
            for (host, model), count in sorted(copies.items())
        ]

    def recover(self) -> None:
        """Reads every tenant's totals, so that the counters go on from where they were."""
        for namespace in self._namespaces.loaded():
            try:
                tenant = namespace.receipts.collect().tenant
                namespace.owner = namespace.owner or tenant
            except StoreError as error:
                # A full disk must not keep the server from starting.
                log.warning("Could not add up receipts: %s", error)

    def follow(self) -> None:
        is_failing = False
        while True:
            try:
                self.look()
                is_failing = False
            except Exception as error:
                if not is_failing:
                    log.warning("Could not read the hosts' reports: %s", error)
                is_failing = True
            time.sleep(_LOOK_SECONDS)

    def look(self) -> None:
        found = {}
        for name, file in self._store.list(HOSTS).items():
            seen, version = self._seen.get(name), (file.mtime_ns, file.size)
            if not seen or seen.version != version:
                seen = _Seen(self._read(name), version, self._clock())
            found[name] = seen
        self._seen = found
        for tenant in {tenant for seen in found.values() for tenant in seen.report.tenants}:
            # One tenant's trouble must not stop the others' counters. Its own `usage` tells of it.
            with suppress(StoreError):
                if namespace := self._namespaces.find(tenant):
                    namespace.receipts.collect()
        for name, seen in found.items():
            if self._is_silent(seen):
                self._store.delete(f"{HOSTS}/{name}")

    def _read(self, name: str) -> HostReport:
        with suppress(CorruptFileError):
            if report := self._store.read_json(f"{HOSTS}/{name}", HostReport):
                return report
        return HostReport("", [], [])

    def _is_silent(self, seen: _Seen) -> bool:
        return self._clock() - seen.at > _SILENT_SECONDS
