"""The steps of a cascade job in one process, with an array of answers as the large model."""

from dataclasses import dataclass

import numpy as np

from sparkloom_server.cascade.certificate import FAILED, UNASKED, Certificate, Trial, certify
from sparkloom_server.cascade.learning import POOL_ROWS, Lesson, Pool, learn, risks


@dataclass
class Outcome:
    # For each row: what the large model would say, what the output says, and whether that took a call.
    truth: np.ndarray
    output: np.ndarray
    asked: np.ndarray
    certificate: Certificate

    @property
    def spared(self):
        return 1 - self.asked.mean()

    @property
    def mistakes(self):
        return int(np.sum(self.output != self.truth))

    @property
    def agreement(self):
        """A row on which the large model was asked and failed is no row of the output."""
        return 1 - self.mistakes / max(1, np.sum(self.output != FAILED))

    def recall(self, label):
        return np.mean(self.output[self.truth == label] == label)


@dataclass
class Teaching:
    lesson: Lesson
    rounds: int
    asked: np.ndarray


def teach(vectors, truth, classes, promise, seed, earlier=None, rows=None):
    """With `rows`, the vectors are only the pool of a table of that size."""
    pool = np.random.default_rng(seed).permutation(len(truth))[:POOL_ROWS]
    pooled, answers, before = vectors[pool], np.full(len(pool), UNASKED), []
    while True:
        lesson = learn(
            Pool(pooled, answers.copy(), classes, rows or len(truth)), promise, earlier, before, seed
        )
        if not len(lesson.ask):
            return Teaching(lesson, len(before), pool[answers != UNASKED])
        assert (answers[lesson.ask] == UNASKED).all() and len(set(lesson.ask)) == len(lesson.ask)
        answers[lesson.ask] = truth[pool[lesson.ask]]
        before.append(lesson.outlook)


def settle(truth, ranked, guesses, rate, promise, chance, reserve=1):
    """Draws the sample from the ranked rows, certifies, and asks about the rest."""
    sampled, answers = chance.random(len(ranked)) < rate, truth[ranked]
    others, asked = np.delete(truth, ranked), sampled.copy()
    while True:
        trial = Trial(guesses, sampled, np.where(asked, answers, UNASKED), others, rate, reserve)
        certificate = certify(promise, trial)
        if asked[certificate.trusted :].all():
            break
        asked[certificate.trusted :] = True
    output, called = truth.copy(), np.ones(len(truth), bool)
    output[ranked[~asked]], called[ranked[~asked]] = guesses[~asked], False
    return Outcome(truth, output, called, certificate)


def finish(vectors, truth, teaching, promise, seed):
    student, outlook = teaching.lesson.student, teaching.lesson.outlook
    rest = np.delete(np.arange(len(truth)), teaching.asked)
    if not student or not len(rest):
        return Outcome(truth, truth, np.ones(len(truth), bool), Certificate(0, 0))
    logits = student.probe.logits(vectors[rest])
    order = np.argsort(risks(logits, outlook).astype(np.float32), kind="stable")
    chance = np.random.default_rng([seed, len(truth)])
    return settle(truth, rest[order], logits.argmax(axis=1)[order], outlook.rate, promise, chance)
