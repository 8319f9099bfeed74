"""The interval holds the true difference as often as it says, and is never narrow for want of rows."""

import numpy as np
import pytest
from scipy import stats
from sklearn import metrics

from sparkloom_server.evaluation.comparison import deciding_figures, objection
from sparkloom_server.evaluation.intervals import GROUPS, without_each
from tests.server.evaluation.simulation import (
    Classifiers,
    NearlyEqualClassifiers,
    Rankers,
    Regressors,
    compared,
    simulate,
)

REFERENCES = {
    "accuracy": (Classifiers(), lambda truth, logits: metrics.accuracy_score(truth, logits.argmax(1))),
    "f1": (Classifiers(), lambda truth, logits: metrics.f1_score(truth, logits.argmax(1), average="macro")),
    "r2": (Regressors(), metrics.r2_score),
    "auc": (Rankers(), metrics.roc_auc_score),
}


@pytest.mark.parametrize(
    ("kind", "rows", "gain", "copies"),
    [(Classifiers(), 60, 0.4, 1), (NearlyEqualClassifiers(), 100, 0, 1), (Regressors(), 40, 0, 10)],
)
def test_it_covers_the_truth_and_an_equal_model_is_seldom_promoted(kind, rows, gain, copies):
    for covered, promoted in simulate(kind, rows, gain, 150, copies=copies).values():
        assert covered >= 0.92
        assert promoted > 0 if gain else promoted <= 0.05


@pytest.mark.parametrize("metric", REFERENCES)
def test_it_agrees_with_scikit_learn_and_scipys_paired_bootstrap(metric):
    (kind, score), chance = REFERENCES[metric], np.random.default_rng(0)
    truth, (old, new) = kind.draw(chance, 600, 0.4)

    def difference(rows):
        return score(truth[rows], new[rows]) - score(truth[rows], old[rows])

    rows = np.arange(len(truth))
    found = stats.bootstrap([rows], difference, n_resamples=300, method="percentile", rng=chance)
    widths = []
    for _ in range(10):
        groups = chance.integers(GROUPS, size=len(truth))
        baseline, figure = deciding_figures(compared(kind, truth, (old, new), groups, metric))
        assert (baseline.value, figure.difference) == pytest.approx((score(truth, old), difference(rows)))
        widths.append(figure.high - figure.low)
    assert np.mean(widths) == pytest.approx(2 * 1.96 * found.standard_error, rel=0.2)


def with_wins(rows, wins):
    """The second model is right on every row, and the first on all but `wins`."""
    truth = np.arange(rows) % 4
    old = np.eye(4)[np.where(np.arange(rows) < wins, (truth + 1) % 4, truth)]
    return compared(Classifiers(), truth, (old, np.eye(4)[truth]), np.arange(rows) % GROUPS, "accuracy")


@pytest.mark.parametrize(("rows", "wins"), [(20, 0), (640, 0), (20, 20), (640, 640)])
def test_rows_that_all_say_the_same_give_no_less_than_the_exact_interval(rows, wins):
    figure, exact = deciding_figures(with_wins(rows, wins))[1], stats.binomtest(wins, rows).proportion_ci()
    assert figure.low <= exact.low and figure.high >= exact.high
    assert figure.high - figure.low < 15 / rows and figure.high <= 1


def test_a_handful_of_wins_is_no_evidence_as_in_the_sign_test():
    promoted = [wins for wins in range(9) if not objection(with_wins(1000, wins))]
    assert promoted == [wins for wins in range(9) if 0.5**wins < 0.05]
    assert "at least 20 different inputs" in objection(with_wins(19, 19))


def test_each_part_is_left_out_once():
    for count in (1, 2, 7):
        parts = [2**number for number in range(count)]
        assert list(without_each(parts, sum)) == [sum(parts) - part for part in parts]
