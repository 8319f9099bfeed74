"""The scoring job that faults are injected into, and its comparison."""

import numpy as np
import pyarrow.parquet as pq
from pyspark.sql import functions

from tests.server.tasks.text.text_models import WORDS


def texts(spark, rows, partitions=1):
    """Of one to eight words, and nearly all different."""
    words = functions.array(*map(functions.lit, WORDS))
    picks = [
        words[functions.pmod(functions.xxhash64("id", functions.lit(n)), functions.lit(len(WORDS)))]
        for n in range(8)
    ]
    length = (1 + functions.col("id") % 8).cast("int")
    text = functions.concat_ws(" ", functions.slice(functions.array(*picks), 1, length))
    return spark.range(0, rows, 1, partitions).withColumn("text", text)


def logits_in(folder):
    """Read as another program would."""
    return logits_of(pq.read_table(folder))


def logits_of(table):
    """Each key must be there once."""
    table = table.sort_by("id")
    assert np.array_equal(table["id"], np.arange(len(table)))
    return np.stack(table["prediction"].combine_chunks().field("logits").to_numpy(zero_copy_only=False))


def assert_same(folder, expected):
    assert [path.name for path in folder.glob("_*") if path.is_file()] == ["_SUCCESS"]
    np.testing.assert_allclose(logits_in(folder), expected, rtol=0, atol=1e-4)
