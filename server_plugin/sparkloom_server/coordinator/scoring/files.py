"""Parquet files of predictions, as Spark and a later job see them."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pyarrow.parquet as pq
from pyspark.sql.connect.dataframe import DataFrame
from pyspark.sql.connect.session import SparkSession

from sparkloom_protos.errors import PlanError
from sparkloom_server.coordinator.scoring.keys import require_columns, spark_columns
from sparkloom_server.coordinator.scoring.output import Output
from sparkloom_server.coordinator.spark import plans
from sparkloom_server.inference.scored_files import ReadFiles
from sparkloom_server.inference.scoring import OUTPUT_COLUMN
from sparkloom_server.spark_versions import arrow_type, spark_type
from sparkloom_server.store.store import Store

_FILES_A_TASK = 16
_ERROR = pa.field(OUTPUT_COLUMN, pa.struct([("error", pa.string())]))


def frame_of(
    session: SparkSession, store: Store, paths: list[str], schema: pa.Schema, slots: int
) -> DataFrame:
    """Spark takes it for a tiny table, so it must not be left to choose a side of a join to broadcast."""
    tasks = max(1, min(len(paths), slots), len(paths) // _FILES_A_TASK)
    # An earlier job's keys may have had nulls where this one's cannot.
    read = ReadFiles(store, paths, pa.schema(arrow_type(spark_type(pa.struct(schema)).toNullable())))
    return plans.map_in_arrow(session.range(0, len(paths), 1, tasks), ["id"], read, read.schema)


def keys_and_errors(schema: pa.Schema) -> pa.Schema:
    return schema.set(len(schema) - 1, _ERROR)


class EarlierFiles:
    """What a folder holds, by its files' footers."""

    def __init__(self, output: Output, schema: pa.Schema) -> None:
        self._output, self._wanted = output, types_of(schema)
        self.names: list[str] = []
        self._has_failures: dict[str, bool] = {}

    @property
    def with_failures(self) -> list[str]:
        return [name for name in self.names if self._has_failures[name]]

    def look(self) -> None:
        """Refuses a file of other columns. Called again, it opens only those that have come since."""
        self.names = self._output.earlier_files()
        unseen = [name for name in self.names if name not in self._has_failures]
        with ThreadPoolExecutor(16) as pool:
            self._has_failures |= zip(unseen, pool.map(self._inspect, unseen), strict=True)

    def _inspect(self, name: str) -> bool:
        try:
            with self._output.store.opened(name) as file:
                parquet = pq.ParquetFile(file)
                found, footer = types_of(parquet.schema_arrow), parquet.metadata
        except (pa.ArrowException, TypeError, ValueError, KeyError):
            raise PlanError(
                f"{self._output.shown_as} holds {name}, which is no Parquet file of predictions. Choose a "
                "folder that is new, or that a scoring job has filled."
            ) from None
        require_columns(self._output.shown_as, found, self._wanted, may_have_more=False)
        groups = map(footer.row_group, range(footer.num_row_groups))
        errors = (
            (group.column(number).statistics, group.num_rows)
            for group in groups
            for number in range(group.num_columns)
            if group.column(number).path_in_schema == f"{OUTPUT_COLUMN}.error"
        )
        return any(rows and not (known and known.null_count == rows) for known, rows in errors)


def types_of(schema: pa.Schema) -> dict[str, str]:
    return {field.name: field.dataType.simpleString() for field in spark_columns(schema)}
