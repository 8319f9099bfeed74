"""Giving every slot a part of an input that Spark would read in too few partitions."""

from __future__ import annotations

import re
from contextlib import suppress

from pyspark.errors import PySparkException

from sparkloom.transport.spark import DataFrame, operator_frame, optimized_plan
from sparkloom_protos.v1.inference_pb2 import SmallInput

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
# Set by the plugin. Without it, a row would get the file of a later row in its task, as a model reads ahead.
_KEEPS_FILES = "sparkloom.keepsInputFiles"


def small_scan(frame: DataFrame) -> SmallInput | None:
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
        return SmallInput(size_bytes=size, partitions=counts[0])
    if limits:
        return SmallInput(size_bytes=size, partitions=1)
    if name != "Relation":
        return None
    files = len(frame.inputFiles())
    return SmallInput(size_bytes=size, partitions=files) if files < 2 or _keeps_files(frame) else None


def _keeps_files(frame: DataFrame) -> bool:
    with suppress(PySparkException):  # Managed services forbid most settings.
        return bool(frame.sparkSession.conf.get(_KEEPS_FILES, ""))
    return False


def spread(frame: DataFrame, partitions: int) -> DataFrame:
    dealt = operator_frame("spread_rows", {"partitions": partitions}, rows=frame)
    try:
        _ = dealt.schema
    except PySparkException:  # The server forbids java_method, or the plan holds too many local rows.
        return frame
    return dealt
