"""A shuffle that follows from the seed and the rows' content, however they were partitioned.

Rows are sorted by a hash of their content. Equal rows are numbered and spread out; otherwise they would
fill whole batches and shards. Spark and the coordinator give the same order.
"""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
import pyarrow as pa
from pyspark.sql import Column
from pyspark.sql.connect import functions
from pyspark.sql.connect.dataframe import DataFrame
from pyspark.sql.connect.window import Window

from sparkloom_protos.columns import quoted
from sparkloom_server.inference.cells import ROW_HASH

_CONTENT = "_content"
# 2**32 over the golden ratio: its multiples lie evenly around 2**32 (Knuth, TAOCP 6.4).
_STRIDE = 2654435769


def with_hashes(frame: DataFrame, schema: pa.Schema, seed: int | None) -> DataFrame:
    """Adds each row's hash and, given a seed, what the shuffles need."""
    columns = list(map(_hashable, schema))
    hashes = [functions.xxhash64(*columns).alias(ROW_HASH)]
    if seed is not None:
        hashes.append(functions.xxhash64(functions.lit(str(seed)), *columns).alias(_CONTENT))
    return frame.select("*", *hashes)


def input_hash(schema: pa.Schema, roles: Iterable[str]) -> Column:
    """A file is the same under another path."""
    return functions.xxhash64(
        *(
            functions.col(quoted(field.name, "bytes"))
            if pa.types.is_struct(field.type) and field.type.get_field_index("bytes") >= 0
            else _hashable(field)
            for field in map(schema.field, roles)
        )
    )


def _hashable(field: pa.Field) -> Column:
    column = functions.col(quoted(field.name))
    # Spark refuses to hash a map.
    return column.cast("string") if "map<" in str(field.type) else column


def shuffle_frame(hashed: DataFrame) -> DataFrame:
    copy = functions.row_number().over(Window.partitionBy(_CONTENT).orderBy(_CONTENT)).cast("long") - 1
    order = functions.col(_CONTENT).bitwiseXOR(functions.shiftleft(copy * _STRIDE, 32))
    return hashed.withColumn("_order", order).orderBy("_order").drop(_CONTENT, "_order")


def shuffle_table(hashed: pa.Table) -> pa.Table:
    content = hashed[_CONTENT].to_numpy()
    by_content = np.argsort(content)
    content = content[by_content]
    copy = np.arange(len(content)) - np.searchsorted(content, content)
    return hashed.drop_columns(_CONTENT).take(by_content[np.argsort(content ^ (copy * _STRIDE << 32))])
