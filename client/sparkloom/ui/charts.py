"""Where a chart's lines, bars and ticks go, in percent of its area. templates/charts.html draws them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

from sparkloom.ui.formats import number, short

Point = tuple[float, float]

_MOST_POINTS, _MOST_DOTS, _TICKS = 600, 60, 4


class Mark(NamedTuple):
    x: float
    y: float
    text: str


class Line(NamedTuple):
    name: str
    # Its place among the curves that were given, so that a job has one colour in all charts.
    colour: int
    path: str
    dots: list[Mark]
    last: float


@dataclass(frozen=True)
class Chart:
    title: str
    # What the horizontal axis counts.
    across: str
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    lines: Sequence[Line] = ()
    bars: Sequence[Mark] = ()
    total: str = ""


class Axis:
    """From a round number at or below the values to one at or above them."""

    def __init__(self, values: Sequence[float], *, whole: bool = False) -> None:
        low, high = min(values, default=0), max(values, default=0)
        if high - low <= 1e-5 * abs(high):
            margin = 1 if whole else abs(high) / 10 or 1
            low, high = low and low - margin, high + margin
        rough = max((high - low) / _TICKS, whole)
        unit = 10.0 ** math.floor(math.log10(rough))
        step = next(unit * each for each in (1, 2, 5, 10) if unit * each >= rough * 0.999)
        # Rounded first, since 0.3 / 0.1 is a little less than 3.
        first, last = math.floor(round(low / step, 6)), math.ceil(round(high / step, 6))
        self._low, self._span = first * step, (last - first) * step
        self.ticks = [(self.place(each * step), short(each * step)) for each in range(first, last + 1)]

    def place(self, value: float) -> float:
        return round(100 * (value - self._low) / self._span, 2)


def line_chart(title: str, across: str, curves: Mapping[str, Mapping[int, float]]) -> Chart:
    points = [point for curve in curves.values() for point in curve.items()]
    x = Axis([step for step, _ in points], whole=True)
    y = Axis([value for _, value in points if _can_draw(value)])
    lines = []
    for colour, (name, curve) in enumerate(curves.items()):
        # A value that is not a number leaves a gap.
        groups = groupby(curve.items(), lambda point: _can_draw(point[1]))
        runs: list[list[Point]] = [list(run) for drawn, run in groups if drawn]
        stride = math.ceil(2 * len(curve) / _MOST_POINTS)
        path = "".join(
            "M" + " ".join(f"{x.place(a)},{y.place(b)}" for a, b in _thinned(run, stride)) for run in runs
        )
        dotted = [point for run in runs for point in run if len(curve) <= _MOST_DOTS or len(run) == 1]
        dots = [Mark(x.place(a), y.place(b), f"{name}, {across} {a:,}: {number(b)}") for a, b in dotted]
        if curve:
            lines.append(Line(name, colour, path, dots[-_MOST_DOTS:], curve[max(curve)]))
    return Chart(title, across, x.ticks, y.ticks, lines)


def bar_chart(title: str, days: Mapping[str, float], shown: Callable[[float], str] = number) -> Chart:
    """Of amounts by ISO date."""
    y = Axis([0, *days.values()], whole=all(isinstance(each, int) for each in days.values()))
    middles = {day: round(100 * (place + 0.5) / len(days), 2) for place, day in enumerate(days)}
    bars = [Mark(middles[day], y.place(value), f"{day}: {shown(value)}") for day, value in days.items()]
    named = list(days)[:: -math.ceil(len(days) / _TICKS)]
    x_ticks = [(middles[day], day[5:]) for day in named]
    return Chart(title, "day, in UTC", x_ticks, y.ticks, bars=bars, total=shown(sum(days.values())))


def _can_draw(value: float) -> bool:
    """The difference of two such values is finite too."""
    return abs(value) < 1e300


def _thinned(points: list[Point], stride: int) -> Iterator[Point]:
    """The lowest and the highest of each stretch, so that no spike is lost."""
    for start in range(0, len(points), stride):
        by_value = sorted(points[start : start + stride], key=lambda point: point[1])
        yield from sorted({by_value[0], by_value[-1]})
