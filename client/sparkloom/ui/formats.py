"""Values as the pages show them."""

from __future__ import annotations

import json
import re
import time
from collections.abc import Callable, Mapping
from typing import Any

from sparkloom.display import summaries
from sparkloom.display.text import amount, cell, duration, flattened


def number(value: Any) -> str:
    if isinstance(value, int) and not isinstance(value, bool):
        return f"{value:,}"
    return f"{value:,.0f}" if isinstance(value, float) and 1e3 <= abs(value) < 1e15 else cell(value)


def signed(value: float | None) -> str:
    return "" if value is None else "+" * (value > 0) + number(value)


def short(value: float) -> str:
    """For an axis."""
    for limit, letter in ((1e9, "B"), (1e6, "M"), (1e3, "k")):
        if limit <= abs(value) < 1e3 * limit:
            return f"{value / limit:.6g}{letter}"
    return f"{value:.6g}"


def date(seconds: float, form: str = "%Y-%m-%d %H:%M:%S %Z") -> str:
    return summaries.moment(seconds).astimezone().strftime(form)


def ago(seconds: float) -> str:
    minutes = int(time.time() - seconds) // 60
    if not -1 <= minutes < 24 * 60:
        return date(seconds, "%Y-%m-%d")
    return "just now" if minutes < 1 else f"{minutes} min ago" if minutes < 60 else f"{minutes // 60} h ago"


def exact(value: Any) -> str:
    """For a setting, where two that differ must not look the same."""
    if isinstance(value, list):
        return ", ".join(map(exact, value))
    return f"{value:.12g}" if isinstance(value, float) else cell(value)


def names_version(model: str) -> bool:
    return re.fullmatch(r"[^:]+:\d+", model) is not None


def shortened(label: Any) -> str:
    """In its middle, since long labels often differ only at one end."""
    return text if len(text := str(label)) <= 40 else f"{text[:20]}…{text[-19:]}"


def why_waiting(activity: str) -> str:
    """Without the job's place, which has a column of its own."""
    reasons = [each for each in activity.split(", ") if not each.endswith(" in the queue")]
    return ", ".join(reasons) or "for slots to come free"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def counts(values: Mapping[str, int]) -> dict[str, int]:
    return {name.replace("_", " "): count for name, count in sorted(values.items()) if count}


FILTERS: dict[str, Callable[..., Any]] = {
    **{each.__name__: each for each in (number, signed, duration, date, ago, counted, counts)},
    "size": amount,
    **{
        each.__name__: each for each in (exact, summaries.short_commit, names_version, shortened, why_waiting)
    },
    "flattened": flattened,
    "model_title": summaries.model_title,
    "task_name": summaries.task_name,
    "step_unit": summaries.step_unit,
    "pretty_json": lambda value: json.dumps(value, ensure_ascii=False, indent=2, default=str),
}
