"""Operators take tables and give one. Spark asks at each analysis, so they are cheap and have no effects."""

from __future__ import annotations

from collections.abc import Callable

from google.protobuf.message import Message
from pyspark.sql.connect.dataframe import DataFrame

from sparkloom_protos.errors import PlanError
from sparkloom_protos.v1.service_pb2 import SpreadRows
from sparkloom_protos.v1.training_pb2 import Table
from sparkloom_server.coordinator.api.request import Request
from sparkloom_server.coordinator.spark import plans
from sparkloom_server.coordinator.spark.sessions import Sessions
from sparkloom_server.coordinator.spark.spreading import spread


class OperatorHandlers:
    def __init__(self, sessions: Sessions) -> None:
        self._sessions = sessions

    def spread_rows(self, request: Request, wanted: SpreadRows) -> bytes:
        return self._plan(request, wanted, lambda rows: spread(rows, wanted.partitions))

    def _plan(self, request: Request, wanted: Message, build: Callable[..., DataFrame]) -> bytes:
        """`build` is given each of the message's tables, under its field's name."""
        names = [each.name for each in wanted.DESCRIPTOR.fields if each.message_type is Table.DESCRIPTOR]
        relations = {name: getattr(wanted, name).relation for name in names}
        if not all(relations.values()):
            raise PlanError(f"{wanted.DESCRIPTOR.name} needs a DataFrame for {' and '.join(names)}.")
        with self._sessions.of_caller(request.caller) as session:
            frames = {name: plans.callers_frame(session, each) for name, each in relations.items()}
            return plans.for_the_caller(build(**frames))
