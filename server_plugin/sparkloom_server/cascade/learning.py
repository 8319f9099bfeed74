"""Teaching the student: which rows to ask about, when to stop, and how large a sample to test it on."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace

import numpy as np

from sparkloom_server.cascade.certificate import UNASKED, Promise
from sparkloom_server.cascade.fitting import fit
from sparkloom_server.cascade.forecast import Beliefs, Forecast, forecast
from sparkloom_server.tasks.heads.probe import Probe, directions

# The student learns from a random pool of at most so many of a table's rows.
POOL_ROWS = 50_000
# A job asks about no more rows to teach it, and it keeps no more. Few more would fit into a probe.
MOST_EXAMPLES = 10_000
_FIRST_ROUND, _SMALLEST_ROUND, _GROWTH = 300, 10, 1 / 3
# The rounds that a student has to beat guessing.
_PATIENCE = 3
# Only answers can show that the large model has changed its mind. From this size they cost next to nothing.
_CHECKED_TABLE, _CHECKED_ROWS = 10_000, 50


@dataclass(frozen=True)
class Student:
    probe: Probe
    # What it has learned from, for a later job to go on with. There may be none.
    vectors: np.ndarray
    labels: np.ndarray
    # Whether it fell short in its last job.
    is_doubted: bool = False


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
    # For `risks`: the classes whose recall is promised, and how many mistakes a miss of each counts for.
    labels: list[int] = field(default_factory=list)
    weights: list[float] = field(default_factory=list)
    # Those that would follow if teaching ended here. 0 before this job has taught anything.
    calls: float = 0.0


@dataclass(frozen=True)
class Lesson:
    outlook: Outlook
    # Places in the pool. None are left once more labels would not pay.
    ask: np.ndarray
    # The earlier one itself, if that is kept. None if there is nothing to learn from.
    student: Student | None


def learn(pool: Pool, promise: Promise, earlier: Student | None, before: list[Outlook], seed: int) -> Lesson:
    """One round. It depends only on its arguments, so that a crash may repeat it."""
    unasked, known = np.flatnonzero(pool.answers == UNASKED), np.flatnonzero(pool.answers >= 0)
    asked, chance = len(pool.answers) - len(unasked), np.random.default_rng([seed, len(before)])
    anywhere, nothing = chance.permutation(unasked), unasked[:0]
    first = min(_FIRST_ROUND, max(_SMALLEST_ROUND, pool.rows // 20))
    vectors, labels, kept = pool.vectors[known], pool.answers[known], None

    if earlier:
        error, old, outdated = _review(earlier.probe, pool, promise)
        kept = Lesson(Outlook(asked, old.rate, list(promise.recall), old.weights), nothing, earlier)
        if not any(each.calls for each in before) and not _is_outgrown(earlier.probe, error, old):
            check = not asked and (earlier.is_doubted or pool.rows >= _CHECKED_TABLE)
            return replace(kept, ask=anywhere[:_CHECKED_ROWS]) if check else kept
        if len(earlier.labels):
            valid = np.flatnonzero(~np.isin(earlier.labels, outdated))[: max(0, MOST_EXAMPLES - len(known))]
            vectors = np.concatenate([vectors, earlier.vectors[valid]])
            labels = np.concatenate([labels, earlier.labels[valid]])
    if not len(known):
        # A large model that fails on two whole rounds will not teach anything.
        ask = _spread(pool.vectors, anywhere, first) if len(before) < 2 else nothing
        return replace(kept, ask=ask) if kept else Lesson(Outlook(asked, 0.0), ask, None)

    probe = fit(vectors, labels, pool.vectors[unasked], pool.classes, seed)
    beliefs = _beliefs(probe, pool.vectors[unasked], promise)
    new = forecast(beliefs, pool.answers[pool.answers != UNASKED], pool.rows, promise)
    outlook = Outlook(asked, new.rate, list(promise.recall), new.weights, new.calls)
    size = min(_next_round(pool, len(labels), new, before), MOST_EXAMPLES - asked)
    common = np.bincount(labels).max() / len(labels)
    guessing = _is_guessing(probe, common) and new.deferred > (pool.rows - asked) / 2
    if common == 1 or not np.isin(list(promise.recall), labels).all():
        # Uncertainty cannot lead to a class that has never been seen.
        ask = _spread(pool.vectors, anywhere, size if len(before) < 3 * _PATIENCE else 0)
    elif guessing and len(before) >= _PATIENCE:
        ask = nothing
    elif guessing and common < 0.8:
        # Rows on a border that it has imagined would never show that. They only help to find a rare class.
        ask = _spread(pool.vectors, anywhere, size)
    else:
        ask = _spread(pool.vectors, unasked[np.argsort(-beliefs.risks(new.weights))[: 2 * size]], size)
    if kept and not len(ask) and len(labels) == len(known) and old.calls < new.calls:
        # Without the earlier one's examples, the new one may not have caught up.
        return kept
    return Lesson(outlook, ask, Student(probe, vectors[:MOST_EXAMPLES], labels[:MOST_EXAMPLES]))


def risks(logits: np.ndarray, outlook: Outlook) -> np.ndarray:
    """Finite. The rows with the lowest are the first to be left to the student."""
    return Beliefs.of([logits], outlook.labels).risks(outlook.weights)


def falls_short(probe: Probe, mistakes: int, sampled: int) -> bool:
    """Whether a sample shows clearly more mistakes than the student used to make."""
    return mistakes > 1.5 * probe.error * sampled + 3


def _beliefs(probe: Probe, vectors: np.ndarray, promise: Promise) -> Beliefs:
    parts = np.array_split(vectors, 1 + len(vectors) // 2048)
    return Beliefs.of(map(probe.logits, parts), list(promise.recall), probe.floor)


def _review(probe: Probe, pool: Pool, promise: Promise) -> tuple[float, Forecast, np.ndarray]:
    """An earlier student's share of mistakes on these rows, its forecast, and the classes that changed."""
    known, unasked = pool.answers >= 0, pool.answers == UNASKED
    tested, beliefs = (_beliefs(probe, pool.vectors[rows], promise) for rows in (known, unasked))
    wrong = tested.guesses != pool.answers[known]
    # A few mistakes more or less are chance.
    surprise = float((wrong.sum() + 10) / (tested.wrong.sum() + 10))
    sure = tested.wrong < 0.2
    misled, led = (
        np.bincount(tested.guesses[sure & rows], minlength=pool.classes) for rows in (wrong, ~wrong)
    )
    error = surprise * float(tested.wrong.sum() + beliefs.wrong.sum()) / max(1, len(pool.answers))
    ahead = forecast(beliefs, pool.answers[~unasked], pool.rows, promise, surprise)
    return error, ahead, np.flatnonzero(misled > led + 1)


