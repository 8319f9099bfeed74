"""Checks each request of a confined caller before Spark sees it, for the shim and for a gateway alike."""

from __future__ import annotations

import threading
from functools import lru_cache, partial

from cachetools import LRUCache
from pyspark.sql.connect import proto

from sparkloom_protos.errors import NotAllowedError
from sparkloom_server.config import Config
from sparkloom_server.coordinator.confinement import sql
from sparkloom_server.coordinator.confinement.installed import Installed
from sparkloom_server.coordinator.confinement.paths import Paths
from sparkloom_server.coordinator.confinement.requests import RequestCheck
from sparkloom_server.coordinator.confinement.rules import Confinement
from sparkloom_server.coordinator.confinement.uploads import Upload
from sparkloom_server.coordinator.ops import logs
from sparkloom_server.coordinator.spark.cluster import Cluster
from sparkloom_server.coordinator.spark.sessions import Sessions
from sparkloom_server.coordinator.tenancy.identity import Caller
from sparkloom_server.coordinator.tenancy.outputs import Outputs
from sparkloom_server.coordinator.tenancy.roots import Roots

# These come with each query. The first two hold only its ids, and no file or table decides on a setting.
_LASTS_FOR = {"ReattachExecute": b"method", "ReleaseExecute": b"method", "Config": b"request"}
_LONGEST_REMEMBERED = 4096
_MOST_TENANTS = 1024


class Guard:
    def __init__(self, config: Config, cluster: Cluster, sessions: Sessions, outputs: Outputs) -> None:
        self._config = config
        self._cluster = cluster
        self._sessions = sessions
        self._outputs = outputs
        self._installed = Installed(sessions, "")
        # "" stands for all tenants without settings of their own.
        configs = {name: config.for_tenant(name) for name in ("", *config.tenant)}
        self._confined = {name: Roots(each) for name, each in configs.items() if each.confines}
        self._open_roots = [root for roots in self._confined.values() for root in roots.writable]
        self._paths = lru_cache(_MOST_TENANTS)(self._paths_of)
        self._uploads: LRUCache[str, Upload] = LRUCache(256)
        self._lock = threading.Lock()

    def confinement(self, caller: Caller) -> Confinement:
        # A gateway's upstream may be upgraded under it.
        if self._installed.version != self._cluster.spark_version:
            self._installed = Installed(self._sessions, self._cluster.spark_version)
        return Confinement(caller, self._installed, self._paths(caller.user, self._installed))

    def _paths_of(self, tenant: str, installed: Installed) -> Paths:
        roots, claim = Roots(self._config.for_tenant(tenant)), partial(self._outputs.claim, tenant)
        others = [root for name, each in self._confined.items() if name != tenant for root in each.readable]
        return Paths(roots, installed, claim, self._cluster.has_plugin, self._open_roots, others)

    def check_sql(self, caller: Caller, query: str) -> None:
        """For what the coordinator is about to run in a tenant's name, which no gate checks."""
        if caller.is_confined(self._config):
            request = proto.ExecutePlanRequest(plan={"root": {"sql": {"query": query}}})
            self.check_request(caller, b"ExecutePlan -\n" + request.SerializeToString())

    def check_request(self, caller: Caller, payload: bytes) -> bytes:
        """The payload is a line with the method and an id of the call, and then the request.

        The answer says whether all of the method, or this request, would always pass.
        """
        head, _, request = payload.partition(b"\n")
        method, call_id = head.decode().split()
        confinement = self.confinement(caller)
        # With the plugin, the shim checks SQL and tables as Spark parses and resolves them.
        more = {} if self._cluster.has_plugin else sql.checks(confinement, self._sessions)
        if method == "AddArtifacts":
            with self._lock:
                upload = self._uploads.setdefault(call_id, Upload(confinement))
            more = {"AddArtifactsRequest": upload.check}
        try:
            RequestCheck(confinement, more).run(method, request)
        except NotAllowedError as refusal:
            logs.audit(
                "spark_call",
                tenant=caller.user,
                person=caller.person,
                outcome="NotAllowedError",
                reason=str(refusal),
            )
            raise
        return _LASTS_FOR.get(method, b"") if len(request) < _LONGEST_REMEMBERED else b""
