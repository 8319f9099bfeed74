"""Pairs of simulated models whose true difference is known, through the server's own tallies and intervals.

`python -m tests.server.evaluation.simulation [TRIALS]` prints the whole table.
"""

import sys
from collections import Counter
from types import SimpleNamespace

import numpy as np
import torch
from scipy import stats

from sparkloom_protos.v1.comparisons_pb2 import Comparison
from sparkloom_server.evaluation.classification import ClassMetrics, single_label_tally
from sparkloom_server.evaluation.comparison import figures_of, objection, resample
from sparkloom_server.evaluation.intervals import GROUPS
from sparkloom_server.evaluation.ranking import CorrelationMetrics
from sparkloom_server.evaluation.regression import RegressionMetrics, regression_tally
from sparkloom_server.evaluation.tallies import Metrics

_POPULATION = 1_000_000


class Classifiers:
    """Four classes of unequal size. The models share most of their noise, as two versions do."""

    scorer, shown = ClassMetrics(), ("accuracy", "f1", "loss")
    own_noise = 0.5

    def draw(self, chance, rows, gain):
        truth = chance.choice(4, rows, p=[0.5, 0.25, 0.15, 0.1])
        shared, signal = chance.normal(size=(rows, 4)), np.eye(4)[truth]
        own = self.own_noise * chance.normal(size=(2, rows, 4))
        return truth, [shared + own[n] + signal * (2 + n * gain * self.own_noise) for n in range(2)]

    def tally(self, outputs, truth):
        return single_label_tally(torch.from_numpy(outputs), torch.from_numpy(truth))


class NearlyEqualClassifiers(Classifiers):
    """They disagree on about one row in sixty."""

    own_noise = 0.04


class Regressors:
    scorer, shown = RegressionMetrics(), ("mse", "r2", "pearson")

    def draw(self, chance, rows, gain):
        truth, shared, *own = chance.normal(size=(4, rows))
        return truth, [truth + 0.5 * shared + 0.4 * (1 - n * gain / 2) * own[n] for n in range(2)]

    def tally(self, outputs, truth):
        return regression_tally(torch.from_numpy(outputs)[:, None], torch.from_numpy(truth))


class Similarities(Regressors):
    scorer, shown = CorrelationMetrics(), ("spearman",)

    def tally(self, outputs, truth):
        return {"scored": np.stack([outputs, truth], 1).tolist()}


class _Auc(Metrics):
    """As a user's metrics_fn gives it, from every row's answer."""

    def compute(self, tally):
        scores, truth = np.array(tally["scored"]).T
        positives = int(truth.sum())
        wins = float(stats.rankdata(scores)[truth > 0].sum()) - positives * (positives + 1) / 2
        return {"auc": wins / (positives * (len(truth) - positives))}


class Rankers(Similarities):
    scorer, shown = _Auc(), ("auc",)

    def draw(self, chance, rows, gain):
        truth, shared, own = np.arange(rows) < 0, chance.normal(size=rows), chance.normal(size=(2, rows))
        while not 0 < truth.sum() < rows:
            truth = chance.random(rows) < 0.3
        return truth * 1.0, [truth * (1.5 + n * gain / 2) + shared + 0.5 * own[n] for n in range(2)]


def compared(kind, truth, outputs, groups, metric, inputs=None):
    task = SimpleNamespace(scorer=kind.scorer, metrics=kind.scorer.compute)
    members = {int(group): groups == group for group in np.unique(groups)}
    models = [
        resample(task, {n: [kind.tally(own[rows], truth[rows])] for n, rows in members.items()}, len(truth))
        for own in outputs
    ]
    figures = figures_of(models, inputs or len(truth), metric, [(), ()])
    return Comparison(models=[{"title": "old"}, {"title": "new"}], metric=metric, figures=figures)


def simulate(kind, rows, gain, trials, *, copies=1, seed=0):
    """For each metric, how often the interval holds the true difference, and how often the second wins."""
    chance, covered, promoted = np.random.default_rng(seed), Counter(), Counter()
    true = dict.fromkeys(kind.shown, 0)
    if gain:
        truth, outputs = kind.draw(chance, _POPULATION, gain)
        old, new = (kind.scorer.compute(kind.tally(each, truth)) for each in outputs)
        true = {name: new[name] - old[name] for name in kind.shown}
    for _ in range(trials):
        (truth, outputs), groups = kind.draw(chance, rows, gain), chance.integers(GROUPS, size=rows)
        truth, groups, *outputs = (np.repeat(each, copies, axis=0) for each in (truth, groups, *outputs))
        comparison = compared(kind, truth, outputs, groups, kind.shown[0], rows)
        for figure in comparison.figures:
            if figure.model and (name := figure.metric) in true:
                comparison.metric = name
                covered[name] += not figure.HasField("low") or figure.low <= true[name] <= figure.high
                promoted[name] += not objection(comparison)
    return {name: (covered[name] / trials, promoted[name] / trials) for name in true}


def main(trials):
    print("models metric rows | a better one: covered, promoted | an equal one: covered, promoted")
    for kind in (Classifiers(), NearlyEqualClassifiers(), Regressors(), Similarities(), Rankers()):
        for rows in (30, 200, 2000):
            better, equal = (simulate(kind, rows, gain, trials, seed=rows) for gain in (0.4, 0))
            for name in kind.shown:
                shares = (f"{share:.1%}" for share in (*better[name], *equal[name]))
                print(type(kind).__name__, name, rows, *shares, flush=True)


if __name__ == "__main__":
    torch.set_num_threads(1)
    main(int(sys.argv[1]) if sys.argv[1:] else 1000)
