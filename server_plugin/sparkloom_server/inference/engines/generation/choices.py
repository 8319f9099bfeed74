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
# From the tokens of each answer to the number of the choice that it spells.
Spellings = dict[Tokens, int]
# From pairs of a prompt and the start of an answer to the logits that follow each.
NextLogits = Callable[[list[tuple[list[int], Tokens]]], torch.Tensor]

# A round follows a row's likeliest branches: at most so many, and none far less likely than the first.
BRANCHES_IN_A_ROUND, _WIDTH = 8, math.log(30)


def choice_probabilities(
    next_logits: NextLogits,
    prompts: list[list[int]],
    spellings: Spellings,
    tolerance: float | None,
    rows: int,
) -> np.ndarray:
    """By prompt and choice. Each row sums to 1, and is off by at most `tolerance`.

    Without a tolerance, a row only tells which choice is the likeliest.
    """
    trie = _Trie(spellings)
    waiting = iter(sorted(range(len(prompts)), key=prompts.__getitem__))
    searches, probabilities = dict[int, _Search](), np.zeros((len(prompts), trie.choices.max() + 1))
    branches = dict[int, list[Tokens]]()
    while True:
        for row in islice(waiting, rows - len(searches)):
            searches[row], branches[row] = _Search(trie, tolerance), [()]
        if not searches:
            return probabilities
        steps = [(row, start) for row in searches for start in branches.pop(row)]
        logits = next_logits([(prompts[row], start) for row, start in steps])
        scores = _scores_of([trie.following[start] for _, start in steps], logits)
        for (row, start), after in zip(steps, scores, strict=True):
            searches[row].follow(start, after)
        for row, search in list(searches.items()):
            if likeliest := search.likeliest():
                branches[row] = likeliest
            else:
                probabilities[row] = searches.pop(row).probabilities()


def _scores_of(tokens: list[list[int]], logits: torch.Tensor) -> list[np.ndarray]:
    """The log-probabilities of each row's tokens. No others leave the device."""
    counts = np.array([len(each) for each in tokens])
    rows, columns = upload([np.arange(len(tokens)).repeat(counts), np.concatenate(tokens)], logits.device)
    scores = logits.log_softmax(-1)[rows, columns].cpu().numpy()
    # One logit that is NaN or infinite makes its whole row NaN.
    if np.isnan(scores).any():
        raise NotFinite
    return np.split(scores, counts.cumsum()[:-1])


class _Trie:
    def __init__(self, spellings: Spellings) -> None:
        self.choices = np.array(list(spellings.values()))
        self.numbers = {answer: number for number, answer in enumerate(spellings)}
        following = defaultdict[Tokens, set[int]](set)
        # From a start to the answers that go on after it.
        self.beyond = defaultdict[Tokens, list[int]](list)
        # For each answer, the longest other that it begins with, or else one past the last.
        self.shorter = np.full(len(spellings), len(spellings))
        for answer, number in self.numbers.items():
            for length, token in enumerate(answer):
                following[start := answer[:length]].add(token)
                self.beyond[start].append(number)
                self.shorter[number] = self.numbers.get(start, self.shorter[number])
        self.following = {start: sorted(tokens) for start, tokens in following.items()}

    def shares(self, own: np.ndarray, of_longer: np.ndarray) -> np.ndarray:
        """By choice. An answer that is the start of a longer one does not get that one's probability too."""
        taken = np.bincount(self.shorter, of_longer, len(own) + 1)[:-1]
        return np.bincount(self.choices, np.maximum(own - taken, 0))


class _Search:
    def __init__(self, trie: _Trie, tolerance: float | None) -> None:
        self._trie, self._tolerance = trie, tolerance
        # Log-probabilities of the branches not yet followed, and of as much of each answer as has been.
        self._open: dict[Tokens, float] = {(): 0.0}
        self._reached = np.zeros(len(trie.choices))
        self._is_whole = np.zeros(len(trie.choices), bool)

    def follow(self, start: Tokens, scores: np.ndarray) -> None:
        trie, so_far = self._trie, self._open.pop(start)
        for token, of_token in zip(trie.following[start], scores.tolist(), strict=True):
            longer, score = (*start, token), so_far + of_token
            if (number := trie.numbers.get(longer)) is not None:
                self._reached[number], self._is_whole[number] = score, True
            if longer in trie.following:
                self._open[longer] = self._reached[trie.beyond[longer]] = score

    def likeliest(self) -> list[Tokens]:
        """The branches to follow next. None, once the row is settled."""
        best = heapq.nlargest(BRANCHES_IN_A_ROUND, self._needed(), key=self._open.__getitem__)
        return sorted(start for start in best if not self._open[start] < self._open[best[0]] - _WIDTH)

    def probabilities(self) -> np.ndarray:
        most, known = self._bounds()
        shares = self._trie.shares(most if self._tolerance is None else known, known)
        return shares / shares.sum()

    def _needed(self) -> list[Tokens]:
        trie, (most, known) = self._trie, self._bounds()
        if self._tolerance is not None:
            unknown = np.exp(np.array(list(self._open.values())) - self._reached.max()).sum()
            return [] if unknown < self._tolerance * trie.shares(known, known).sum() else list(self._open)
        may_win = trie.shares(most, known) >= trie.shares(known, most).max()
        if may_win.sum() == 1:
            return []
        matters = may_win[trie.choices]
        matters |= np.append(matters, False)[trie.shorter]
        return [start for start in self._open if matters[trie.beyond[start]].any()]

    def _bounds(self) -> tuple[np.ndarray, np.ndarray]:
        """The most and the least that each answer's probability can be, on the scale of the greatest."""
        most = np.exp(self._reached - self._reached.max())
        return most, most * self._is_whole
