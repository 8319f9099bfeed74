"""The Connect sessions that the coordinator runs jobs in, and those of its callers."""

from __future__ import annotations

import json
import os
import re
import threading
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

from pyspark.errors import PySparkException
from pyspark.sql.connect.client import DefaultChannelBuilder
from pyspark.sql.connect.client.retries import DefaultPolicy
from pyspark.sql.connect.session import SparkSession

from sparkloom_protos.errors import SetupError, SparkloomError, StoreError, UnreachableError
from sparkloom_protos.spark_errors import translate
from sparkloom_server import spark_versions
from sparkloom_server.config import Config
from sparkloom_server.coordinator.spark.cluster import Cluster
from sparkloom_server.coordinator.tenancy.identity import Caller
from sparkloom_server.executor.environment import PYTHON_VERSION, missing_package
from sparkloom_server.store.store import Store
from sparkloom_server.tokens import OWN_USER

_SESSION_LOST = re.compile(r"INVALID_HANDLE\.SESSION_|NO_ACTIVE_SESSION|incorrect server side session")
_LEDGER = "sessions"
# The setting by which the shim knows whose session it is.
_TENANT_MARK = "sparkloom.tenant"
_stock_token = os.environ.pop("SPARK_CONNECT_AUTHENTICATE_TOKEN", None)


class Sessions:
    def __init__(self, cluster: Cluster, ledger: Store) -> None:
        self._cluster = cluster
        self.listening = cluster.listening
        # Outlives this process, so that the next one can stop what this one left running.
        self._ledger = ledger
        self._by_owner: dict[str, SparkSession] = {}
        # Those in a tenant's name that Spark could not be told to end.
        self._unreleased: set[str] = set()
        self._lock = threading.Lock()

    def release_orphans(self) -> None:
        for session_id in self._ledger.list(_LEDGER):
            self._release(session_id)

    def _release(self, session_id: str) -> None:
        """Stops what runs in it. The ledger has its user, unless that is our own."""
        entry = f"{_LEDGER}/{session_id}"
        user = self._ledger.read(entry)
        session = self._join(json.loads(user) if user else OWN_USER, session_id)
        try:
            session.interruptAll()
            session.client.release_session()
        except PySparkException as error:
            if user and type(translate(error)) is UnreachableError:
                self._unreleased.add(session_id)
                return
        finally:
            session.client.close()
        self._unreleased.discard(session_id)
        self._ledger.delete(entry)

    @contextmanager
    def as_tenant(self, caller: Caller, config: Config) -> Iterator[SparkSession]:
        """A new session with the caller's rights and none of its state, for writing to the catalog."""
        for session_id in list(self._unreleased):
            self._release(session_id)
        if self._unreleased:
            raise UnreachableError("Spark has not confirmed that an earlier write to a table has ended.")
        session_id = str(uuid.uuid4())
        self._ledger.write(f"{_LEDGER}/{session_id}", json.dumps(caller.user).encode())
        try:
            with self.of_caller(replace(caller, session=session_id)) as session:
                if config.authenticates and self._cluster.has_plugin:
                    who = {"name": caller.user, "person": caller.person, "role": caller.role}
                    session.conf.set(_TENANT_MARK, json.dumps(who | {"confined": caller.is_confined(config)}))
                yield session
        finally:
            self._release(session_id)

    @contextmanager
    def for_jobs(self, owner: str) -> Iterator[SparkSession]:
        """One lasting session an owner: apart from any client's artifacts, and with warm Python workers."""
        with self._lock:
            if owner not in self._by_owner:
                session_id = str(uuid.uuid4())
                self._ledger.write(f"{_LEDGER}/{session_id}", b"")
                self._by_owner[owner] = self._join(OWN_USER, session_id)
            session = self._by_owner[owner]
        try:
            yield session
        except PySparkException as error:
            if _SESSION_LOST.search(str(error)):
                with self._lock:
                    if self._by_owner.get(owner) is session:
                        del self._by_owner[owner]
                with suppress(StoreError):
                    self._ledger.delete(f"{_LEDGER}/{session.session_id}")
            raise

    def check(self, owner: str) -> None:
        """Replaces the owner's session if Spark has let it expire."""
        with suppress(PySparkException), self.for_jobs(owner) as session:
            session.conf.set("spark.scheduler.pool", f"sparkloom-{owner}")

    @contextmanager
    def of_caller(self, caller: Caller) -> Iterator[SparkSession]:
        """The caller's own session, where its temporary views and uploaded rows are."""
        session = self._join(caller.user, caller.session)
        try:
            yield session
        except PySparkException as error:
            raise explain(error) from None
        finally:
            session.client.close()

    def _join(self, user: str, session_id: str) -> SparkSession:
        properties = self._cluster.properties
        host = properties.get("spark.connect.grpc.binding.address", "")
        host = "127.0.0.1" if host in ("", "0.0.0.0", "::") else f"[{host}]" if ":" in host else host
        url = f"sc://{host}:{self._cluster.port}/;session_id={session_id}"
        # The secret must not leave this host through a proxy that the environment names.
        address = DefaultChannelBuilder(url, [("grpc.enable_http_proxy", 0)])
        address.set("x-sparkloom-coordinator", properties["shim.secret"])
        if token := properties.get("spark.connect.authenticate.token") or _stock_token:
            # As a plain header, since `token=` would turn on TLS.
            address.set("authorization", f"Bearer {token}")
        session = spark_versions.open_session(address, user)
        session.release_session_on_close = False
        session.client.set_retry_policies([DefaultPolicy(max_retries=4, max_backoff=1000)])
        return session


def explain(error: PySparkException) -> SparkloomError:
    if missing := re.search(r"ModuleNotFoundError: No module named '(\w+)", str(error)):
        return missing_package(missing[1])
    if theirs := re.search(r"Python in worker has different version:? (\d+\.\d+)", str(error)):
        return SetupError(
            f"Executors run Python {theirs[1]}, and Sparkloom's server or gateway {PYTHON_VERSION}. Use the "
            "same version for both."
        )
    return translate(error)
