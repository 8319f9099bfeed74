"""Differences with their confidence intervals, as an SVG that needs no plotting library."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from sparkloom.display.notebook import as_text

# Blue and orange, which people with any common colour blindness can tell apart.
_COLOURS = {"better": "#1f77b4", "worse": "#d95f02", "unclear": "#888"}
_LABELS, _AXIS, _LINE, _MARGIN = 240, 360, 20, 40
_LONGEST_LABEL = 36


def plot(title: str, figures: Sequence[tuple[str, Mapping[str, Any]]]) -> str:
    """A line for each named figure of a `Comparison`."""
    if not figures:
        return ""
    least = min(0, *(figure["low"] for _, figure in figures))
    most = max(0, *(figure["high"] for _, figure in figures))
    bottom = _LINE * (len(figures) + 1.5)

    def across(value: float) -> float:
        return round(_LABELS + _AXIS * (value - least) / (most - least), 1)

    parts = [
        _text(_LABELS + _AXIS / 2, _LINE / 2, "middle", title),
        f'<path d="M{across(0)} {_LINE}V{bottom}" stroke="currentColor" stroke-dasharray="3"/>',
        _text(across(0), bottom + _LINE / 2, "middle", 0),
    ]
    for end in (least, most):
        if abs(across(end) - across(0)) > _MARGIN:
            parts.append(_text(across(end), bottom + _LINE / 2, "middle", end))
    for number, (name, figure) in enumerate(figures, 2):
        down, colour = _LINE * number, _COLOURS[figure["verdict"]]
        label = name if len(name) <= _LONGEST_LABEL else f"{name[: _LONGEST_LABEL - 3]}..."
        parts += [
            _text(_LABELS - 10, down, "end", label),
            f'<path d="M{across(figure["low"])} {down}H{across(figure["high"])}" stroke="{colour}" '
            'stroke-width="2"/>',
            f'<circle cx="{across(figure["difference"])}" cy="{down}" r="4" fill="{colour}"/>',
        ]
    size = f'width="{_LABELS + _AXIS + _MARGIN}" height="{bottom + _LINE}"'
    return f'<svg xmlns="http://www.w3.org/2000/svg" role="img" {size} font-size="12">{"".join(parts)}</svg>'


def _text(x: float, y: float, anchor: str, value: Any) -> str:
    return f'<text x="{x}" y="{y + 4}" text-anchor="{anchor}" fill="currentColor">{as_text(value)}</text>'
