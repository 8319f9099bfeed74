"""Values and tables as plain text."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from typing import Any


def printable(text: str) -> str:
    """Keeps control characters in a name or a label from driving the terminal."""
    return "".join(each if each.isprintable() or each == "\n" else repr(each)[1:-1] for each in text)


def cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.0f}" if 1e4 <= abs(value) < 1e15 else f"{value:.4g}"
    if isinstance(value, datetime):
        return f"{value.astimezone():%Y-%m-%d %H:%M}"
    if isinstance(value, list | tuple):
        return ", ".join(map(cell, value))
    return "" if value is None else str(value)


def duration(seconds: float) -> str:
    """In its two largest units, such as "3m 07s"."""
    whole = round(seconds)
    for size, unit, smaller, subunit in ((86400, "d", 3600, "h"), (3600, "h", 60, "m"), (60, "m", 1, "s")):
        if whole >= size:
            return f"{whole // size}{unit} {whole % size // smaller:02}{subunit}"
    return f"{whole}s"


def amount(size: int) -> str:
    """Of bytes, in the powers of 1,000 that quotas are set in."""
    for unit, name in ((1e12, "TB"), (1e9, "GB"), (1e6, "MB"), (1e3, "kB")):
        if size >= 0.99995 * unit:
            return f"{size / unit:.1f} {name}"
    return f"{size} B"


def one_line(text: str, width: int) -> str:
    line = " ".join(text.split())
    return line if len(line) <= width else f"{line[: width - 3].rstrip()}..."


def flattened(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested names joined by dots, less the values that are empty."""
    flat: dict[str, Any] = {}
    for name, value in values.items():
        if isinstance(value, Mapping):
            flat |= flattened(value, f"{prefix}{name}.")
        elif value not in (None, "", []):
            flat[prefix + name] = value
    return flat


def text_fields(values: Mapping[str, Any]) -> str:
    return text_grid(flattened(values).items())


def text_table(rows: Sequence[Mapping[str, Any]]) -> str:
    names = list(dict.fromkeys(name for row in rows for name in row))
    return text_grid([names, *([row.get(name) for name in names] for row in rows)]) if rows else ""


def text_grid(rows: Iterable[Iterable[Any]]) -> str:
    grid = [[printable(cell(value)).replace("\n", r"\n") for value in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*grid, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in grid)
