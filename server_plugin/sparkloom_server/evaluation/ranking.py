"""Metrics of an order. They need every row's score, so their tally has a line a row."""

from __future__ import annotations

import math

import numpy as np

from sparkloom_protos.errors import DataError
from sparkloom_server.evaluation.tallies import Caveat, Metrics, Tally

_MOST_ROWS = 2_000_000


class _OfAllRows(Metrics):
    groups = Metrics.groups // 2

    def trim(self, tally: Tally) -> Tally:
        if len(tally.get("scored", ())) > _MOST_ROWS:
            raise DataError(f"These metrics take at most {_MOST_ROWS:,} rows. Evaluate on a sample.")
        return tally


class RankingMetrics(_OfAllRows):
    """From "scored": a query's digest, a score and a relevance. A query with nothing relevant is left out."""

    names = ("map", "mrr", "ndcg")

    def compute(self, tally: Tally) -> dict[str, float]:
        found = [_of_query(each) for each in _ranked(tally) if each.any()]
        means = np.mean(found, 0).tolist() if found else [math.nan] * len(self.names)
        return {**dict(zip(self.names, means, strict=True)), "loss": tally["loss"] / len(tally["scored"])}

    def caveats(self, tally: Tally) -> list[Caveat]:
        ranked = _ranked(tally)
        none, only = sum(not each.any() for each in ranked), sum(bool(each.all()) for each in ranked)
        return [
            Caveat(
                "queries_without_relevant",
                none,
                f"{none:,} of {len(ranked):,} queries have no relevant passage, and are left out of map, mrr "
                "and ndcg.",
            ),
            Caveat(
                "queries_with_only_relevant",
                only,
                f"{only:,} of {len(ranked):,} queries have only relevant passages, so any model gets a map "
                "and an mrr of 1 for them. Add passages that are not relevant.",
            ),
        ]


def _ranked(tally: Tally) -> list[np.ndarray]:
    """For each query, the relevance of its passages, from the highest score down."""
    queries, scores, gains = map(np.array, zip(*tally["scored"], strict=True))
    # Of equal scores the less relevant comes first, so that the order of the rows plays no part.
    order = np.lexsort((gains, -scores, queries))
    return np.split(gains[order], np.flatnonzero(np.diff(queries[order])) + 1)


def _of_query(gains: np.ndarray) -> tuple[float, float, float]:
    ranks, discounts = np.flatnonzero(gains) + 1, 1 / np.log2(np.arange(len(gains)) + 2)
    precisions = np.arange(1, len(ranks) + 1) / ranks
    return precisions.mean(), 1 / ranks[0], gains @ discounts / (np.sort(gains)[::-1] @ discounts)


class CorrelationMetrics(_OfAllRows):
    """From "scored": a predicted similarity and the true one."""

    names = ("spearman", "pearson")

    def compute(self, tally: Tally) -> dict[str, float]:
        from scipy import stats

        predicted, true = np.array(tally["scored"]).T
        if not (np.ptp(predicted) > 0 and np.ptp(true) > 0):
            return dict.fromkeys((*self.names, "loss"), math.nan)
        pearson = float(stats.pearsonr(predicted, true).statistic)
        # The training loss compares the pairs of a batch, and so would depend on the batches.
        return {
            "spearman": float(stats.spearmanr(predicted, true).statistic),
            "pearson": pearson,
            "loss": 1 - pearson,
        }
