"""How many rows a student may answer, so that a promise holds whatever the student and the table are.

The rows are ranked, the student's surest first, and only then is each drawn for the sample by a coin of its
own. So along the ranking each mistake is seen with the same probability, and the unseen mistakes before the
k-th seen one follow a negative binomial distribution. The student answers the rows before the first seen
mistake at which they could be too many.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from fractions import Fraction

import numpy as np
import scipy

# In place of a class's number: the large model was not asked about the row, or gave no answer.
UNASKED, FAILED = -1, -2
# The parts of the doubt that are kept for more failed rows than expected, and for the size of a class.
_FOR_FAILURES, FOR_CLASS_SIZE = 0.02, 0.2


@dataclass(frozen=True)
class Promise:
    agreement: float
    confidence: float = 0.95
    # By a class's number: of the rows that the large model would give it, the share that must get it.
    recall: dict[int, float] = field(default_factory=dict)

    @property
    def doubt(self) -> float:
        """For each part of the promise, so that all hold together."""
        return (1 - self.confidence) / (1 + len(self.recall))


@dataclass(frozen=True)
class Trial:
    """All but `answers` must be fixed before the sample's answers are known, and `sampled` drawn last."""

    # For each row that the student may answer, its surest first.
    guesses: np.ndarray
    sampled: np.ndarray
    answers: np.ndarray
    # The large model's answers for all other rows of the table.
    others: np.ndarray
    # The probability with which each row was drawn.
    rate: float
    # The ranked rows that the large model may fail on before the certificate gets stricter.
    reserve: int = 1

    @property
    def rows(self) -> int:
        return len(self.guesses) + len(self.others)

    @property
    def mistakes(self) -> np.ndarray:
        """The ranks of those that were seen. To answer where the large model fails is one too."""
        return np.flatnonzero(self.sampled & (self.answers != self.guesses))

    def misses(self, label: int) -> np.ndarray:
        """The ranks of the mistakes at the cost of this class."""
        return np.flatnonzero(self.sampled & (self.answers == label) & (self.guesses != label))


@dataclass(frozen=True)
class Certificate:
    # The student answers those of the first so many ranked rows that are not in the sample.
    trusted: int
    # The most of them that are wrong.
    mistakes: int


def certify(promise: Promise, trial: Trial) -> Certificate:
    """Ask the large model about all rows that are not trusted, and call it again: some may have failed."""
    # A failed row is no row of the output, and earns no mistakes. Each step of this ladder has its own doubt.
    failed, reserve, doubt = np.sum(trial.answers == FAILED), trial.reserve, promise.doubt
    share, spare = 1 - _FOR_FAILURES, _FOR_FAILURES
    while failed > reserve:
        reserve, share = 4 * reserve + 1, (spare := spare / 2)
    allowance = allowed(promise.agreement, trial.rows - int(np.sum(trial.others == FAILED)) - reserve)
    trusted, seen = _walk(trial, trial.mistakes, allowance, doubt * share)
    mistakes = most_unseen(seen, trial.rate, doubt * share) if trusted else 0
    for label, recall in promise.recall.items():
        drawn = int(np.sum(trial.sampled & (trial.answers == label)))
        size = int(np.sum(trial.others == label)) + drawn
        size += fewest_unseen(drawn, trial.rate, doubt * FOR_CLASS_SIZE)
        within = _walk(trial, trial.misses(label), allowed(recall, size), doubt * (1 - FOR_CLASS_SIZE))[0]
        trusted = min(trusted, within)
    # Even guessing would be allowed a few rows. A student that may be wrong on half of its own gets none.
    spared = trusted - int(np.sum(trial.sampled[:trusted]))
    wrong = most_unseen(int(np.sum(trial.mistakes < trusted)), trial.rate, doubt * share) if trusted else 0
    return Certificate(trusted, mistakes) if spared > 2 * wrong else Certificate(0, 0)


def _walk(trial: Trial, mistakes: np.ndarray, allowance: int, doubt: float) -> tuple[int, int]:
    """How far down the ranking the unseen mistakes stay within the allowance, and those seen on the way."""
    if (most := tolerated(allowance, trial.rate, doubt)) < 0:
        return 0, 0
    return (int(mistakes[most]), most) if most < len(mistakes) else (len(trial.guesses), len(mistakes))


def allowed(share: float, rows: int) -> int:
    """The rows that may be wrong if that share must be right. In floats, 1 - 0.9 is less than a tenth."""
    return max(0, math.floor((1 - Fraction(str(share))) * rows))


def tolerated(allowance: int, rate: float, doubt: float) -> int:
    """The most mistakes that a sample may show if at most `allowance` are to be unseen, or else -1."""
    return int(scipy.stats.nbinom.ppf(doubt, allowance + 1, 1 - rate)) - 1 if 0 < rate < 1 else -1


def most_unseen(seen: int, rate: float, doubt: float) -> int:
    return int(scipy.stats.nbinom.isf(doubt, seen + 1, rate))


def fewest_unseen(seen: int, rate: float, doubt: float) -> int:
    return int(scipy.stats.nbinom.ppf(doubt, seen, rate)) if seen else 0
