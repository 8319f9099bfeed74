"""Each tool's time relative to the first one's, as bars."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from benchmarks.speed.turns import median_ratio


def draw(by_work: dict[str, list[dict]], target: Path) -> None:
    heights = [len(results) + 1 for results in by_work.values()]
    figure = Figure(figsize=(7.5, 0.5 + 0.3 * sum(heights)), layout="constrained")
    panels = figure.subplots(len(heights), squeeze=False, height_ratios=heights)[:, 0]
    for axes, (work, results) in zip(panels, by_work.items(), strict=True):
        ratios = {result["name"]: median_ratio(result, results[0]) for result in results}
        names = sorted(ratios, key=ratios.get, reverse=True)
        colours = ["#d9591e" if name.startswith("Sparkloom") else "#9aa3ad" for name in names]
        bars = axes.barh(names, [ratios[name] for name in names], color=colours)
        axes.bar_label(bars, fmt="%.2f", padding=3)
        axes.set_title(work.capitalize(), loc="left", fontweight="bold")
        axes.set(xmargin=0.12, xticks=[])
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(target)
