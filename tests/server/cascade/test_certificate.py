"""The promise, by simulation and by exact calculation, with made-up students."""

import itertools
import math
from fractions import Fraction

import numpy as np
import pytest
from scipy.stats import binom

from sparkloom_server.cascade.certificate import (
    FAILED,
    UNASKED,
    Promise,
    Trial,
    allowed,
    certify,
    fewest_unseen,
    most_unseen,
    tolerated,
)
from tests.server.cascade.simulation import settle

RUNS, ROWS = 1000, 2000
# How likely each is to be wrong, from its surest row at 0 to its least sure at 1.
STUDENTS = {
    "good": lambda place: 0.01 + 0.4 * place**4,
    "useless": lambda place: 0.75 + 0 * place,
    "confidently wrong": lambda place: np.where(place < 0.06, 1, 0.01),
    "wrong on a stretch": lambda place: np.where((place > 0.5) & (place < 0.6), 1, 0),
}


def simulate(student, promise, rate, *, runs=RUNS, rows=ROWS, shares=(0.25,) * 4, ordered=False, failing=0):
    for seed in range(runs):
        chance = np.random.default_rng(seed)
        truth = chance.choice(len(shares), rows, p=shares)
        wrong = chance.random(rows) < STUDENTS[student](np.arange(rows) / rows)
        if ordered:
            # A student that is as sure of every row leaves them in the table's order. It lacks one class.
            truth = np.sort(chance.choice(3, rows, p=(0.5, 0.1, 0.4)))
            wrong = truth == 1
        guesses = (truth + wrong) % len(shares)
        truth = np.where(chance.random(rows) < failing, FAILED, truth)
        ranked = np.flatnonzero(chance.random(rows) > 0.1)
        yield settle(truth, ranked, guesses[ranked], rate, promise, chance)


def check(outcomes, promise):
    """Gives the mean share of calls spared."""
    outcomes = list(outcomes)
    broken = sum(
        each.agreement < promise.agreement
        or each.mistakes > each.certificate.mistakes
        or any(each.recall(label) < share for label, share in promise.recall.items())
        for each in outcomes
    )
    # It can fail almost as often as it may, and so by chance a few more times in so many runs.
    assert broken <= binom.isf(0.01, len(outcomes), 1 - promise.confidence)
    for each in outcomes:
        assert each.certificate.mistakes <= allowed(promise.agreement, int(np.sum(each.output != FAILED)))
    return np.mean([each.spared for each in outcomes])


@pytest.mark.parametrize(
    ("student", "ordered", "least", "most"),
    [
        ("good", False, 0.6, 1),
        ("useless", False, 0, 0.01),
        ("confidently wrong", False, 0, 0.1),
        ("wrong on a stretch", True, 0.4, 0.5),
    ],
)
def test_the_promise_fails_no_more_often_than_stated(student, ordered, least, most):
    promise = Promise(0.95)
    outcomes = list(simulate(student, promise, 0.1, ordered=ordered))
    assert sum(each.agreement < 0.95 for each in outcomes) <= 50
    assert least <= check(outcomes, promise) <= most


@pytest.mark.parametrize("confidence", [0.7, 0.99])
def test_at_another_confidence(confidence):
    promise = Promise(0.97, confidence)
    assert check(simulate("good", promise, 0.15, runs=300), promise) > 0.4


@pytest.mark.parametrize("student", ["good", "wrong on a stretch"])
def test_with_recall(student):
    promise = Promise(0.9, recall={1: 0.9, 2: 0.95})
    assert check(simulate(student, promise, 0.4, runs=250, shares=(0.65, 0.1, 0.25)), promise) > 0.2


@pytest.mark.parametrize("failing", [0.002, 0.03])
def test_with_a_large_model_that_fails(failing):
    promise = Promise(0.95)
    assert check(simulate("good", promise, 0.15, runs=300, failing=failing), promise) > 0.2


def exactly(truth, guesses, rate, promise):
    """Every sample's probability and outcome."""

    class Coins(list):
        def random(self, size):
            return np.array(self)

    for coins in itertools.product((0.0, 1.0), repeat=len(guesses)):
        chance = rate ** coins.count(0) * (1 - rate) ** coins.count(1)
        yield (
            chance,
            settle(np.array(truth), np.arange(len(guesses)), np.array(guesses), rate, promise, Coins(coins)),
        )


