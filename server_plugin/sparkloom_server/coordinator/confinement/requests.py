"""Going through a request, message by message, and into the plans that our own envelopes hold."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from functools import cache
from typing import Any

import pyspark
from google.protobuf.message import DecodeError
from pyspark.sql.connect import proto

from sparkloom_protos.errors import PlanError
from sparkloom_protos.spark_errors import minor_version
from sparkloom_protos.v1 import service_pb2
from sparkloom_server.coordinator.confinement import lists
from sparkloom_server.coordinator.confinement.nodes import Node
from sparkloom_server.coordinator.confinement.rules import Confinement
from sparkloom_server.coordinator.confinement.values import VALUE_CHECKS
from sparkloom_server.coordinator.spark.wire import MOST_BYTES_OPENED, TOO_DEEP, decompressed

SERVICE = proto.ExecutePlanRequest.DESCRIPTOR.file.services_by_name["SparkConnectService"]
PACKAGE = "spark.connect."

_ENVELOPES: dict[str, list[Any]] = {
    "Command": [service_pb2.Command.DESCRIPTOR],
    "Relation": [service_pb2.Query.DESCRIPTOR, service_pb2.Operator.DESCRIPTOR],
    "Expression": [service_pb2.Call.DESCRIPTOR],
}
# The fields of our own messages that hold Spark's as bytes.
_STOCK_PLANS = {
    "sparkloom.v1.Table": ("relation", proto.Relation.DESCRIPTOR),
    "sparkloom.v1.ModelCall": ("arguments", proto.Expression.DESCRIPTOR),
}
# In the words of PySpark, where a field's name would say little.
_KNOWN_AS = {
    "common_inline_user_defined_function": "A UDF",
    "register_function": "Registering a UDF",
    "map_partitions": "mapInPandas or mapInArrow",
    "group_map": "applyInPandas or applyInArrow",
    "get_all": "Reading all settings",
    "ml_command": "Spark ML",
    "ml_relation": "Spark ML",
}


class RequestCheck:
    def __init__(self, confinement: Confinement, more: Mapping[str, Callable[[Node], None]]) -> None:
        """`more` has further checks, by the name of the message that they take."""
        self._confinement = confinement
        self._more = more

    def run(self, method: str, request: bytes) -> None:
        if method not in _fields("allowed", SERVICE.name):
            raise self._confinement.refusal(f"The call {method}")
        try:
            nodes = self._listed_nodes(Node(SERVICE.methods_by_name[method].input_type, request))
            # Inputs first, so that a write whose query is refused claims no folder.
            for name, node in reversed(list(nodes)):
                if name in VALUE_CHECKS:
                    VALUE_CHECKS[name](self._confinement, node)
                if name in self._more:
                    self._more[name](node)
        except DecodeError:
            raise PlanError("The request is not a valid message.") from None

    def _listed_nodes(self, request: Node) -> Iterator[tuple[str, Node]]:
        """Those that have more to be checked than the names of their fields."""
        waiting, opened = [request], 0
        while waiting:
            node = waiting.pop()
            if (opened := opened + node.size) > MOST_BYTES_OPENED:
                raise PlanError(TOO_DEEP)
            name = node.descriptor.full_name.removeprefix(PACKAGE)
            if node.descriptor.full_name.startswith(PACKAGE):
                self._check_fields(name, node)
            if name in VALUE_CHECKS or name in self._more:
                yield name, node
            waiting += node.children()
            waiting += self._packed_in(name, node)

    def _check_fields(self, name: str, node: Node) -> None:
        if node.is_map_entry:
            return
        for field in node.present.keys() - _fields("allowed", name):
            what = _KNOWN_AS.get(field, f"Spark Connect's {name}.{field}")
            if field not in _fields("changes", name):
                raise self._confinement.refusal(what)
            self._confinement.change(what)
        # Otherwise Spark does not know such a field either, and ignores it.
        if _is_newer_than_ours(self._confinement.installed.version) and node.has_unknown_fields():
            raise self._confinement.refusal(f"A field of Spark Connect's {name} that Sparkloom does not know")

    def _packed_in(self, name: str, node: Node) -> list[Node]:
        if name in _STOCK_PLANS:
            field, kind = _STOCK_PLANS[name]
            return [Node(kind, each) for each in node.present.get(field, ())]
        if name in _ENVELOPES and "extension" in node.present:
            packed = node.extension
            for ours in _ENVELOPES[name]:
                if packed.type_url == f"type.googleapis.com/{ours.full_name}":
                    return [Node(ours, packed.value)]
            raise self._confinement.refusal(f"The extension {packed.type_url}")
        if name == "Plan.CompressedOperation":
            is_command = node.op_type == proto.Plan.CompressedOperation.OP_TYPE_COMMAND
            try:
                return [
                    Node(
                        (proto.Command if is_command else proto.Relation).DESCRIPTOR, decompressed(node.data)
                    )
                ]
            except OSError:
                raise PlanError("The compressed plan cannot be read.") from None
        return []


@cache
def _fields(group: str, message: str) -> frozenset[str]:
    return frozenset(lists.load("protocol")[group].get(message, "").split())


@cache
def _is_newer_than_ours(spark_version: str) -> bool:
    return minor_version(spark_version) > minor_version(pyspark.__version__)
