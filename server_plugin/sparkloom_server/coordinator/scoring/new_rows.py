"""Copying only those rows of a scoring job whose keys its output lacks."""

from __future__ import annotations

from collections.abc import Iterable
from functools import reduce

from pyspark.sql.connect import functions
from pyspark.sql.connect.dataframe import DataFrame

from sparkloom_protos.columns import quoted
from sparkloom_server.coordinator.spark import plans
from sparkloom_server.executor.environment import Environment
from sparkloom_server.inference.new_rows import COPIES, DIFFER, SCORED, CopyNewRows, NewRows
from sparkloom_server.inference.scoring import OUTPUT_COLUMN, RETRIED
from sparkloom_server.store import codec
from sparkloom_server.store.tables import StoredTable, put_table
from sparkloom_server.training.data.snapshot import CopyEveryRow

_COUNTS = ("already_scored_rows", "repeated_rows", "retried_rows")


def copy_new_rows(
    environment: Environment, folder: str, rows: DataFrame, key: list[str], earlier: Iterable[DataFrame]
) -> tuple[StoredTable, dict[str, int]]:
    """`rows` has the key's columns first. Each of `earlier` has keys, and predictions or errors for them.

    One grouping does it all. A join would compute the input again to count it, and treats nulls otherwise.
    """
    fields, col = rows.schema.toNullable().fields, functions.col
    keys, inputs = fields[: len(key)], [field.name for field in fields[len(key) :]]
    names = [field.name for field in keys]
    digest = functions.xxhash64(functions.struct(*(col(name).cast("string") for name in inputs)))
    tagged = [
        rows.select(*names, functions.struct(*inputs).alias("inputs"), digest.alias("digest")).withColumn(
            SCORED, functions.lit(None).cast("boolean")
        ),
        *(
            frame.select(
                # For a key's collation, which a file does not keep.
                *(
                    col(quoted(name)).cast(to.dataType).alias(to.name)
                    for name, to in zip(key, keys, strict=True)
                ),
                col(OUTPUT_COLUMN)["error"].isNull().alias(SCORED),
            )
            for frame in earlier
        ),
    ]
    by_key = (
        reduce(lambda first, second: first.unionByName(second, allowMissingColumns=True), tagged)
        .groupBy(*names)
        .agg(
            functions.first("inputs", ignorenulls=True).alias("inputs"),
            functions.max(SCORED).alias(SCORED),
            functions.count("digest").alias(COPIES),
            (functions.min("digest") != functions.max("digest")).alias(DIFFER),
        )
        .where(col(COPIES) > 0)
    )
    scored = col(SCORED).eqNullSafe(True)
    columns = {
        **{name: functions.when(~scored, col(name)) for name in names},
        **{name: functions.when(~scored, col("inputs")[name]) for name in inputs},
        RETRIED: col(SCORED).eqNullSafe(False),
        SCORED: scored,
        COPIES: col(COPIES),
        DIFFER: col(DIFFER),
    }
    chosen = by_key.select(*(column.alias(name) for name, column in columns.items()))
    copy = CopyNewRows(environment, CopyEveryRow(environment, folder).copy, key)
    results = plans.collect(plans.map_in_arrow(chosen, columns, copy, plans.RESULT_COLUMN))
    parts: list[NewRows] = [codec.decode(row["result"], NewRows) for row in results]
    table = put_table(environment.store, folder, [block for part in parts for block in part.blocks])
    return table, {name: sum(getattr(part, name) for part in parts) for name in _COUNTS}
