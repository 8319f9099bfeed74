"""Teaching the student: which rows to ask about, when to stop, and how large a sample to test it on."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np
from scipy.special import softmax

from sparkloom_server.cascade.certificate import UNASKED, Promise
from sparkloom_server.tasks.heads.probe import Probe

# The student learns from a random pool of at most so many of a table's rows.
POOL_ROWS = 50_000


@dataclass(frozen=True)
class Student:
    probe: Probe
    # What it has learned from, for a later job to go on with. There may be none.
    vectors: np.ndarray
    labels: np.ndarray


@dataclass(frozen=True)
class Pool:
    vectors: np.ndarray
    # A class's number, UNASKED or FAILED.
    answers: np.ndarray
    classes: int
    # Those of the whole table.
    rows: int


@dataclass(frozen=True)
class Outlook:
    """What a round has concluded. It is kept as JSON in the job's record."""

    asked: int
    # For the sample. 0 if the student is not worth testing.
    rate: float
    # For `risks`.
    weights: list[float] = field(default_factory=list)


@dataclass(frozen=True)
class Lesson:
    outlook: Outlook
    # Places in the pool. None are left once more labels would not pay.
    ask: np.ndarray
    # The earlier one itself, if that is kept. None if there is nothing to learn from.
    student: Student | None


def learn(pool: Pool, promise: Promise, earlier: Student | None, before: list[Outlook], seed: int) -> Lesson:
    """One round. It depends only on its arguments, so that a crash may repeat it."""
    known, unasked = pool.answers >= 0, np.flatnonzero(pool.answers == UNASKED)
    outlook, student = Outlook(len(pool.answers) - len(unasked), 0.1), earlier
    if not student and known.any():
        x, y = pool.vectors[known], np.eye(pool.classes)[pool.answers[known]]
        weight = 10 * np.linalg.solve(x.T @ x + np.eye(x.shape[1]) * 0.1, x.T @ y).T
        student = Student(Probe(weight.copy(), np.zeros(pool.classes)), x, pool.answers[known])
    order = np.random.default_rng(seed).permutation(unasked)
    if student:
        order = unasked[np.argsort(-risks(student.probe.logits(pool.vectors[unasked]), outlook))]
    size = 0 if earlier or len(before) == 3 else min(200, max(1, len(pool.answers) // 20))
    return Lesson(outlook, order[:size], student)


def risks(logits: np.ndarray, outlook: Outlook) -> np.ndarray:
    """Finite. The rows with the lowest are the first to be left to the student."""
    return 1 - softmax(logits, axis=1).max(1)
