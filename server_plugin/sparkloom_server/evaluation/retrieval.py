"""How well the vectors of texts find those of their matches."""

from __future__ import annotations

import base64
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from sparkloom_server.evaluation.tallies import Caveat, Metrics, Tally, finite_tally, hits_by_chance
from sparkloom_server.models.batching import digest

# Evaluation ranks this many pairs against one another. Their digests choose them, so batches do not.
RANKED_PAIRS = 2000
# And fewer if, with their negatives, they have more texts than this.
RANKED_TEXTS = 16_000
# Pads the digests of an example that has fewer negatives than others of its batch.
NO_TEXT = -1


class RetrievalMetrics(Metrics):
    names = ("accuracy", "mrr")
    groups = Metrics.groups // 2
    most_rows = RANKED_PAIRS

    def __init__(self, scale: float) -> None:
        self._scale = scale

    def trim(self, tally: Tally) -> Tally:
        by_digest = {pair[0]: pair for pair in tally.get("pairs", ())}
        pairs = [by_digest[key] for key in sorted(by_digest)[:RANKED_PAIRS]]
        # The pair that crosses the limit stays, or a later tally could take smaller ones in its place.
        totals = np.cumsum([len(keys) for _, keys, _ in pairs])
        return {**tally, "pairs": pairs[: np.searchsorted(totals, RANKED_TEXTS) + 1]}

    def compute(self, tally: Tally) -> dict[str, float]:
        """How well each text finds its match among the distinct texts that the pairs offer."""
        _, keys, packed = zip(*self.trim(tally)["pairs"], strict=True)
        vectors = [
            np.frombuffer(base64.b64decode(row), np.float32).reshape(len(own), -1)
            for own, row in zip(keys, packed, strict=True)
        ]
        texts, candidates = np.stack([row[0] for row in vectors]), np.stack(_candidates(vectors))
        ignored = torch.from_numpy(not_negatives(keys))
        scores = pair_scores(torch.from_numpy(texts), torch.from_numpy(candidates), ignored, self._scale)
        repeated = np.ones(scores.shape[1], bool)
        repeated[np.unique(_candidates(keys), return_index=True)[1]] = False
        others = scores.masked_fill(torch.from_numpy(repeated), -torch.inf).fill_diagonal_(-torch.inf)
        own = scores.diagonal()
        ranks = 1 + (others >= own[:, None]).sum(1)
        return {
            "accuracy": (ranks == 1).double().mean().item(),
            "mrr": (1 / ranks.double()).mean().item(),
            "loss": (torch.logaddexp(others.logsumexp(1), own) - own).mean().item(),
        }

    def guessing(self, tally: Tally) -> str | None:
        pairs = self.trim(tally)["pairs"]
        candidates = {candidate for _, keys, _ in pairs for candidate in keys[1:]}
        hits = self.compute(tally)["accuracy"] * len(pairs)
        return hits_by_chance(hits, len(pairs) / len(candidates), len(pairs))

    def caveats(self, tally: Tally) -> list[Caveat]:
        pairs, rows = self.trim(tally)["pairs"], tally["rows"]
        is_full = len(pairs) == RANKED_PAIRS or sum(len(keys) for _, keys, _ in pairs) >= RANKED_TEXTS
        unranked = rows - len(pairs) if is_full else 0
        return [
            Caveat(
                "unranked_pairs",
                unranked,
                f"A sample of {len(pairs):,} of the {rows:,} pairs was ranked. Among all of them, a text's "
                "match would be harder to find.",
            )
        ]


def retrieval_tally(vectors: Iterable[torch.Tensor], digests: torch.Tensor) -> Tally:
    """Both have a row an example: its text, its match, and any negatives."""
    rows = [row.cpu() for row in vectors]
    pairs = [
        [digest(keys), keys, base64.b64encode(row.numpy().tobytes()).decode()]
        for keys, row in zip(digest_lists(digests), rows, strict=True)
    ]
    return {"pairs": pairs, "rows": len(pairs), **finite_tally(torch.cat(rows))}


def digest_lists(digests: torch.Tensor) -> list[list[int]]:
    return [[key for key in row if key != NO_TEXT] for row in digests.tolist()]


def not_negatives(digests: Sequence[Sequence[int]]) -> np.ndarray:
    """For each example's text, the candidates that some example pairs with it, and that text itself.

    The candidates are every match, then every negative. A text's own match, on the diagonal, is not marked.
    """
    count = len(digests)
    distinct, numbers = np.unique([*(row[0] for row in digests), *_candidates(digests)], return_inverse=True)
    texts, candidates = numbers[:count], numbers[count:]
    queries = np.unique(texts, return_inverse=True)[1]
    known = np.zeros((count, len(distinct)), bool)
    known[queries, candidates[:count]] = known[queries, texts] = True
    marked = known[queries].take(candidates, axis=1)
    np.fill_diagonal(marked, False)
    return marked


def pair_scores(
    texts: torch.Tensor, candidates: torch.Tensor, ignored: torch.Tensor, scale: float
) -> torch.Tensor:
    """Each text against each candidate, in the order of `not_negatives`."""
    with torch.autocast(texts.device.type, enabled=False):
        scores = functional.normalize(texts) @ functional.normalize(candidates).T * scale
    return scores.masked_fill(ignored, -torch.inf)


def _candidates(examples: Sequence[Any]) -> list[Any]:
    return [*(row[1] for row in examples), *(negative for row in examples for negative in row[2:])]
