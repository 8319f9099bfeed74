"""A Parquet file's footer can name a class, or give a column a default that executors compute.

The shim sees that in the analysed plan. A gateway has Spark infer the schema first, checks it, and
writes it into the read, so that files which change meanwhile do not matter.
"""

from __future__ import annotations

import threading
from collections.abc import Callable

from cachetools import LRUCache
from pyspark.sql.connect import proto
from pyspark.sql.connect.types import proto_schema_to_pyspark_data_type

from sparkloom_server.coordinator.tenancy.identity import Caller
from sparkloom_server.gateway.upstream import Upstream

_ANALYZE = "/spark.connect.SparkConnectService/AnalyzePlan"
_CHARACTERS_KEPT = 64 << 20


class Footers:
    def __init__(self, upstream: Upstream, check: Callable[[Caller, str, bytes], object]) -> None:
        """`check` takes a method's name and a request."""
        self._upstream = upstream
        self._check = check
        self._schemas: LRUCache[tuple[str, str, bytes], str] = LRUCache(_CHARACTERS_KEPT, self._weight)
        self._lock = threading.Lock()

    def with_schema(self, caller: Caller, data: bytes) -> bytes:
        """`data` is a relation that reads."""
        relation = proto.Relation.FromString(data)
        source = relation.read.data_source
        if (
            not relation.read.HasField("data_source")
            or source.schema
            or source.format.lower() not in ("", "parquet")
        ):
            return data
        # With its id, a plan is one DataFrame, which is sent again for each action.
        key = (caller.user, caller.session, data)
        with self._lock:
            known = self._schemas.get(key)
        source.schema = known or self._infer(caller, relation)
        if relation.common.HasField("plan_id"):
            with self._lock:
                self._schemas[key] = source.schema
        return relation.SerializeToString()

    def _infer(self, caller: Caller, relation: proto.Relation) -> str:
        request = proto.AnalyzePlanRequest(session_id=caller.session, user_context={"user_id": caller.user})
        request.schema.plan.root.CopyFrom(relation)
        [response] = self._upstream.call(_ANALYZE, iter([request.SerializeToString()]), [], None)
        schema = proto.AnalyzePlanResponse.FromString(response).schema.schema
        # As if the caller had given it. It takes the place of the read, which has been checked.
        request.schema.plan.root.to_schema.schema.CopyFrom(schema)
        self._check(caller, "AnalyzePlan", request.SerializeToString())
        return proto_schema_to_pyspark_data_type(schema).json()

    @staticmethod
    def _weight(schema: str) -> int:
        return min(len(schema) + 10_000, _CHARACTERS_KEPT)
