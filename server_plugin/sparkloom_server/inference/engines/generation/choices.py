"""The probabilities of given answers, by a best-first search of their trie.

A branch is worth at most the probability of reaching it, so unlikely ones are never computed.
"""

from __future__ import annotations

import heapq
import math
from collections import defaultdict
from collections.abc import Callable
from itertools import islice

import numpy as np
import torch

from sparkloom_server.executor.failures import NotFinite
from sparkloom_server.models.batching import upload

Tokens = tuple[int, ...]
# From pairs of a prompt and the start of an answer to the logits that follow each.
NextLogits = Callable[[list[tuple[list[int], Tokens]]], torch.Tensor]

# A round follows a row's likeliest branches: at most so many, and none far less likely than the first.
BRANCHES_IN_A_ROUND, _WIDTH = 8, math.log(30)


def answer_probabilities(
    next_logits: NextLogits, prompts: list[list[int]], answers: list[Tokens], tolerance: float, rows: int
) -> np.ndarray:
    """By prompt and answer. Each row sums to 1, and is off by at most `tolerance`."""
    following = defaultdict[Tokens, set[int]](set)
    for answer in answers:
        for length, token in enumerate(answer):
            following[answer[:length]].add(token)
    trie, complete = {start: sorted(tokens) for start, tokens in following.items()}, frozenset(answers)
    waiting = iter(sorted(range(len(prompts)), key=prompts.__getitem__))
    searches, probabilities = dict[int, _Search](), np.zeros((len(prompts), len(answers)))
    while True:
        searches |= {row: _Search(trie, complete) for row in islice(waiting, rows - len(searches))}
        if not searches:
            return probabilities
        steps = [(row, start) for row, search in searches.items() for start in search.likeliest()]
        logits = next_logits([(prompts[row], start) for row, start in steps])
        scores = _scores_of([trie[start] for _, start in steps], logits)
        for (row, start), after in zip(steps, scores, strict=True):
            searches[row].follow(start, after)
        for row in [row for row, search in searches.items() if search.is_settled(tolerance)]:
            probabilities[row] = searches.pop(row).probabilities(answers)


def _scores_of(tokens: list[list[int]], logits: torch.Tensor) -> list[np.ndarray]:
    """The log-probabilities of each row's tokens. No others leave the device."""
    counts = np.array([len(each) for each in tokens])
    rows, columns = upload([np.arange(len(tokens)).repeat(counts), np.concatenate(tokens)], logits.device)
    scores = logits.log_softmax(-1)[rows, columns].cpu().numpy()
    # One logit that is NaN or infinite makes its whole row NaN.
    if np.isnan(scores).any():
        raise NotFinite
    return np.split(scores, counts.cumsum()[:-1])


class _Search:
    def __init__(self, trie: dict[Tokens, list[int]], answers: frozenset[Tokens]) -> None:
        self._trie, self._answers = trie, answers
        # Log-probabilities of the branches not yet followed, and of the whole answers.
        self._open: dict[Tokens, float] = {(): 0.0}
        self._found: dict[Tokens, float] = {}

    def likeliest(self) -> list[Tokens]:
        best = heapq.nlargest(BRANCHES_IN_A_ROUND, self._open, key=self._open.__getitem__)
        return sorted(start for start in best if not self._open[start] < self._open[best[0]] - _WIDTH)

    def follow(self, start: Tokens, scores: np.ndarray) -> None:
        so_far = self._open.pop(start)
        for token, of_token in zip(self._trie[start], scores.tolist(), strict=True):
            longer, score = (*start, token), so_far + of_token
            if longer in self._answers:
                self._found[longer] = score
            if longer in self._trie:
                self._open[longer] = score

    def is_settled(self, tolerance: float) -> bool:
        if not (self._open and self._found and tolerance):
            return not self._open
        unknown = np.logaddexp.reduce(list(self._open.values()))
        return unknown < np.logaddexp.reduce(list(self._shares().values())) + math.log(tolerance)

    def probabilities(self, answers: list[Tokens]) -> np.ndarray:
        shares = self._shares()
        scores = np.array([shares.get(answer, -math.inf) for answer in answers])
        return np.exp(scores - np.logaddexp.reduce(scores))

    def _shares(self) -> dict[Tokens, float]:
        """An answer that is the start of a longer one does not get that one's probability too."""
        left = dict.fromkeys(self._found, 1.0)
        for answer, score in self._found.items():
            starts = (answer[:length] for length in reversed(range(len(answer))))
            if shorter := next((start for start in starts if start in left), None):
                left[shorter] -= math.exp(score - self._found[shorter])
        return {answer: self._found[answer] + math.log(share) for answer, share in left.items() if share > 0}
