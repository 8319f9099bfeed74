"""From each model's metrics on the same rows to their differences, and whether those justify a promotion."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from sparkloom_protos.errors import UserCodeError
from sparkloom_protos.rules import greater_is_better
from sparkloom_protos.v1.comparisons_pb2 import Comparison, Figure
from sparkloom_server.evaluation.intervals import CONFIDENCE, FEWEST_INPUTS, margin, without_each
from sparkloom_server.evaluation.tallies import Evaluable, Tally, add_tallies
from sparkloom_server.evaluation.texts import text_metrics

BETTER, WORSE, UNCLEAR = "better", "worse", "unclear"
# Two of these cannot differ by more than 1.
_SHARE = re.compile(r"(\w+_)?(accuracy|f1|precision|recall|exact_match|auc|map|mrr|ndcg|rouge\w*)(@\d+)?")
Measure = Callable[[Evaluable, Tally], dict[str, float]]


@dataclass(frozen=True)
class Resampled:
    """One model's metrics on some rows."""

    rows: int
    values: dict[str, float]
    # The same, without each group of the rows in turn.
    replicates: list[dict[str, float]]


def every_metric(task: Evaluable, tally: Tally) -> dict[str, float]:
    return task.metrics(tally) | text_metrics(tally)


def metrics_of_part(task: Evaluable, tally: Tally) -> dict[str, float]:
    """None where a part of the data is too poor for them, as one with a single class is for an AUC."""
    try:
        return every_metric(task, tally) if tally else {}
    except (ArithmeticError, UserCodeError):
        return {}


def resample(
    task: Evaluable,
    groups: Mapping[int, list[Tally]],
    rows: int,
    metrics: Measure = every_metric,
) -> Resampled:
    add, merged = partial(add_tallies, task), dict[int, list[Tally]]()
    for group, tallies in groups.items():
        merged.setdefault(group % task.scorer.groups, []).extend(tallies)
    parts = [add(merged[group]) for group in sorted(merged)]
    replicates = [metrics_of_part(task, tally) for tally in without_each(parts, add)]
    return Resampled(rows, metrics(task, add(parts)), replicates)


def figures_of(
    models: Sequence[Resampled], inputs: int, main: str, unlike: Sequence[Collection[str]]
) -> Iterator[Figure]:
    """`unlike` has, for each model, the metrics that do not mean for it what they mean for the first."""
    first, names = models[0], dict.fromkeys(name for model in models for name in model.values)
    for name in sorted(names, key=lambda name: name != main):
        for number, model in enumerate(models):
            if name not in model.values:
                continue
            figure = Figure(model=number, metric=name, rows=model.rows, value=model.values[name])
            if number and name in first.values and name not in unlike[number]:
                _add_difference(figure, first, model, inputs)
            yield figure


def _add_difference(figure: Figure, first: Resampled, model: Resampled, inputs: int) -> None:
    name, baseline = figure.metric, first.values[figure.metric]
    pairs = zip(first.replicates, model.replicates, strict=True)
    replicates = [ours.get(name, math.nan) - theirs.get(name, math.nan) for theirs, ours in pairs]
    figure.difference, figure.verdict = figure.value - baseline, UNCLEAR
    if (half := margin(baseline, figure.value, replicates, inputs)) is not None:
        most = 1 if _SHARE.fullmatch(name) and 0 <= baseline <= 1 and 0 <= figure.value <= 1 else math.inf
        figure.low, figure.high = max(-most, figure.difference - half), min(most, figure.difference + half)
        if abs(figure.difference) > half:
            figure.verdict = BETTER if (figure.difference > 0) == greater_is_better(name) else WORSE


def deciding_figures(comparison: Comparison) -> list[Figure]:
    return [figure for figure in comparison.figures if figure.metric == comparison.metric]


def objection(comparison: Comparison) -> str:
    """Why the last model has not been shown to be better than the first. Empty if it has, or has no rival."""
    baseline, candidate, metric = comparison.models[0], comparison.models[-1], comparison.metric
    if failed := candidate.counts.get("newly_failed_rows"):
        return f"{candidate.title} fails on {failed:,} row(s) that {baseline.title} answers."
    if not comparison.figures:
        return "No row is left to compare on. Pass rows that no version was trained on."
    if len(comparison.models) == 1:
        return ""
    figure = deciding_figures(comparison)[-1]
    if not figure.HasField("difference"):
        return f"The {metric} of {candidate.title} cannot be compared with that of {baseline.title}."
    if not figure.HasField("low"):
        return (
            f"The {figure.rows:,} row(s) give no interval for {metric}. That takes at least {FEWEST_INPUTS} "
            "different inputs, and a metric that is a finite number."
        )
    if figure.verdict == BETTER:
        return ""
    judged = "worse" if figure.verdict == WORSE else "not clearly better"
    return (
        f"{candidate.title} is {judged} than {baseline.title}: its {metric} differs by "
        f"{figure.difference:+.4g}, with a {CONFIDENCE:.0%} interval of "
        f"{figure.low:+.4g} to {figure.high:+.4g}."
    )
