"""Brings a result of any size to the client. Spark's driver holds all the rows of a query, in 1 GiB."""

from __future__ import annotations

import math
from collections.abc import Iterator

import pyarrow as pa
from pyspark.sql import types
from pyspark.storagelevel import StorageLevel

from sparkloom.transport import spark
from sparkloom.transport.spark import Column, DataFrame, col, functions

# Rows are measured, and fetched, in blocks of 2 ** _BLOCK_BITS.
_BLOCK_BITS = 4
# Each fetch reads all the kept rows, so more pieces than this are first parted into smaller sets.
_MOST_READS = 8


def batches(frame: DataFrame) -> Iterator[pa.Table]:
    """Runs the query once, keeps its rows on the executors, and gives them in order, in one piece or more."""
    with spark.our_errors():
        fields = list(frame.schema)
        own = [f"_{number}" for number in range(len(fields))]
        block = functions.shiftright(functions.monotonically_increasing_id(), _BLOCK_BITS)
        kept = _kept(frame.toDF(*own).withColumn("block", block))
        each = [_bytes(col(name), field.dataType) for name, field in zip(own, fields, strict=True)]
        # A sum of many terms would nest too deeply.
        size = functions.aggregate(functions.array(*each), functions.lit(0).cast("long"), lambda a, b: a + b)
        sizes = spark.collect(kept.groupBy("block").agg(functions.sum(size).alias("size"))).sort_by("block")
        for rows in _fetched(kept, _pieces(sizes)):
            yield rows.select(own).rename_columns(frame.columns)


def _kept(frame: DataFrame) -> DataFrame:
    return spark.checkpoint(frame, StorageLevel.DISK_ONLY)


def _bytes(cells: Column, kind: types.DataType) -> Column:
    """Roughly. Writing a vector as text would take long."""
    if isinstance(kind, types.ArrayType) and isinstance(kind.elementType, types.NumericType):
        size = 8 * functions.array_size(cells).cast("long")
    else:
        size = functions.octet_length(cells if isinstance(kind, types.BinaryType) else cells.cast("string"))
    return 8 + functions.coalesce(size.cast("long"), functions.lit(0))


def _pieces(sizes: pa.Table) -> list[tuple[int, int]]:
    """The first and the last block of each."""
    pieces, held = [(0, 0)], 0
    for block, size in zip(sizes["block"].to_numpy(), sizes["size"].to_numpy(), strict=True):
        if held and held + size > spark.DRIVER_BYTES:
            pieces.append((int(block), 0))
            held = 0
        pieces[-1], held = (pieces[-1][0], int(block)), held + size
    return pieces


def _fetched(kept: DataFrame, pieces: list[tuple[int, int]]) -> Iterator[pa.Table]:
    step = math.ceil(len(pieces) / _MOST_READS)
    for start in range(0, len(pieces), step):
        some = pieces[start : start + step]
        rows = kept.where(col("block").between(some[0][0], some[-1][1]))
        yield from _fetched(_kept(rows), some) if some[1:] else [spark.collect(rows)]
