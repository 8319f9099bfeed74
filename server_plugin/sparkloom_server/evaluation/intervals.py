"""Confidence intervals for the difference between two models, for any metric.

Rows are dealt into groups by a hash of their input, so the groups are independent samples and copies of a
row stay together. The variance is the delete-a-group jackknife's, which needs only each group's tally.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import numpy as np

T = TypeVar("T")

CONFIDENCE = 0.95
GROUPS = 64
FEWEST_INPUTS = 20
_FEWEST_GROUPS = 8
_TAIL = (1 - CONFIDENCE) / 2
# Of a metric's value. Sums in another order differ by less.
_ROUNDING = 1e-12


def without_each(parts: Sequence[T], add: Callable[[list[T]], T], rest: Sequence[T] = ()) -> Iterator[T]:
    """The sum of all the parts but one, for each in turn. Halving keeps that from being quadratic."""
    if len(parts) == 1:
        yield add([*rest])
        return
    first, second = parts[: len(parts) // 2], parts[len(parts) // 2 :]
    yield from without_each(first, add, [add([*rest, *second])])
    yield from without_each(second, add, [add([*rest, *first])])


def margin(baseline: float, value: float, replicates: Sequence[float], inputs: int) -> float | None:
    """Half the width of the interval. `replicates` are the difference without each group in turn."""
    from scipy import stats

    groups = len(replicates)
    if inputs < FEWEST_INPUTS or groups < _FEWEST_GROUPS:
        return None
    if not np.isfinite([baseline, value, *replicates]).all():
        return None
    squares = (np.array(replicates) - np.mean(replicates)) ** 2
    error, size = math.sqrt(squares.sum() * (groups - 1) / groups), max(abs(baseline), abs(value))
    if error <= _ROUNDING * size:
        # The rule of three: rows that differ may be that common, and still be missing from this sample.
        return -math.log(_TAIL) / inputs * (max(1, size) + abs(value - baseline))
    # Satterthwaite's degrees of freedom. They are few if a handful of rows make all the difference.
    unevenness = ((squares / squares.sum()) ** 2).sum() - 1 / groups
    return error * float(stats.t.isf(_TAIL, 2 / max(unevenness, 2 / (groups - 1))))
