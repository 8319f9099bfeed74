"""Going through a request, message by message."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from pyspark.sql.connect import proto

from sparkloom_server.coordinator.confinement.nodes import Node
from sparkloom_server.coordinator.confinement.rules import Confinement

_SERVICE = proto.ExecutePlanRequest.DESCRIPTOR.file.services_by_name["SparkConnectService"]


class RequestCheck:
    def __init__(self, confinement: Confinement, more: Mapping[str, Callable[[Node], None]]) -> None:
        self._confinement = confinement
        self._more = more

    def run(self, method: str, request: bytes) -> None:
        waiting = [Node(_SERVICE.methods_by_name[method].input_type, request)]
        while waiting:
            node = waiting.pop()
            if check := self._more.get(node.descriptor.full_name.removeprefix("spark.connect.")):
                check(node)
            waiting += node.children()
