"""All that differs between Spark 4.0 and 4.3. Each difference names the version that ends it."""

from __future__ import annotations

import atexit
import inspect
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import pyarrow as pa
import pyspark
from pyspark.sql.pandas import types

from sparkloom_protos.spark_errors import minor_version

ArrowFunction = Callable[[Iterator[Any]], Iterator[pa.Array]]

# By number, since a gateway's pyspark and its server's Spark may differ.
_PANDAS_ITERATOR_UDF, _ARROW_ITERATOR_UDF = 204, 251


def arrow_type(spark_type: Any) -> pa.DataType:
    # Until 4.2, timestamps are in UTC unasked, and there is no argument for it.
    zone = {"timezone": "UTC"} if minor_version(pyspark.__version__) >= (4, 2) else {}
    return types.to_arrow_type(spark_type, **zone)


def spark_type(arrow_type: pa.DataType) -> Any:
    # The default is False until 4.2.
    return types.from_arrow_type(arrow_type, prefer_timestamp_ntz=True)


def open_session(address: Any, user: str) -> Any:
    """A Connect session that only its owner closes."""
    from pyspark.sql.connect.session import SparkSession

    class Session(SparkSession):
        def __del__(self) -> None:
            """Until 4.2, closing waits for other threads, which may need a lock that the collector holds."""

    session = Session(address, userId=user)
    # Later clients register themselves with atexit, which keeps each alive for as long as we run.
    if on_exit := getattr(session.client, "_on_exit", None):
        atexit.unregister(on_exit)
    return session


def iterator_udf(function: ArrowFunction, server_version: str) -> tuple[Callable[..., Any], int]:
    """The function as that Spark can call it, and its evaluation type."""
    if minor_version(server_version) >= (4, 1):
        return function, _ARROW_ITERATOR_UDF
    return _AsPandasUdf(function), _PANDAS_ITERATOR_UDF


@dataclass(frozen=True)
class _AsPandasUdf:
    """Until 4.1, a column's function must be a pandas UDF.

    pandas has no null struct, and turns integers with a null into floats. So this Spark task's serializer,
    which ends with the task, is told to leave our batches in Arrow. Spark 4.0 has no option for that.
    """

    function: ArrowFunction

    def __call__(self, batches: Iterator[Any]) -> Iterator[Any]:
        from pyspark.sql.pandas.serializers import ArrowStreamPandasUDFSerializer as Serializer

        # The serializer pulls results from this generator, so it is among the callers.
        callers = [frame.f_locals for frame, _ in traceback.walk_stack(inspect.currentframe())]
        serializer = next(each["self"] for each in callers if isinstance(each.get("self"), Serializer))
        if any(each.get("iterator") is batches for each in callers):
            serializer.arrow_to_pandas = lambda column: column.combine_chunks()
        else:  # Another UDF feeds this one.
            batches = map(_from_pandas, batches)
        convert = serializer._create_batch
        for output in self.function(batches):
            # The pandas form is for Spark's checks, and for any UDF that this one feeds.
            is_struct = pa.types.is_struct(output.type)
            shown = (pa.Table.from_struct_array(output) if is_struct else output).to_pandas()
            serializer._create_batch = partial(_keep_arrow, output, shown, convert)
            yield shown


def _keep_arrow(output: pa.Array, shown: Any, convert: Any, result: tuple[Any, pa.DataType]) -> Any:
    return pa.record_batch([output.cast(result[1])], ["_0"]) if result[0] is shown else convert(result)


def _from_pandas(batch: Any) -> Any:
    if isinstance(batch, tuple):
        return tuple(map(_from_pandas, batch))
    if batch.ndim == 1:
        return pa.chunked_array(pa.array(batch)).combine_chunks()
    return pa.Table.from_pandas(batch, preserve_index=False).to_struct_array().combine_chunks()
