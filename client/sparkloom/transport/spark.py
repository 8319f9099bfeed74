"""Everything that the client needs from pyspark, including every use of its private names."""

from __future__ import annotations

import atexit
import copy
import importlib.metadata
import os
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

import grpc
import pyarrow as pa
from google.protobuf.message import Message

import sparkloom_protos
from sparkloom.transport.pieces import pieces
from sparkloom_protos.errors import PlanError, SetupError
from sparkloom_protos.spark_errors import minor_version, release_series, translate
from sparkloom_protos.v1.inference_pb2 import ModelCall
from sparkloom_protos.v1.service_pb2 import Call, Operator, Peer

# We stay in Arrow, so pyspark's doubts about pandas 3 do not apply.
warnings.filterwarnings("ignore", message="PySpark does not yet fully support pandas")

with ExitStack() as _importing:
    # Under `python -c`, pyspark takes itself for a doctest and exits, unless it sees a prompt.
    if not hasattr(sys, "ps1"):
        sys.ps1 = ""
        _importing.callback(delattr, sys, "ps1")
    try:
        from pyspark import __version__ as VERSION
        from pyspark.errors import ParseException, PySparkException
        from pyspark.logger import PySparkLogger
        from pyspark.sql.connect import functions, proto
        from pyspark.sql.connect.client.retries import DefaultPolicy
        from pyspark.sql.connect.expressions import Expression
        from pyspark.sql.connect.functions import col
        from pyspark.sql.connect.plan import LocalRelation, LogicalPlan
        from pyspark.sql.pandas.types import from_arrow_schema
        from pyspark.sql.types import DataType

        from sparkloom_protos.address import Address

        # Users' programs know these by the names that pyspark's own annotations give them.
        if TYPE_CHECKING:
            from pyspark.sql import Column, DataFrame, SparkSession, Window
        else:
            from pyspark.sql.connect.column import Column
            from pyspark.sql.connect.dataframe import DataFrame
            from pyspark.sql.connect.session import SparkSession
            from pyspark.sql.connect.window import Window
    except ImportError as error:
        raise ImportError(
            f"Sparkloom needs a Spark Connect client ({error}). Install sparkloom[client], or "
            "sparkloom[server] to run a server too."
        ) from None

__all__ = ["VERSION", "Column", "DataFrame", "DataType", "SparkSession", "Window", "col", "functions"]

PEER = Peer(protocol_version=sparkloom_protos.PROTOCOL_VERSION, release=sparkloom_protos.__version__)

# The driver holds local rows several times over, in 1 GiB by default. A larger table moves to the executors.
DRIVER_BYTES = 32 << 20


def open_session(url: str) -> SparkSession:
    """A stock session, except that it gives up on a dead server in seconds, not in ten minutes."""
    try:
        session = SparkSession(Address(url))
    except (PySparkException, ValueError):
        # Spark's own message would repeat a token.
        raise PlanError('A server\'s address looks like "sc://host:15002/;key=value".') from None
    session.client.set_retry_policies([DefaultPolicy(max_retries=4, max_backoff=1500)])
    # Its only work is for pyspark.ml, and it would call a local server that has already stopped.
    if on_exit := getattr(session.client, "_on_exit", None):
        atexit.unregister(on_exit)
    # As the stock builder does, so that pyspark.sql.functions make Connect columns.
    os.environ["SPARK_CONNECT_MODE_ENABLED"] = "1"
    SparkSession._set_default_and_active_session(session)
    return session


def too_new_for(spark_version: str) -> str:
    """What to do about it, if this pyspark is. It then asks the server for settings that it lacks."""
    if minor_version(VERSION) <= minor_version(spark_version):
        return ""
    installed = importlib.metadata.packages_distributions().get("pyspark", ["pyspark-client"])[0]
    return (
        f"pyspark {VERSION} is too new for a server with Spark {spark_version}. "
        f"Run: pip install '{installed}=={release_series(spark_version)}'"
    )


def close_session(session: SparkSession, *, release: bool) -> None:
    session.release_session_on_close = release
    session.stop()
    # pyspark closes it again when it is collected. In 4.0 that stops threads which another query is using.
    session.client.close = lambda: None


def stop_logging_errors() -> None:
    """pyspark writes an error that points into a query to standard error, as JSON, and then raises it."""
    for name in ("SQLQueryContextLogger", "DataFrameQueryContextLogger"):
        PySparkLogger.getLogger(name).disabled = True


