from __future__ import annotations

import json
from collections.abc import Iterable
from typing import Any

from sparkloom.display import interval_plot, notebook
from sparkloom.display.text import cell, text_table
from sparkloom.evaluation import Result
from sparkloom_protos.v1 import comparisons_pb2

_OPTIONAL = ("difference", "low", "high", "verdict")


class Comparison(Result):
    """Some models' metrics on the same rows, and how each model differs from the first.

    Attributes:
        models: Their names. The first is the baseline.
        metric: The one that a promotion goes by.
        figures: A dict for each metric of each model: its `value`, its `difference` from the baseline's, the
            `low` and `high` ends of that difference's 95% confidence interval, and a `verdict` of "better",
            "worse" or "unclear". What does not apply is None.
        slices: The same for each value of the column `by`.
        counts: How many rows there were, and how many were left out for each reason.
        model_counts: For each model, how many rows it failed on, was trained on, or cut short.
        warnings: About those rows, and about metrics that cannot be compared.
    """

    def __init__(self, message: comparisons_pb2.Comparison) -> None:
        super().__init__(message.origin, message.counts, message.warnings)
        self.models: list[str] = [each.title for each in message.models]
        self.metric: str = message.metric
        self.model_counts: list[dict[str, int]] = [dict(sorted(m.counts.items())) for m in message.models]
        self.figures: list[dict[str, Any]] = self._figures(message.figures)
        self.slices: dict[Any, list[dict[str, Any]]] = {
            json.loads(each.value): self._figures(each.figures) for each in message.slices
        }

    def to_dict(self) -> dict[str, Any]:
        """The result as plain values, as `sparkloom compare --json` prints it."""
        slices = [{"value": value, "figures": figures} for value, figures in self.slices.items()]
        own = {"models": self.models, "metric": self.metric, "figures": self.figures, "slices": slices}
        return {**own, "model_counts": self.model_counts, **self._facts}

    def to_pandas(self, *, slices: bool = False) -> Any:
        """The figures, a row each. With slices=True, those of the slices, with a first column "slice"."""
        import pandas as pd

        sliced = [{"slice": value, **figure} for value, figures in self.slices.items() for figure in figures]
        return pd.DataFrame(sliced if slices else self.figures)

    def report(self) -> str:
        """Every metric on all the rows, then the deciding one in each slice, as text."""
        return "\n\n".join(filter(None, [self._title, *map(text_table, self._tables)]))

    def __repr__(self) -> str:
        return self.report()

    def _repr_html_(self) -> str:
        named = {"all rows": self.figures}.items(), ((self._name(v), f) for v, f in self.slices.items())
        intervals = [
            (name if len(self.models) == 2 else f"{name}, {figure['model']}", figure)
            for part in named
            for name, figures in part
            for figure in figures
            if figure["metric"] == self.metric and figure["low"] is not None
        ]
        plot = interval_plot.plot(f"{self.metric}, less that of {self.models[0]}", intervals)
        tables = map(notebook.table, self._tables)
        return notebook.panel(self._title, plot, *tables, notebook.bullets(self.warnings))

    def _figures(self, figures: Iterable[comparisons_pb2.Figure]) -> list[dict[str, Any]]:
        return [
            {"metric": each.metric, "model": self.models[each.model], "rows": each.rows, "value": each.value}
            | {name: getattr(each, name) if each.HasField(name) else None for name in _OPTIONAL}
            for each in figures
        ]

    @property
    def _title(self) -> str:
        return (
            f"Compared on {self.figures[0]['rows'] if self.figures else 0:,} rows (data {self.fingerprint})"
        )

    @property
    def _tables(self) -> list[list[dict[str, Any]]]:
        overall = [{"metric": figure["metric"], **_shown(figure, "value")} for figure in self.figures]
        sliced = [
            {self._heading: self._name(value), "rows": figure["rows"], **_shown(figure, self.metric)}
            for value, figures in self.slices.items()
            for figure in figures
            if figure["metric"] == self.metric
        ]
        return [overall, sliced]


def _shown(figure: dict[str, Any], heading: str) -> dict[str, Any]:
    difference, low, high = (_signed(figure[name]) for name in _OPTIONAL[:3])
    return {
        "model": figure["model"],
        heading: figure["value"],
        "difference": difference,
        "95% interval": low and f"{low} to {high}",
        "verdict": figure["verdict"] or "",
    }


def _signed(value: float | None) -> str:
    return "" if value is None else "+" * (value > 0) + cell(value)
