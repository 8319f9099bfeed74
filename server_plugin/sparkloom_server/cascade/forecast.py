"""What a student would cost if its probabilities are about right, and the sample that makes it cheapest."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from scipy.special import pdtr, softmax

from sparkloom_server.cascade.certificate import (
    FAILED,
    FOR_CLASS_SIZE,
    Promise,
    allowed,
    fewest_unseen,
    most_unseen,
    tolerated,
)

# The mistakes may be so many times those expected, and the rate should suit them all. They are mostly fewer,
# because the student is judged by its hardest rows.
_SURPRISES = np.array([0.6, 0.75, 0.85, 1.0, 1.2])[:, None]
# Logits overrate the small chances of a class, which in many sure rows add up to more than a rare class has.
# So for each surprise, those chances are raised to a power, and only a part of the floor counts.
_POWERS, _FLOORS = np.array([(1.8, 1.6, 1.45, 1.3, 1.1), (0.1, 0.25, 0.5, 0.75, 1.0)])[:, :, None]
# So much of a class may look like another, however well the few that were asked about are told apart.
_HIDDEN_SHARE = 0.04
_RATES, _PLACES = 24, 200


@dataclass(frozen=True)
class Beliefs:
    """What a student thinks of each row, in less memory than a column for every class takes."""

    guesses: np.ndarray
    # The probabilities of all other classes together, and of the likeliest of them.
    others: np.ndarray
    second: np.ndarray
    # The classes whose recall is promised, and a column of probabilities for each.
    labels: list[int]
    members: np.ndarray
    floor: np.ndarray

    @classmethod
    def of(cls, logits: Iterable[np.ndarray], labels: list[int], floor: np.ndarray | None = None) -> Beliefs:
        parts = []
        for some in logits:
            chances = softmax(np.nan_to_num(some).astype(np.float64), axis=1)
            guesses, members = chances.argmax(axis=1), chances[:, labels]
            chances[np.arange(len(chances)), guesses] = 0
            parts.append((guesses, chances.sum(axis=1), chances.max(axis=1), members))
        guesses, others, second, members = map(np.concatenate, zip(*parts, strict=True))
        floor = np.zeros(chances.shape[1]) if floor is None else floor
        return cls(guesses, others, second, labels, members, floor)

    @property
    def wrong(self) -> np.ndarray:
        return self.others * (1 - self.floor.sum()) + self.floor.sum() - self.floor[self.guesses]

    def members_of(self, label: int) -> tuple[np.ndarray, np.ndarray]:
        """Each row's chance to be rightly given the class, and to be missed: a line for each surprise."""
        chances, given = self.members[:, self.labels.index(label)], self.guesses == label
        small, rest = (2 * chances) ** _POWERS / 2, 1 - self.floor.sum()
        floors = _FLOORS * max(self.floor[label], _HIDDEN_SHARE * chances.mean())
        return (chances * rest + self.floor[label]) * given, (small * rest + floors) * ~given

    def risks(self, weights: list[float]) -> np.ndarray:
        """How close the second class comes ranks rows better than how likely the first is."""
        missed = self.members * (self.guesses[:, None] != np.array(self.labels, int))
        return self.second / (1 - self.others + self.second) + (missed * weights).sum(axis=1)


@dataclass(frozen=True)
class Forecast:
    rate: float
    # Of the table's unasked rows: all that will be asked, and those of them that are not trusted.
    calls: float
    deferred: float
    # How many mistakes a miss of each promised class counts for.
    weights: list[float]


def forecast(
    beliefs: Beliefs, answers: np.ndarray, rows: int, promise: Promise, surprise: float = 1
) -> Forecast:
    """`beliefs` are about a random part of the table's unasked rows, and `answers` are those so far."""
    left, failing = rows - len(answers), float(np.mean(answers == FAILED)) if len(answers) else 0.0
    if not len(beliefs.guesses):
        return Forecast(0.0, left, left, [0.0] * len(promise.recall))
    each = left / len(beliefs.guesses)
    allowance = allowed(promise.agreement, int(rows * (1 - failing)) - 1)
    known = {label: int(np.sum(answers == label)) for label in promise.recall}
    members = {label: beliefs.members_of(label) for label in promise.recall}
    hidden = {
        label: each * (given.sum() + lost.mean(axis=0).sum()) for label, (given, lost) in members.items()
    }
    misses = [allowed(share, int(known[label] + hidden[label])) for label, share in promise.recall.items()]
    weights = [(allowance + 1) / (most + 1) for most in misses]
    order = np.argsort(beliefs.risks(weights))
    places = np.linspace(0, left, _PLACES + 1)[1:]

    def expected(chances: np.ndarray) -> np.ndarray:
        """Before each place in the ranking."""
        sums = np.r_[0, np.cumsum(chances[order])] * each * surprise
        return np.interp(places, np.arange(len(sums)) * each, sums)

    mistakes = expected(beliefs.wrong) * _SURPRISES + failing * places
    missed = {label: np.array([expected(line) for line in lost]) for label, (_, lost) in members.items()}

    def outcome(rate: float) -> tuple[float, float]:
        """The rows that would be trusted, of this student's and of a good one's."""
        most = tolerated(allowance, rate, promise.doubt)
        reached, hoped = _within(most, rate * mistakes), _within(most, rate * places * allowance / rows / 2)
        for label, share in promise.recall.items():
            drawn = int(rate * hidden[label])
            size = known[label] + drawn + fewest_unseen(drawn, rate, promise.doubt * FOR_CLASS_SIZE)
            most = tolerated(allowed(share, size), rate, promise.doubt * (1 - FOR_CLASS_SIZE))
            reached, hoped = reached * _within(most, rate * missed[label]), hoped * (most >= 0)
        # `certify` trusts no rows of which half may be wrong.
        enough = places * (1 - rate) > 2 * (mistakes * (1 - rate) + most_unseen(0, rate, promise.doubt))
        ends = -np.diff(reached, append=0)
        return float(np.sum(ends * places * enough) / len(_SURPRISES)), left * float(hoped.mean())

    # Evenly in log odds, from where a sample without mistakes could first be enough, and then near the best.
    low, high = 1 / (allowance + 1), 100.0
    for _ in range(2):
        odds = np.geomspace(low, high, _RATES)
        rates = odds / (1 + odds)
        trusted, hoped = np.array([outcome(rate) for rate in rates.tolist()]).T
        # A student that seems useless is still tested, since its sample would be asked about anyway.
        gains = (trusted + 0.01 * hoped) * (1 - rates)
        best = int(gains.argmax())
        low, high = odds[max(best - 1, 0)], odds[min(best + 1, _RATES - 1)]
    rate = float(rates[best]) if gains[best] > 0 else 0.0
    return Forecast(rate, float(left - trusted[best] * (1 - rate)), float(left - trusted[best]), weights)


def _within(most: int, means: np.ndarray) -> np.ndarray:
    """The chance that a sample shows no more mistakes than that."""
    return pdtr(most, means) if most >= 0 else np.zeros_like(means)