def _is_outgrown(probe: Probe, error: float, ahead: Forecast) -> bool:
    """Whether the rows have drifted, or those that are asked anyway would multiply its examples."""
    drifted = error > 1.5 * probe.error + 0.01 and ahead.deferred > 5 * _SMALLEST_ROUND
    young = probe.taught < MOST_EXAMPLES / 2
    return drifted or (young and ahead.deferred > 2 * probe.taught + _SMALLEST_ROUND)


def _is_guessing(probe: Probe, common: float) -> bool:
    """Whether it is hardly better than always naming the commonest class, which has that share."""
    return 1 - probe.error < common + max(0.03, min(common, 1 - common) / 4)


def _next_round(pool: Pool, examples: int, ahead: Forecast, before: list[Outlook]) -> int:
    """How many more answers would pay."""
    asked = int(np.sum(pool.answers != UNASKED))
    most, fewest = max(_SMALLEST_ROUND, int(examples * _GROWTH)), max(_SMALLEST_ROUND // 2, examples // 25)
    # Rows that would be deferred cost nothing now, but some are only deferred if the sample is unlucky.
    # Half of the pool's are asked, since what they teach will clear the others.
    left = max(1, pool.rows - asked)
    unlucky = min(ahead.calls - ahead.deferred, left / 16)
    free = (ahead.deferred - unlucky) * (len(pool.answers) - asked) / left / 2
    # The calls fall as a power of the examples, so one more saves that power times calls / examples.
    power, past = 0.1, [each for each in before[-2:] if each.calls and 0 < each.asked < asked]
    if past and ahead.calls:
        power = min(1, max(power, math.log(past[0].calls / ahead.calls) / math.log(asked / past[0].asked)))
    size = int(min(most, max(free, power * ahead.calls - examples)))
    if not any(each.calls for each in before):
        # The first round's rows were typical ones. Only hard ones show what it has yet to learn.
        size = max(size, min(most, int(ahead.calls) // 4))
    return size if size >= fewest else 0


def _spread(vectors: np.ndarray, places: np.ndarray, size: int) -> np.ndarray:
    """So many of the places, each typical of a group of them, so that no two teach the same (k-means)."""
    if size <= 0 or size >= len(places):
        return places[: max(0, size)]
    places = places[: min(30 * size, max(2 * size, 10_000))]
    rows = np.nan_to_num(vectors[places], posinf=0, neginf=0)
    rows = directions(rows, rows.mean(axis=0, dtype=np.float32))
    centres = rows[:size]
    for _ in range(5):
        sums = np.zeros_like(centres)
        np.add.at(sums, (rows @ centres.T).argmax(axis=1), rows)
        centres = directions(sums, np.zeros(1, np.float32))
    typical = np.unique((rows @ centres.T).argmax(axis=0))
    return np.r_[places[typical], np.delete(places, typical)][:size]
