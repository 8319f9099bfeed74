"""What a cascade's sample also says: each class's agreement, and what other promises would cost."""

from __future__ import annotations

import json

import numpy as np

from sparkloom_protos.v1.cascades_pb2 import CascadeReport, ClassAgreement, TradeOff
from sparkloom_server.cascade.certificate import FAILED, UNASKED, Certificate, Promise, Trial, most_unseen
from sparkloom_server.tasks.labels import Label

_MOST_POINTS = 100


def findings(promise: Promise, trial: Trial, certificate: Certificate, labels: list[Label]) -> CascadeReport:
    """Once the large model has been asked about all rows that are not trusted."""
    answers, spared = np.concatenate([trial.others, trial.answers]), trial.answers == UNASKED
    written, seen = (
        max(1, int(np.sum(answers != FAILED))),
        trial.mistakes[trial.mistakes < certificate.trusted],
    )
    certified = 1 - certificate.mistakes / written
    return CascadeReport(
        spared_rows=int(spared.sum()),
        # Only rounding can put it lower.
        certified=max(promise.agreement, certified),
        estimated=max(certified, 1 - _unseen(len(seen), trial.rate) / written),
        classes=_classes(promise, trial, seen, answers[answers >= 0], trial.guesses[spared], labels),
        curve=_curve(promise, trial, written),
    )


def _unseen(seen: np.ndarray | int, rate: float) -> np.ndarray:
    return np.multiply(seen, (1 - rate) / rate if rate else 0)


def _classes(
    promise: Promise,
    trial: Trial,
    seen: np.ndarray,
    asked: np.ndarray,
    guessed: np.ndarray,
    labels: list[Label],
) -> list[ClassAgreement]:
    large, student, missed, mistaken = (
        np.bincount(each[each >= 0], minlength=len(labels))
        for each in (asked, guessed, trial.answers[seen], trial.guesses[seen])
    )
    right = large + np.maximum(0, student - _unseen(mistaken, trial.rate))
    found = []
    for number, label in enumerate(labels):
        promised = promise.recall.get(number)
        each = ClassAgreement(
            label=json.dumps(label), large_rows=large[number], student_rows=student[number], promised=promised
        )
        if large[number]:
            # The student cannot have missed it in the rows that it gave this class.
            others = len(guessed) - student[number]
            likely = min(others, _unseen(missed[number], trial.rate))
            most = others and min(others, most_unseen(missed[number], trial.rate, 1 - promise.confidence))
            each.at_least = max(promised or 0, right[number] / (right[number] + most))
            each.agreement = max(each.at_least, right[number] / (right[number] + likely))
        found.append(each)
    return found


def _curve(promise: Promise, trial: Trial, written: int) -> list[TradeOff]:
    """A point for the rows before each mistake that was seen, and one for all."""
    points = [TradeOff(calls=1, estimated=1, certified=1)]
    cuts, drawn = np.append(trial.mistakes, len(trial.guesses)), np.flatnonzero(trial.sampled)
    # Closer together where agreement is high.
    chosen = np.unique(np.round(np.linspace(0, 1, _MOST_POINTS) ** 2 * (len(cuts) - 1)).astype(int))
    for seen in chosen if len(drawn) else ():
        spared = int(cuts[seen] - np.searchsorted(drawn, cuts[seen]))
        most = min(spared, most_unseen(seen, trial.rate, promise.doubt))
        likely = min(most, float(_unseen(seen, trial.rate)))
        points.append(
            TradeOff(
                calls=1 - spared / trial.rows, estimated=1 - likely / written, certified=1 - most / written
            )
        )
    return points
