"""A job's record, from its JSON in format 1 to its JSON now."""

from __future__ import annotations

from typing import Any


def job_from_format_1(old: dict[str, Any]) -> dict[str, Any]:
    return old
