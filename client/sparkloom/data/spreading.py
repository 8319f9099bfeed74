"""Giving every slot a part of an input that Spark would read in too few partitions."""

from __future__ import annotations

import re
from dataclasses import dataclass

from pyspark.sql.connect import functions

from sparkloom.transport.spark import DataFrame, optimized_plan

# Spreading reads the input twice, so it must be a plain scan.
_PLAIN = {
    "Filter",
    "GlobalLimit",
    "LocalLimit",
    "LocalRelation",
    "Project",
    "Range",
    "Relation",
    "Repartition",
}
_UNITS = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"]
_NODE = re.compile(rf"[ +-]*([A-Za-z]+)(.*)Statistics\(sizeInBytes=([\d.E+]+) ({'|'.join(_UNITS)})")
# Spark splits more than this by itself.
_MOST_BYTES = 256 << 20
_PLACE = "_sparkloom_place"


@dataclass(frozen=True)
class Scan:
    size: int
    partitions: int


def small_scan(frame: DataFrame) -> Scan | None:
    """From Spark's plan, without running a task. None unless it may have few partitions."""
    nodes = [] if frame.isStreaming else [_NODE.match(line) for line in optimized_plan(frame)]
    found = [each.groups() for each in nodes if each and each[1] in _PLAIN]
    if not nodes or len(found) < len(nodes):
        return None
    limits = [each for each in found if each[0] == "GlobalLimit"]
    # A filter leaves Spark's figure as it is, and a limit makes its own.
    name, _, number, unit = limits[0] if limits else found[-1]
    if (size := int(float(number) * 1024 ** _UNITS.index(unit))) > _MOST_BYTES:
        return None
    if counts := [int(rest.split(",")[0]) for each, rest, *_ in found if each == "Repartition"]:
        return Scan(size, counts[0])
    if limits:
        return Scan(size, 1)
    return Scan(size, len(frame.inputFiles())) if name == "Relation" else None


def spread(frame: DataFrame, partitions: int) -> DataFrame:
    """In ranges, so that the rows keep their order and `show` scores only the first."""
    numbered = frame.select("*", functions.monotonically_increasing_id().alias(_PLACE))
    dealt = numbered.repartitionByRange(partitions, _PLACE).sortWithinPartitions(_PLACE).drop(_PLACE)
    # Always true. Spark moves no filter past it, or else one on a prediction would run before the shuffle.
    return dealt.where(functions.monotonically_increasing_id() >= 0)