@contextmanager
def our_errors() -> Iterator[None]:
    try:
        yield
    except (PySparkException, grpc.RpcError) as error:
        raise translate(error) from None


class RpcChannel:
    """Makes single calls with a deadline, on its own gRPC channel, with a session's address and user."""

    def __init__(self, session: SparkSession) -> None:
        self._builder = copy.copy(session.client._builder)
        # Or a new channel would share the session's connection, and with it the wait after a failure.
        self._builder._channel_options = [
            *self._builder._channel_options,
            ("grpc.use_local_subchannel_pool", 1),
        ]
        self.user = session.client._user_id or ""
        self.address = (
            f"sc://{self._builder.endpoint}" if hasattr(self._builder, "endpoint") else "its address"
        )
        self.uses_tls = bool(getattr(self._builder, "uses_tls", False))
        self.channel: grpc.Channel = self._builder.toChannel()

    def reopen(self) -> None:
        """A channel that has failed waits longer and longer before it tries again."""
        self.channel = self._builder.toChannel()

    def execute(self, envelope: Message, session_id: str, seconds: float | None) -> tuple[bytes | None, str]:
        """The Reply's bytes if one came, and the id that changes when the server makes the session anew."""
        request = proto.ExecutePlanRequest(session_id=session_id, client_type=self._builder.userAgent)
        request.user_context.user_id = self.user
        target = request.plan.command if envelope.DESCRIPTOR.name == "Command" else request.plan.root
        target.extension.Pack(envelope)
        stub = proto.SparkConnectServiceStub(self.channel)
        value, server_session_id = None, ""
        for response in stub.ExecutePlan(request, metadata=self._builder.metadata(), timeout=seconds):
            server_session_id = response.server_side_session_id
            if response.arrow_batch.row_count:
                value = pa.ipc.open_stream(response.arrow_batch.data).read_all()[0][0].as_py()
        return value, server_session_id


class _Extension(LogicalPlan):
    def __init__(self, envelope: Message) -> None:
        super().__init__(None)
        self._envelope = envelope

    def plan(self, session: Any) -> proto.Relation:
        relation = proto.Relation()
        relation.extension.Pack(self._envelope)
        return relation


class _Operator(LogicalPlan):
    """It holds its inputs, since pyspark frees a checkpoint with the last plan that reads it."""

    def __init__(self, kind: str, options: Any, tables: Mapping[str, DataFrame]) -> None:
        super().__init__(None)
        self._envelope = Operator(client=PEER, **{kind: options})
        self._inputs = [frame._plan for frame in tables.values()]
        for name, frame in tables.items():
            getattr(getattr(self._envelope, kind), name).relation = relation_bytes(frame)

    def plan(self, session: Any) -> proto.Relation:
        relation = self._create_proto_relation()
        relation.extension.Pack(self._envelope)
        return relation

    @property
    def observations(self) -> dict[str, Any]:
        return {name: each for plan in self._inputs for name, each in plan.observations.items()}


class _RunOnce(LogicalPlan):
    """A session keeps its latest plans that have an id, with all their local rows, however large they are."""

    def plan(self, session: Any) -> proto.Relation:
        relation = self._child.plan(session)
        relation.common.ClearField("plan_id")
        return relation


class _ModelCall(Expression):
    def __init__(self, name: str, call: ModelCall, arguments: Sequence[Expression]) -> None:
        super().__init__()
        self._name = name
        self._call = call
        self._arguments = arguments

    @property
    def children(self) -> Sequence[Expression]:
        return self._arguments

    def to_plan(self, session: Any) -> proto.Expression:
        envelope = Call(client=PEER, call=self._call)
        envelope.call.arguments.extend(each.to_plan(session).SerializeToString() for each in self._arguments)
        expression = proto.Expression()
        expression.extension.Pack(envelope)
        return expression

    def __repr__(self) -> str:
        return f"{self._name}({', '.join(map(repr, self._arguments))})"


class _Choice(Column):
    """Asks for `text_only` until more than its text is used. All its uses share one call, which runs once."""

    def __init__(self, expression: _ModelCall) -> None:
        self._choosing, expression._call = expression, copy.deepcopy(expression._call)
        expression._call.options.text_only = True

    @property
    def _expr(self) -> _ModelCall:
        self._choosing._call.options.ClearField("text_only")
        return self._choosing

    def __getitem__(self, field: Any) -> Column:
        return Column(self._choosing if isinstance(field, str) and field == "text" else self._expr)[field]