@pytest.mark.parametrize(
    "truth",
    [
        [],
        [1],
        [0, 0, 1],
        [0, 0, 0, 0, 0, 1, 1, 1],
        [1, 1, 1, 0, 0, 0, 0, 0],
        [0, 0, 0, 0, 0, FAILED, 1, FAILED],
    ],
)
def test_every_sample_of_a_tiny_table(truth):
    promise = Promise(0.8, 0.7)
    found = list(exactly(truth, [0] * len(truth), 0.5, promise))
    assert sum(chance for chance, each in found if each.agreement < 0.8) <= 0.3
    assert sum(chance for chance, each in found if each.mistakes > each.certificate.mistakes) <= 0.3
    assert truth[:5] != [0] * 5 or any(each.certificate.trusted for _, each in found)


def worst_case(promise, rate, label=1):
    """The exact probability of too many mistakes, where a student is right and then only wrong.

    What matters is how many mistakes are seen before one too many has gone unseen.
    """
    right, rows = 1500, 2000
    truth = np.r_[np.zeros(right, int), np.full(rows - right, label)]
    most = (
        allowed(promise.recall[label], rows - right) if promise.recall else allowed(promise.agreement, rows)
    )
    broken = 0
    for seen in range(60):
        sampled, start = np.zeros(rows, bool), right + seen + most + 1
        sampled[right : right + seen] = True
        sampled[start :: round(1 / rate)] = True
        trial = Trial(np.zeros(rows, int), sampled, np.where(sampled, truth, UNASKED), truth[:0], rate)
        if np.sum(~sampled[right : certify(promise, trial).trusted]) > most:
            broken += math.comb(seen + most, seen) * rate**seen * (1 - rate) ** (most + 1)
    return broken


@pytest.mark.parametrize("confidence", [0.8, 0.95, 0.99])
def test_in_the_worst_case_the_promise_fails_almost_as_often_as_it_may(confidence):
    promise = Promise(0.95, confidence)
    failures = [worst_case(promise, rate) for rate in np.linspace(0.05, 0.2, 12)]
    assert 0.75 * promise.doubt < max(failures) <= promise.doubt


def test_in_the_worst_case_for_a_class():
    promise = Promise(0.5, recall={1: 0.8})
    assert 0 < max(worst_case(promise, rate) for rate in (0.1, 0.2)) <= promise.doubt


def test_a_simulation_of_the_worst_case_fails_as_often_as_calculated():
    promise, truth, chance = Promise(0.95, 0.8), np.r_[[0] * 1500, [1] * 500], np.random.default_rng(0)
    runs = (settle(truth, np.arange(2000), truth * 0, 0.1, promise, chance) for _ in range(RUNS))
    low, high = binom.interval(0.99, RUNS, worst_case(promise, 0.1))
    assert 100 < low <= sum(each.agreement < 0.95 for each in runs) <= high


def at_most(seen, among, rate):
    return sum(math.comb(among, n) * rate**n * (1 - rate) ** (among - n) for n in range(seen + 1))


@pytest.mark.parametrize("rate", [Fraction(1, 50), Fraction(1, 7), Fraction(9, 10)])
@pytest.mark.parametrize("count", [0, 1, 9, 60])
def test_each_bound_is_the_tightest_that_the_binomial_distribution_allows(count, rate):
    doubt = 0.05
    seen = tolerated(count, float(rate), doubt)
    assert at_most(seen, count + 1 + seen, rate) <= doubt < at_most(seen + 1, count + 2 + seen, rate)
    count = min(count, 9)
    most = most_unseen(count, float(rate), doubt)
    assert at_most(count, count + most + 1, rate) <= doubt < at_most(count, count + most, rate)
    fewest = fewest_unseen(count + 1, float(rate), doubt)
    assert 1 - at_most(count, count + fewest, rate) <= doubt < 1 - at_most(count, count + fewest + 1, rate)


def test_an_allowance_is_not_lost_to_rounding():
    assert [allowed(0.9, rows) for rows in (-1, 9, 10, 1000)] == [0, 0, 1, 100]
