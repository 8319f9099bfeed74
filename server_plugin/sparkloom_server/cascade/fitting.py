"""Fitting a probe to a few answers and many unanswered rows, with probabilities that can be believed.

It is a ridge regression, because that gives each example's prediction from all the others at no cost. Those
choose the penalty and turn scores into probabilities, so no answer has to be held back.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
import scipy.linalg
from scipy.optimize import minimize
from scipy.special import softmax

from sparkloom_server.tasks.heads.probe import Probe, directions, features

_HIDDEN = 1280
# The length of a row's squares, beside its direction's length of 1.
_SQUARES = 0.7
_PENALTIES = (0.03, 0.1, 0.3, 1.0, 3.0)
# The probe also learns its own guesses for so many unanswered rows, which together weigh as much as so many
# examples. That moves its borders into the gaps between groups of rows.
_GUESSED_ROWS, _GUESSES_WEIGH = 12_000, 1_000
_SHARPER = 1.5
# From scores to logits: the least and the most, and what each step costs in log likelihood.
_SCALES, _MODESTY = (0.1, 50.0), 0.02


def fit(examples: np.ndarray, labels: np.ndarray, pool: np.ndarray, classes: int, seed: int) -> Probe:
    """`pool` has the vectors of rows like those that it will be asked about, and no examples."""
    chance = np.random.default_rng(seed)
    seen, targets = np.unique(labels, return_inverse=True)
    pool = pool[chance.permutation(len(pool))[:_GUESSED_ROWS]]
    rows = np.concatenate([examples, pool], dtype=np.float32)
    usable = rows[np.isfinite(rows).all(axis=1)]
    # The chance of a class that has not been seen yet is about that of one that was seen once (Good-Turing).
    unseen = (np.sum(np.bincount(targets) == 1) + 0.5) / (len(labels) + 2) / 2
    floor = np.full(classes, unseen / max(1, classes - len(seen)), np.float32)
    bias = np.full(classes, -100, np.float32)
    if len(seen) == 1 or (usable == usable[:1]).all():
        bias[seen], floor[seen] = np.log(np.bincount(targets)), 1e-9
        error = float(_errors(bias[None], floor)[0])
        weight, centre = np.zeros((classes, rows.shape[1]), np.float32), np.zeros(rows.shape[1], np.float32)
        return Probe(weight, bias, centre, np.zeros((len(centre), 0), np.float32), floor, len(labels), error)

    centre = usable.mean(axis=0, dtype=np.float64).astype(np.float32)
    rows = directions(rows, centre)
    hidden = _projections(rows, np.random.default_rng(seed))
    rows = features(rows, hidden)
    mean = rows.mean(axis=0)
    rows = np.hstack([rows - mean, np.ones((len(rows), 1), np.float32)])
    weight, noise, error = _regress(rows, targets)
    weights = np.zeros((classes, len(mean)), np.float32)
    weights[seen], bias[seen], floor[seen] = weight[:-1].T, weight[-1] - mean @ weight[:-1], noise
    return Probe(weights, bias, centre, hidden, floor, len(labels), error + float(floor.sum() - noise.sum()))


def _projections(rows: np.ndarray, chance: np.random.Generator) -> np.ndarray:
    """Random ones, which lean to the directions in which the rows differ."""
    # More would only repeat the products of a short vector.
    size = min(_HIDDEN, rows.shape[1] ** 2)
    variances, axes = np.linalg.eigh(rows.T @ rows)
    hidden = (
        (axes * np.maximum(variances, 0) ** 0.25)
        @ axes.T
        @ chance.standard_normal((len(axes), size), np.float32)
    )
    squares = np.square(rows @ hidden)
    # The mean keeps squares that hardly differ from being blown up.
    spread = np.sqrt(size * (squares.var(axis=0) + 0.01 * squares.mean(axis=0) ** 2))
    return hidden * np.sqrt(_SQUARES / spread)


def _regress(rows: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
    """The weights, the floor and the expected error. The examples are the first of the rows."""
    examples, pool = rows[: len(labels)], rows[len(labels) :]
    targets = np.eye(labels.max() + 1, dtype=np.float32)[labels]
    ridge = _Ridge(examples, targets)
    # The examples were chosen, so only the whole pool tells how common a class is.
    guessed = np.r_[labels, (pool @ ridge.weight(1.0)).argmax(axis=1)]
    shares = (np.bincount(guessed) / len(guessed)).astype(np.float32)
    best = min(_PENALTIES, key=lambda each: _calibrate(ridge.held_out(each), labels, shares).loss)
    # They were also chosen for being hard, which makes a close fit to them look worse than it is.
    penalty = best / 2
    weight, held_out = ridge.weight(penalty), ridge.held_out(penalty)
    found = _calibrate(held_out, labels, shares)
    scale, floor = found.scale, found.noise * shares
    if len(pool):
        scores, worth = scale * (pool @ weight), min(_GUESSES_WEIGH / len(pool), 0.2)
        gram = examples.T @ examples + worth * (pool.T @ pool)
        gram[np.diag_indices_from(gram)] += penalty
        sums = examples.T @ targets + worth * (pool.T @ softmax(_SHARPER * scores, axis=1))
        weight = scipy.linalg.cho_solve(scipy.linalg.cho_factor(gram), sums)
        # That has made it better, but by less than it has made it surer.
        scale = (scale * _scale_for(pool @ weight, floor, _errors(scores, floor).mean())) ** 0.5
    errors = _errors(np.concatenate([found.scale * held_out, scale * (pool @ weight)]), floor)
    return scale * weight, floor, float(errors.mean())


class _Ridge:
    """One decomposition serves every penalty."""

    def __init__(self, rows: np.ndarray, targets: np.ndarray) -> None:
        wide = len(rows) <= rows.shape[1]
        values, vectors = scipy.linalg.eigh(rows @ rows.T if wide else rows.T @ rows, driver="evd")
        self._values = np.maximum(values, 0)
        # The left singular vectors, each times its singular value.
        self._left = vectors * np.sqrt(self._values) if wide else rows @ vectors
        self._rows, self._targets, self._projected = rows, targets, self._left.T @ targets

    def _residuals(self, penalty: float) -> np.ndarray:
        return self._targets - self._left @ (self._projected / (self._values + penalty)[:, None])

    def weight(self, penalty: float) -> np.ndarray:
        return self._rows.T @ self._residuals(penalty) / penalty

    def held_out(self, penalty: float) -> np.ndarray:
        """Each example's scores from a fit to all the others."""
        leverage = np.square(self._left) @ (1 / (self._values + penalty))
        return self._targets - self._residuals(penalty) / np.maximum(1 - leverage, 1e-4)[:, None]