def call_column(name: str, call: ModelCall, arguments: Sequence[Column]) -> Column:
    expression, options = _ModelCall(name, call, [argument._expr for argument in arguments]), call.options
    may_skip_score = options.choices and not (options.all_scores or options.HasField("text_only"))
    return _Choice(expression) if may_skip_score else Column(expression)


def select_once(session: SparkSession, table: pa.Table, column: Column) -> pa.Table:
    """Leaves no rows on the driver, where `createDataFrame` would keep them until the session ends."""
    if len(table) and all(map(_needs_no_conversion, table.schema.types)):
        frame = DataFrame(LocalRelation(table), session)
    else:
        frame = arrow_frame(session, table)
    return collect(DataFrame(_RunOnce(frame.select(column)._plan), session))


def _needs_no_conversion(kind: pa.DataType) -> bool:
    if pa.types.is_list(kind) or pa.types.is_struct(kind):
        fields = [kind.field(number) for number in range(kind.num_fields)]
        return bool(fields) and all(_needs_no_conversion(each.type) for each in fields)
    return kind in (pa.string(), pa.binary(), pa.bool_(), pa.int32(), pa.int64(), pa.float32(), pa.float64())


def query_frame(session: SparkSession, envelope: Message) -> DataFrame:
    return DataFrame(_Extension(envelope), session)


def operator_frame(kind: str, options: Any, **tables: DataFrame) -> DataFrame:
    """The lazy result of an operator, whose plan the server builds."""
    return DataFrame(_Operator(kind, options, tables), next(iter(tables.values())).sparkSession)


def source_frame(session: SparkSession, kind: str, options: Any) -> DataFrame:
    """Of an operator that takes no table."""
    return DataFrame(_Operator(kind, options, {}), session)


def arrow_frame(session: SparkSession, table: pa.Table) -> DataFrame:
    """A union of pieces. Spark copies a piece into its tasks, and one large task exhausts the driver."""
    # Without rows, pyspark does not look at the table's own schema.
    schema = None if len(table) else from_arrow_schema(table.schema)
    try:
        frames = [session.createDataFrame(piece, schema) for piece in list(pieces(table))]
    except (PySparkException, ValueError) as error:
        # Spark 4.0 lacks a setting that later clients read, and 4.1 gives it with a unit.
        about_setting = "SQL_CONF_NOT_FOUND" in str(error) or "invalid literal for int()" in str(error)
        if about_setting and (advice := too_new_for(session.version)):
            raise SetupError(advice) from None
        raise
    if table.nbytes > DRIVER_BYTES:
        frames = list(map(checkpoint, frames))
        # pyspark frees a checkpoint with its DataFrame, but our requests outlive that as serialized plans.
        vars(session).setdefault("_sparkloom_checkpoints", []).extend(frames)
    return _union(frames)


def checkpoint(frame: DataFrame, level: Any = None) -> DataFrame:
    """Computes the rows now. Executors keep them for as long as some DataFrame reads the result."""
    with as_active(frame.sparkSession):
        return frame.localCheckpoint(storageLevel=level)


@contextmanager
def as_active(session: SparkSession) -> Iterator[None]:
    """pyspark gives a checkpoint to the thread's active session, which may be another one or none."""
    before, SparkSession._active_session.session = SparkSession.getActiveSession(), session
    try:
        yield
    finally:
        SparkSession._active_session.session = before


def _union(frames: Sequence[DataFrame]) -> DataFrame:
    """By halves, since a plan may not be deeply nested."""
    half = len(frames) // 2
    return _union(frames[:half]).union(_union(frames[half:])) if half else frames[0]


def relation_bytes(frame: DataFrame) -> bytes:
    return frame._plan.plan(frame.sparkSession.client).SerializeToString()


def optimized_plan(frame: DataFrame) -> list[str]:
    """A line for each node, with Spark's estimate of its size."""
    text = frame._explain_string(mode="cost").partition("== Optimized Logical Plan ==")[2]
    return text.partition("== Physical Plan ==")[0].strip().splitlines()


def collect(frame: DataFrame) -> pa.Table:
    return frame._to_table()[0]


def parse_ddl(session: SparkSession, text: str) -> Any:
    try:
        return session.client._analyze(method="ddl_parse", ddl_string=text).parsed
    except ParseException as error:
        reason = str(error).strip().partition(" SQLSTATE")[0]
        raise PlanError(f'schema is not DDL such as "city string, people int": {reason}') from None
