import math
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sparkloom.ui.charts import Axis, bar_chart, line_chart

_LETTERS = {"k": "e3", "M": "e6", "B": "e9"}


def points_of(line):
    return [tuple(map(float, pair)) for pair in re.findall(r"([-\d.]+),([-\d.]+)", line.path)]


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.lists(st.floats(width=32) | st.floats(), min_size=1, max_size=8))
def test_any_values_fall_within_the_chart_and_each_tick_says_its_own_place(values):
    chart = line_chart("loss", "step", {"training": dict(enumerate(values))})
    assert all(0 <= x <= 100 and 0 <= y <= 100 for x, y in points_of(chart.lines[0]))
    places, texts = zip(*chart.y_ticks, strict=True)
    assert (places[0], places[-1]) == (0, 100) and len(set(texts)) == len(texts) <= 7
    low, high = (float(text[:-1] + _LETTERS.get(text[-1], text[-1])) for text in (texts[0], texts[-1]))
    for dot, value in zip(chart.lines[0].dots, [each for each in values if abs(each) < 1e300], strict=True):
        assert dot.y == pytest.approx(100 * (value - low) / (high - low), abs=0.02)


def test_a_long_curve_is_thinned_but_keeps_its_spikes_and_its_gaps():
    curve = dict.fromkeys(range(50000), 1.0) | {12_345: 4.0, 30_000: math.nan, 40_001: 0.0}
    [line] = line_chart("loss", "step", {"training": curve}).lines
    assert len(points_of(line)) <= 610 and line.path.count("M") == 2
    assert {y for _, y in points_of(line)} == {0, 25, 100}


def test_counts_have_whole_ticks():
    assert [text for _, text in Axis([1, 2], whole=True).ticks] == ["1", "2"]
    chart = bar_chart("rows", {"2027-01-01": 0, "2027-01-02": 1})
    assert [text for _, text in chart.y_ticks] == ["0", "1"] and [bar.y for bar in chart.bars] == [0, 100]
