"""The commands and queries about the server itself."""

from __future__ import annotations

import sparkloom_protos
from sparkloom_protos.v1.service_pb2 import CheckList, Nothing, Peer, Reply, ServerInfo
from sparkloom_protos.v1.usage_pb2 import ClusterInfo
from sparkloom_server.coordinator.api.envelopes import Request
from sparkloom_server.coordinator.jobs.admission import Admission
from sparkloom_server.coordinator.ops import checkup
from sparkloom_server.coordinator.ops.hosts import Hosts
from sparkloom_server.coordinator.spark.cluster import Cluster
from sparkloom_server.coordinator.spark.stages import StageLauncher


class ServerHandlers:
    def __init__(self, cluster: Cluster, launcher: StageLauncher, admission: Admission, hosts: Hosts) -> None:
        self._cluster = cluster
        self._launcher = launcher
        self._admission = admission
        self._hosts = hosts

    def server(self, request: Request, _: Nothing) -> Reply:
        cluster = self._cluster
        peer = Peer(protocol_version=sparkloom_protos.PROTOCOL_VERSION, release=sparkloom_protos.__version__)
        info = ServerInfo(
            server=peer,
            slots=cluster.slots,
            dynamic_allocation=cluster.dynamic_allocation,
            spark_version=cluster.spark_version,
            java_version=cluster.properties["shim.java"],
            tenant=request.caller.user,
            admin=request.access.is_admin,
            authenticates=request.access.config.authenticates,
            person=request.access.person,
            role=request.caller.role,
            confined=request.access.config.confines,
        )
        return Reply(server=info)

    def cluster(self, request: Request, _: Nothing) -> Reply:
        # It refuses all but an admin, and has the read audited.
        request.access.namespaces("slots and loaded models", all_tenants=True)
        info = ClusterInfo(
            slots=self._cluster.slots,
            busy_slots=self._cluster.busy_slots,
            held_slots=self._admission.slots_held(),
            wait_seconds=self._admission.longest_wait(),
            loaded=self._hosts.loaded(),
        )
        return Reply(cluster=info)

    def check_cluster(self, request: Request, _: Nothing) -> Reply:
        access = request.access
        checks = checkup.check_cluster(access.config, self._cluster, self._launcher, access.namespace)
        return Reply(checks=CheckList(checks=checks))
