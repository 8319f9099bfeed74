"""The coordinator as a Connect client of its own server. Every use of pyspark's private names is here."""

from __future__ import annotations

import atexit
import logging
import os
import re
import sys
import threading
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import pyarrow as pa
from google.protobuf import any_pb2
from pyspark.errors import PySparkException
from pyspark.serializers import CloudPickleSerializer
from pyspark.sql.connect import proto
from pyspark.sql.connect.client import DefaultChannelBuilder
from pyspark.sql.connect.client.retries import DefaultPolicy
from pyspark.sql.connect.dataframe import DataFrame
from pyspark.sql.connect.plan import LogicalPlan
from pyspark.sql.connect.session import SparkSession
from pyspark.sql.connect.types import pyspark_types_to_proto_types
from pyspark.sql.pandas.types import from_arrow_type, to_arrow_type
from pyspark.util import PythonEvalType

from sparkloom_protos.columns import quoted
from sparkloom_protos.errors import SparkloomError
from sparkloom_protos.spark_errors import translate
from sparkloom_server.coordinator.cluster import Cluster
from sparkloom_server.coordinator.shim_socket import Caller
from sparkloom_server.tokens import OWN_USER

log = logging.getLogger(__name__)

PYTHON_VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"
RESULT_COLUMN = pa.schema([("result", pa.binary())])
_label = ContextVar("label", default="")
_SESSION_LOST = re.compile(r"INVALID_HANDLE\.SESSION_")


class Sessions:
    def __init__(self, cluster: Cluster, folder: Path) -> None:
        self._cluster = cluster
        # Outlives this process, so that the next one can stop what this one left running.
        self._ledger = folder / "sessions"
        self._by_owner: dict[str, SparkSession] = {}
        self._lock = threading.Lock()

    def release_orphans(self) -> None:
        for session_id in self._ledger.read_text().split() if self._ledger.exists() else []:
            session = self._join(OWN_USER, session_id)
            with suppress(PySparkException):
                session.interruptAll()
                session.client.release_session()
            session.client.close()
        self._ledger.unlink(missing_ok=True)

    @contextmanager
    def for_jobs(self, owner: str) -> Iterator[SparkSession]:
        """One lasting session an owner: apart from any client's artifacts, and with warm Python workers."""
        with self._lock:
            if owner not in self._by_owner:
                session_id = str(uuid.uuid4())
                with self._ledger.open("a") as ledger:
                    print(session_id, file=ledger)
                self._by_owner[owner] = self._join(OWN_USER, session_id)
            session = self._by_owner[owner]
        try:
            yield session
        except PySparkException as error:
            if _SESSION_LOST.search(str(error)):
                with self._lock:
                    if self._by_owner.get(owner) is session:
                        del self._by_owner[owner]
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
        session = SparkSession(address, userId=user)
        session.release_session_on_close = False
        session.client.set_retry_policies([DefaultPolicy(max_retries=4, max_backoff=1000)])
        # This registration would keep every caller's client alive for as long as we run.
        atexit.unregister(session.client._on_exit)
        return session


_stock_token = os.environ.pop("SPARK_CONNECT_AUTHENTICATE_TOKEN", None)


def explain(error: PySparkException) -> SparkloomError:
    from sparkloom_server.executor.site import missing_package

    if missing := re.search(r"ModuleNotFoundError: No module named '(\w+)", str(error)):
        return missing_package(missing[1])
    return translate(error)


class _Given(LogicalPlan):
    def __init__(self, relation: proto.Relation) -> None:
        super().__init__(None)
        self._relation = relation

    def plan(self, session: Any) -> proto.Relation:
        return self._relation


@contextmanager
def labelled(text: str) -> Iterator[None]:
    """Names, in the Spark UI, the stages that this thread plans meanwhile."""
    previous = _label.set(" ".join(text.split()))
    try:
        yield
    finally:
        _label.reset(previous)


def callers_frame(session: SparkSession, relation: bytes) -> DataFrame:
    return _for_the_shim(session, "StockRelation", relation)


def _for_the_shim(session: SparkSession, name: str, value: bytes) -> DataFrame:
    wrapped = any_pb2.Any(type_url=f"type.googleapis.com/sparkloom.v1.{name}", value=value)
    return DataFrame(_Given(proto.Relation(extension=wrapped)), session)


def arrow_type(field: Any) -> pa.DataType:
    return to_arrow_type(field.dataType, timezone="UTC")


def map_in_arrow(
    frame: DataFrame,
    columns: Iterable[str],
    function: Callable[..., Any],
    schema: pa.Schema,
    *,
    barrier: bool = False,
) -> DataFrame:
    """As DataFrame.mapInArrow, without its round trip to learn the columns."""
    udf = _udf(function, pa.struct(schema), PythonEvalType.SQL_MAP_ARROW_ITER_UDF)
    for name in columns:
        udf.arguments.add().unresolved_attribute.unparsed_identifier = quoted(name)
    mapped = proto.MapPartitions(input=relation_of(frame), func=udf, is_barrier=barrier)
    relation = proto.Relation(map_partitions=mapped)
    if label := _label.get():
        payload = f"{label}\n".encode() + relation.SerializeToString()
        return _for_the_shim(frame.sparkSession, "LabelledRelation", payload)
    return DataFrame(_Given(relation), frame.sparkSession)


def relation_of(frame: DataFrame) -> proto.Relation:
    return frame._plan.plan(frame.sparkSession.client)


def collect(frame: DataFrame) -> list[dict[str, Any]]:
    return frame._to_table()[0].to_pylist()


def column_function(
    function: Callable[..., Any], output: pa.DataType
) -> proto.CommonInlineUserDefinedFunction:
    return _udf(function, output, PythonEvalType.SQL_SCALAR_ARROW_ITER_UDF)


def call_expression(udf: proto.CommonInlineUserDefinedFunction, name: str, arguments: list[bytes]) -> bytes:
    udf.function_name = name
    udf.arguments.extend(proto.Expression.FromString(argument) for argument in arguments)
    return proto.Expression(common_inline_user_defined_function=udf).SerializeToString()


def one_value(value: bytes) -> bytes:
    """A serialized relation that Spark returns without running a task."""
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, RESULT_COLUMN) as writer:
        writer.write_batch(pa.record_batch([[value]], RESULT_COLUMN))
    return proto.Relation(
        local_relation=proto.LocalRelation(data=sink.getvalue().to_pybytes())
    ).SerializeToString()


def _udf(
    function: Callable[..., Any], output: pa.DataType, eval_type: int
) -> proto.CommonInlineUserDefinedFunction:
    spark_type = from_arrow_type(output)
    python_udf = proto.PythonUDF(
        output_type=pyspark_types_to_proto_types(spark_type),
        eval_type=eval_type,
        command=CloudPickleSerializer().dumps((function, spark_type)),
        python_ver=PYTHON_VERSION,
    )
    return proto.CommonInlineUserDefinedFunction(
        function_name="sparkloom", deterministic=True, python_udf=python_udf
    )
