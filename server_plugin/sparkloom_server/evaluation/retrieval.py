"""How well the vectors of texts find those of their matches."""

from __future__ import annotations

import base64

import numpy as np
import torch
from torch.nn import functional

from sparkloom_server.evaluation.tallies import Caveat, Metrics, Tally, finite_tally, hits_by_chance
from sparkloom_server.models.batching import digest, to_device

# Evaluation ranks this many pairs against one another. Their digests choose them, so batches do not.
RANKED_PAIRS = 2000


class RetrievalMetrics(Metrics):
    names = ("accuracy", "mrr")

    def __init__(self, scale: float) -> None:
        self._scale = scale

    def trim(self, tally: Tally) -> Tally:
        by_digest = {pair[0]: pair for pair in tally.get("pairs", ())}
        return {**tally, "pairs": [by_digest[key] for key in sorted(by_digest)[:RANKED_PAIRS]]}

    def compute(self, tally: Tally) -> dict[str, float]:
        """How well each text finds its match among the distinct texts that the pairs offer."""
        _, keys, packed = zip(*self.trim(tally)["pairs"], strict=True)
        digests = np.array(keys)
        vectors = np.stack([np.frombuffer(base64.b64decode(row), np.float32) for row in packed])
        scores = pair_scores(torch.from_numpy(vectors).view(*digests.shape, -1), digests, self._scale)
        repeated = np.ones(scores.shape[1], bool)
        repeated[np.unique(digests[:, 1:].T, return_index=True)[1]] = False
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
        unranked = rows - len(pairs) if len(pairs) == RANKED_PAIRS else 0
        return [
            Caveat(
                "unranked_pairs",
                unranked,
                f"A sample of {RANKED_PAIRS:,} of the {rows:,} pairs was ranked. Among all of them, a text's "
                "match would be harder to find.",
            )
        ]


def retrieval_tally(vectors: torch.Tensor, digests: torch.Tensor) -> Tally:
    pairs = [
        [digest(keys), keys, base64.b64encode(row.tobytes()).decode()]
        for keys, row in zip(digests.tolist(), vectors.cpu().numpy(), strict=True)
    ]
    return {"pairs": pairs, "rows": len(pairs), **finite_tally(vectors)}


def pair_scores(vectors: torch.Tensor, digests: np.ndarray, scale: float) -> torch.Tensor:
    """Each text against every match, then every negative. Its own match is on the diagonal.

    `vectors` and `digests` have a row an example and a column a role: text, match and perhaps negative.
    """
    units = functional.normalize(vectors, dim=-1)
    with torch.autocast(units.device.type, enabled=False):
        scores = units[:, 0] @ units[:, 1:].transpose(0, 1).flatten(0, 1).T * scale
    # A candidate that some row pairs with the same text is no negative, and nor is that text itself.
    numbers = np.unique(digests, return_inverse=True)[1].reshape(digests.shape)
    texts, candidates = numbers[:, :1], numbers[:, 1:].T.reshape(-1)
    pairings = texts * numbers.size + candidates
    matching = np.isin(pairings, pairings.diagonal()) | (texts == candidates)
    np.fill_diagonal(matching, False)
    return scores.masked_fill(to_device(torch.from_numpy(matching), scores.device), -torch.inf)
