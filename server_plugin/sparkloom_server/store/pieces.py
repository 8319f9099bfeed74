"""Ranges of a table's rows, and the files that hold their predictions."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from sparkloom_server.store.tables import share, spans

# From a row up to, and without, another.
Range = tuple[int, int]


@dataclass(frozen=True)
class Piece:
    start: int
    stop: int
    # Where the worker wrote it, hidden from readers of the output. Empty if no row goes there.
    draft: str
    failed_rows: int
    truncated_rows: int
    # The most common reason among its failed rows.
    error: str = ""
    # Where in the store the worker wrote its failed rows, if it has any.
    failures: str = ""
    # Those of them that had failed in an earlier job too.
    failed_again_rows: int = 0


def joined(ranges: Iterable[Range]) -> list[Range]:
    """Of ranges that do not overlap."""
    result: list[Range] = []
    for start, stop in sorted(ranges):
        result.append((result.pop()[0] if result and result[-1][1] == start else start, stop))
    return result


def gaps(ranges: list[Range], rows: int) -> list[Range]:
    """What sorted ranges leave of a table."""
    borders = [0, *(border for each in ranges for border in each), rows]
    return [(start, stop) for start, stop in zip(borders[::2], borders[1::2], strict=True) if start < stop]


def size_of(ranges: Iterable[Range]) -> int:
    return sum(stop - start for start, stop in ranges)


def dealt(ranges: list[Range], parts: int) -> list[list[Range]]:
    """In parts of equal size."""
    sizes = np.array([stop - start for start, stop in ranges])
    shares = (spans(sizes, *share(size_of(ranges), part, parts)) for part in range(parts))
    return [[(ranges[n][0] + first, ranges[n][0] + last) for n, first, last in each] for each in shares]
