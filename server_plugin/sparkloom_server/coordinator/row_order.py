"""A shuffle that follows from the seed and the rows' content, however they were partitioned.

Rows are sorted by a hash of their content. Equal rows are numbered and spread out; otherwise they would
fill whole batches and shards. Spark and the coordinator give the same order.
"""

from __future__ import annotations

import numpy as np
import pyarrow as pa
from pyspark.sql.connect import functions
from pyspark.sql.connect.dataframe import DataFrame
from pyspark.sql.connect.window import Window

from sparkloom_protos.columns import quoted

_CONTENT = "_content"
# 2**32 over the golden ratio: its multiples lie evenly around 2**32 (Knuth, TAOCP 6.4).
_STRIDE = 2654435769


def with_content_hash(frame: DataFrame, roles: list[str], seed: int) -> DataFrame:
    columns = [functions.col(quoted(role)) for role in roles]
    signed_seed = functions.lit(seed - (1 << 64) if seed >> 63 else seed)
    return frame.select(*columns, functions.xxhash64(signed_seed, *columns).alias(_CONTENT))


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
