"""From a model call to a stock Spark plan. Spark may ask many times, so it is cheap and has no effects."""

from __future__ import annotations

from pyspark.sql.connect import proto

from sparkloom_protos.errors import PlanError
from sparkloom_protos.v1.inference_pb2 import ModelCall, SmallInput
from sparkloom_protos.v1.service_pb2 import Reply
from sparkloom_server.coordinator.api.envelopes import Request
from sparkloom_server.coordinator.api.udfs import Udfs
from sparkloom_server.coordinator.catalog.outline import Outline
from sparkloom_server.coordinator.memory.shape import shape_of
from sparkloom_server.coordinator.spark import plans
from sparkloom_server.coordinator.spark.cluster import Cluster

# Roughly: tokenizing, and two operations for each weight and token of four bytes, at 50 GFLOP/s.
_SECONDS_A_BYTE, _SECONDS_A_BYTE_AND_WEIGHT = 2e-6, 1e-11
# A shuffle takes a good part of a second.
_SHORTEST_SHARE_SECONDS = 1


class InferenceHandlers:
    def __init__(self, cluster: Cluster, udfs: Udfs) -> None:
        self._cluster = cluster
        self._udfs = udfs

    def call(self, request: Request, call: ModelCall) -> bytes:
        record = request.access.usable_model(call.model)
        if not call.arguments:
            raise PlanError("A model needs a column to read, such as model('text').")
        udf = self._udfs.for_call(request.access.tenant, record, call)
        arguments = map(proto.Expression.FromString, call.arguments)
        return plans.call_expression(udf, record.name or "model", arguments).SerializeToString()

    def spread(self, request: Request, wanted: SmallInput) -> Reply:
        spec = request.access.usable_model(wanted.model).model_spec
        if spec.endpoint:
            useful = spec.endpoint.useful_slots
        else:
            shape = shape_of(Outline.in_store(request.access.namespace.store, spec.files), spec.options)
            a_byte = _SECONDS_A_BYTE + _SECONDS_A_BYTE_AND_WEIGHT * (shape.weights - shape.table)
            useful = int(wanted.size_bytes * a_byte / _SHORTEST_SHARE_SECONDS)
        partitions = min(self._cluster.slots, useful)
        return Reply(partitions=partitions if partitions > max(1, wanted.partitions) else 0)
