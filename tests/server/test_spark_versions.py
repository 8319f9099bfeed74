"""On Spark 4.0 a model is a pandas UDF, which Spark chains with a user's. See `make test-spark`."""

from collections.abc import Iterator

import pandas as pd
from pyspark.sql import functions


def test_a_model_between_two_pandas_udfs(loom, topics):
    def lower(batches: Iterator[pd.Series]) -> Iterator[pd.Series]:
        return map(lambda texts: texts.str.lower(), batches)  # noqa: C417

    def label(batches: Iterator[pd.DataFrame]) -> Iterator[pd.Series]:
        return (each["label"] for each in batches)

    lower, label = (functions.pandas_udf(each, "string") for each in (lower, label))
    rows = loom.spark.createDataFrame([("CAT DOG",), (None,)], "text string").coalesce(1)
    expected = topics.predict(["cat dog"])[0]["label"]
    [(first,), (second,)] = rows.select(topics(lower("text"))).collect()
    assert (first.label, second) == (expected, None)
    assert rows.select(label(topics(lower("text")))).collect() == [(expected,), (None,)]