@dataclass(frozen=True)
class _Calibration:
    scale: float
    # The share of answers that have nothing to do with the scores.
    noise: float
    loss: float


def _calibrate(scores: np.ndarray, labels: np.ndarray, shares: np.ndarray) -> _Calibration:
    """Those under which the labels are likeliest."""
    own, by_chance = (np.arange(len(labels)), labels), shares[labels].astype(float)

    def loss(point: np.ndarray) -> tuple[float, np.ndarray]:
        scale, noise = map(math.exp, point)
        chances = softmax(scale * scores, axis=1)
        likely = (1 - noise) * chances[own] + noise * by_chance
        by_scale = (1 - noise) * chances[own] * (scores[own] - np.sum(chances * scores, axis=1))
        by_noise = np.sum((by_chance - chances[own]) / likely)
        slopes = np.array([scale * (_MODESTY - np.sum(by_scale / likely)), -noise * by_noise - 1])
        # As if one more answer had been noise, since a few right answers prove little.
        return _MODESTY * scale - np.log(likely).sum() - math.log(noise), slopes

    best = minimize(loss, [2, -3], jac=True, bounds=np.log([_SCALES, (1e-4, 0.45)]), tol=1e-4)
    return _Calibration(math.exp(best.x[0]), math.exp(best.x[1]), best.fun)


def _errors(scores: np.ndarray, floor: np.ndarray) -> np.ndarray:
    return 1 - (softmax(scores, axis=1) * (1 - floor.sum()) + floor).max(axis=1)


def _scale_for(scores: np.ndarray, floor: np.ndarray, error: float) -> float:
    """The one at which the scores expect that share of mistakes."""
    low, high = _SCALES
    for _ in range(10):
        middle = (low * high) ** 0.5
        low, high = (middle, high) if _errors(middle * scores, floor).mean() > error else (low, middle)
    return middle
