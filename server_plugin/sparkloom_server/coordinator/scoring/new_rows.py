"""Copying only those rows of a scoring job whose keys its output lacks."""

from __future__ import annotations

from collections.abc import Iterable

from pyspark.sql.connect import functions
from pyspark.sql.connect.dataframe import DataFrame
from pyspark.sql.connect.window import Window

from sparkloom_protos.columns import quoted
from sparkloom_server.coordinator.spark import plans
from sparkloom_server.executor.environment import Environment
from sparkloom_server.inference.new_rows import DIFFERS, SCORED, CopyNewRows, NewRows
from sparkloom_server.inference.scoring import OUTPUT_COLUMN, RETRIED
from sparkloom_server.store import codec
from sparkloom_server.store.tables import StoredTable, put_table
from sparkloom_server.training.data.snapshot import CopyEveryRow

_COUNTS = ("already_scored_rows", "repeated_rows", "retried_rows")


def copy_new_rows(
    environment: Environment, folder: str, rows: DataFrame, key: list[str], earlier: Iterable[DataFrame]
) -> tuple[StoredTable, dict[str, int]]:
    """`rows` has the key's columns first. Each of `earlier` has keys, and predictions or errors for them.

    One sort brings each key's rows together, with what is known of it first. A join would need a second pass
    to find repeated keys, and would compute the input again to count it.
    """
    fields, col = rows.schema.toNullable().fields, functions.col
    keys, inputs = fields[: len(key)], [field.name for field in fields[len(key) :]]
    # Spark's hash skips a null, so it alone would not say which input is missing.
    digest = functions.xxhash64(
        *(part for name in inputs for part in (col(name).isNull(), col(name).cast("string")))
    )
    tagged = rows.withColumns({"digest": digest, SCORED: functions.lit(None).cast("boolean")})
    for frame in earlier:
        # For a key's collation, which a file does not keep.
        typed = (
            col(quoted(name)).cast(to.dataType).alias(to.name) for name, to in zip(key, keys, strict=True)
        )
        known = frame.select(*typed, col(OUTPUT_COLUMN)["error"].isNull().alias(SCORED))
        tagged = tagged.unionByName(known, allowMissingColumns=True)
    by_key = Window.partitionBy(*(field.name for field in keys)).orderBy(col(SCORED).desc_nulls_last())
    so_far = by_key.rowsBetween(Window.unboundedPreceding, Window.currentRow)
    told = tagged.withColumns(
        {"known": functions.first(SCORED).over(so_far), "before": functions.lag("digest").over(by_key)}
    )
    scored = col("known").eqNullSafe(True)
    columns = {
        **{name: functions.when(~scored, col(name)) for name in rows.columns},
        RETRIED: col("known").eqNullSafe(False),
        SCORED: scored,
        DIFFERS: col("before") != col("digest"),
    }
    chosen = told.where(col("digest").isNotNull()).select(
        *(each.alias(name) for name, each in columns.items())
    )
    copy = CopyNewRows(environment, CopyEveryRow(environment, folder).copy, key)
    results = plans.collect(plans.map_in_arrow(chosen, columns, copy, plans.RESULT_COLUMN))
    parts: list[NewRows] = [codec.decode(row["result"], NewRows) for row in results]
    table = put_table(environment.store, folder, [block for part in parts for block in part.blocks])
    return table, {name: sum(getattr(part, name) for part in parts) for name in _COUNTS}
