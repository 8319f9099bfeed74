"""A cascade's agreement against its cost."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from sparkloom.display.text import printable
from sparkloom.display.tracking import optional_module

# Blue and orange, which people with any common colour blindness can tell apart.
_CURVE, _JOB, _ASKED = "#1f77b4", "#d95f02", "#666"


def plot(title: str, report: Mapping[str, Any]) -> Any:
    """From the values of a `CascadeReport`."""
    pyplot = optional_module("matplotlib.pyplot", "notebook")
    ticker = optional_module("matplotlib.ticker", "notebook")
    calls, estimated, certified = (
        [point[name] for point in report["curve"]] for name in ("calls", "estimated", "certified")
    )
    with pyplot.rc_context({"text.parse_math": False}):
        figure, axes = pyplot.subplots(figsize=(7, 4.2), layout="constrained")
        axes.plot(calls, estimated, color=_CURVE, linestyle="--", label="estimate")
        axes.plot(
            calls, certified, color=_CURVE, label=f"bound, with {100 * report['confidence']:.10g}% confidence"
        )
        axes.fill_between(calls, certified, estimated, color=_CURVE, alpha=0.12, linewidth=0)
        axes.axhline(report["agreement"], color=_ASKED, linestyle=":", label="asked for")
        if report["certified"] is not None:
            cost = 1 - (report["spared_rows"] or 0) / report["rows"]
            axes.plot(cost, report["certified"], "o", color=_JOB, label="this job", clip_on=False, zorder=3)
        axes.set(
            title=printable(title),
            xlabel="rows that the large model is asked about",
            ylabel="agreement with the large model",
            xlim=(0, 1),
        )
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter(ticker.FuncFormatter(lambda share, _: f"{100 * share:.6g}%"))
        axes.grid(alpha=0.3)
        figure.legend(loc="outside lower center", ncols=4, frameon=False)
    # Or a notebook would show it twice: as pyplot's open figure, and as the cell's value.
    pyplot.close(figure)
    return figure
