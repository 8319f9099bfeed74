"""The days by which usage is stored. They are UTC's, as 2027-01-31."""

from __future__ import annotations

import time
from collections.abc import Mapping
from typing import Any

from sparkloom_protos.rules import MAX_DAYS

_DAY_SECONDS = 24 * 3600


def day_of(moment: float) -> str:
    return time.strftime("%Y-%m-%d", time.gmtime(moment))


def last_days(count: int) -> list[str]:
    """Oldest first, up to today."""
    now = time.time()
    return [day_of(now - ago * _DAY_SECONDS) for ago in reversed(range(count))]


def added_by_day(so_far: Mapping[str, Any], more: Mapping[str, Any]) -> dict[str, Any]:
    """Keeps only as many days as can be asked for."""
    sums = dict(so_far)
    for day, amount in more.items():
        sums[day] = sums[day] + amount if day in sums else amount
    return dict(sorted(sums.items())[-MAX_DAYS:])
