"""Giving every slot a part of an input that Spark would read in too few partitions."""

from __future__ import annotations

from pyspark.sql.connect import functions
from pyspark.sql.connect.dataframe import DataFrame

_PLACE = "_sparkloom_place"
# A shuffle loses what these functions give. So each row takes it along, and hands it back to Spark.
_FILE = {
    f"_sparkloom_{name}": name
    for name in ("input_file_name", "input_file_block_start", "input_file_block_length")
}
_RESTORE_FILE = (
    "{1} < 0 OR java_method('org.apache.spark.rdd.InputFileBlockHolder', 'set', {0}, {1}, {2}) IS NOT NULL"
).format(*_FILE)


def spread(frame: DataFrame, partitions: int) -> DataFrame:
    """In ranges, so that the rows keep their order and `show` scores only the first."""
    added = {_PLACE: "monotonically_increasing_id", **_FILE}
    numbered = frame.select("*", *(functions.expr(f"{call}()").alias(name) for name, call in added.items()))
    dealt = numbered.repartitionByRange(partitions, _PLACE).sortWithinPartitions(_PLACE)
    # Always true. Spark moves no filter past it, or else one on a prediction would run before the shuffle.
    restoring = functions.expr(f"monotonically_increasing_id() >= 0 AND ({_RESTORE_FILE})")
    return dealt.where(restoring).drop(*added)
