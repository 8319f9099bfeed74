"""The coordinator's life: taking the store, recovering jobs, and the chores that follow."""

from __future__ import annotations

import json
import logging
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import prometheus_client

from sparkloom_protos.errors import NotAllowedError, SetupError, SparkloomError, StoreError, UnreachableError
from sparkloom_server.config import Config
from sparkloom_server.coordinator.api.envelopes import Api
from sparkloom_server.coordinator.confinement.data_types import open_no_foreign_classes
from sparkloom_server.coordinator.failures import unexpected
from sparkloom_server.coordinator.migration.opening import open_store
from sparkloom_server.coordinator.ops import logs, metrics
from sparkloom_server.coordinator.spark.cluster import Cluster
from sparkloom_server.coordinator.spark.sessions import Sessions
from sparkloom_server.coordinator.tenancy.identity import Authenticator, Caller
from sparkloom_server.coordinator.wiring import Coordinator
from sparkloom_server.executor.environment import Environment
from sparkloom_server.store.lease import RENEW_SECONDS, Lease, LeasedStore
from sparkloom_server.store.store import Store

log = logging.getLogger(__name__)

_RETRY_SECONDS = 5
_COLLECT_SECONDS = 600
_SILENT_SECONDS = 30
_START_SECONDS = 300


class Service:
    def __init__(
        self, cluster: Cluster, on_start: Callable[[SparkloomError | None], None], ledger: Store | None = None
    ) -> None:
        """`on_start` hears how each try to start went.

        The ledger of sessions must last as long as Spark does. By default it is kept in the store.
        """
        open_no_foreign_classes()
        self._cluster = cluster
        self._on_start = on_start
        self._ledger = ledger
        self._lease: Lease | None = None
        self._lease_lock = threading.Lock()
        self._api: Api | SparkloomError = SparkloomError("The server is starting.")
        self._tried = threading.Event()
        self._authenticator: Authenticator | None = None
        self._running: Coordinator | None = None
        self._serves_metrics = False
        self._renewed_at = time.monotonic()

    def answer(self, name: str, caller: Caller, payload: bytes) -> bytes:
        if name == "Drain":
            return self._drain()
        if not self._tried.wait(_START_SECONDS):
            raise UnreachableError("The server is still starting. Try again.")
        if name == "Authenticate":
            return json.dumps(self._authenticate(json.loads(payload))).encode()
        if isinstance(self._api, SparkloomError):
            raise type(self._api)(str(self._api))
        return self._api.answer(name, caller, payload)

    def run(self) -> None:
        """Until it can start, the coordinator answers every call with the reason why not."""
        while True:
            try:
                running = self._running = self._start()
                break
            except Exception as error:
                failure = error if isinstance(error, SparkloomError) else unexpected(error)
                log.error("Cannot start: %s", failure)
                self._announce(failure)
                time.sleep(_RETRY_SECONDS)
        running.hosts.recover()
        threading.Thread(target=running.hosts.follow, daemon=True).start()
        # In this order, since the alert rules take sparkloom_slots as the sign that the counters are there.
        prometheus_client.REGISTRY.register(metrics.Predictions(running.namespaces, running.hosts))
        prometheus_client.REGISTRY.register(metrics.Gauges(self._cluster, running.jobs))
        self._announce(running.api)
        while True:
            time.sleep(min(_COLLECT_SECONDS, max(1, running.config.retention_hours * 3600)))
            try:
                running.clean_up()
            except Exception:
                log.exception("Deleting old files failed")

    def close(self) -> None:
        with self._lease_lock, suppress(StoreError):
            lease, self._lease = self._lease, None
            if lease:
                lease.release()

    def _authenticate(self, headers: dict[str, str]) -> dict[str, Any]:
        with metrics.measured("authenticate"):
            try:
                if self._authenticator is not None:
                    caller = self._authenticator.caller_with(headers)
                    confined = caller.is_confined(self._authenticator.config)
                    return {
                        "name": caller.user,
                        "person": caller.person,
                        "role": caller.role,
                        "confined": confined,
                    }
            except NotAllowedError as refusal:
                logs.audit("authenticate", outcome=type(refusal).__name__, reason=str(refusal))
                raise
            except SparkloomError as error:
                log.error("Cannot authenticate: %s", error)
            # The reason is not for someone who is not yet known.
            raise SetupError("The server cannot check credentials now. Its log says why.")

    def _drain(self) -> bytes:
        if self._running:
            config, jobs = self._running.config, self._running.jobs
            log.info("Stopping. Running jobs have %g s to reach a checkpoint.", config.drain_seconds)
            if not jobs.admission.drain(config.drain_seconds):
                log.warning("Some jobs did not pause in time. They will continue from their last checkpoint.")
        return b""

    def _trouble(self) -> str:
        if self._running is None:
            return "starting"
        if self._running.jobs.admission.draining:
            return "stopping"
        if not self._cluster.listening.is_set():
            return "Spark does not answer"
        return "the store does not answer" if time.monotonic() - self._renewed_at > _SILENT_SECONDS else ""

    def _start(self) -> Coordinator:
        config = Config.from_spark(self._cluster.properties)
        store = Store(config.store)
        logs.audit_to_file(config.audit_log)
        self._authenticator = Authenticator(config, store)
        if config.metrics_port and not self._serves_metrics:
            metrics.serve(config, self._trouble)
            self._serves_metrics = True
        if self._lease is None:
            lease = Lease(store)
            lease.acquire()
            self._lease = lease
            threading.Thread(target=self._keep_lease, daemon=True).start()
        store = LeasedStore(config.store, self._lease)
        environment = Environment(store, open_store(store).store_id, stall_seconds=config.stall_seconds)
        self._cluster.listening.wait()
        sessions = Sessions(self._cluster, self._ledger or store)
        sessions.release_orphans()
        coordinator = Coordinator(config, self._cluster, sessions, environment)
        coordinator.jobs.recover()
        return coordinator

    def _announce(self, api: Api | SparkloomError) -> None:
        self._api = api
        self._tried.set()
        self._on_start(api if isinstance(api, SparkloomError) else None)

    def _keep_lease(self) -> None:
        while True:
            time.sleep(RENEW_SECONDS)
            try:
                with self._lease_lock:
                    if self._lease:
                        self._lease.renew()
                self._renewed_at = time.monotonic()
            except SetupError as error:
                log.error("Stopping: %s", error)
                os._exit(1)
            except StoreError as error:
                log.warning("%s", error)
