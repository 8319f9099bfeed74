"""Sums over any part of the data, from which a metric of all the data follows."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np
import pyarrow as pa
import torch

from sparkloom_server.evaluation.intervals import GROUPS
from sparkloom_server.models.batching import Batch, similar_lengths, to_device
from sparkloom_server.models.engine import Engine

# What evaluation adds up over batches and shards: numbers are summed and lists joined. JSON values only.
Tally = dict[str, Any]

# A key of a tally, which it has only if the model gave NaN or infinity: the number of such batches.
NOT_FINITE = "not_finite_batches"

_ROWS_PER_BATCH_WITHOUT_LENGTHS = 16
# Fewer answers than this tell nothing either way.
FEWEST_ANSWERS = 20
# Of a score that runs from 0 for guessing to 1.
NEXT_TO_NOTHING = 0.02
# A model that gets this far from chance to perfect has learned something, however few the answers.
_CLEAR_GAIN = 0.25


class Caveat(NamedTuple):
    """Something in the data that the metrics leave out or that flatters them, and how often it occurs."""

    name: str
    times: int
    warning: str


class Metrics:
    """Turns a tally into named scores. This one gives only the mean loss, from "loss" and "rows"."""

    # What `compute` gives beside "loss". A promotion goes by the first.
    names: tuple[str, ...] = ()
    # From a sum in the tally to the means over it. Models that differ in the sum cannot be compared in those.
    divisors: ClassVar[Mapping[str, tuple[str, ...]]] = {"unknown": ("loss",)}
    # An interval computes the metrics once for each, so slow ones take a fraction of the usual number.
    groups = GROUPS
    # If set, `trim` keeps a sample, and a comparison draws one of this size for all its models.
    most_rows = 0

    def brief(self, tally: Tally) -> Tally:
        """Without what only a report needs."""
        return tally

    def trim(self, tally: Tally) -> Tally:
        """Keeps a tally's lists bounded. Called after each addition."""
        return tally

    def compute(self, tally: Tally) -> dict[str, float]:
        return {"loss": tally["loss"] / tally["rows"]}

    def guessing(self, tally: Tally) -> str | None:
        """If the tally is no better than guessing, a clause that gives the scores."""
        return None

    def has_clearly_learned(self, tally: Tally) -> bool:
        """Whether it is so far from guessing that more rows need not be looked at."""
        return False

    def caveats(self, tally: Tally) -> list[Caveat]:
        """Those that occur 0 times may be among them."""
        return []


def mean_loss(tally: Tally, unit: str) -> float:
    """A label that the model lacks has no probability, so the mean leaves the "unknown" ones out."""
    count = tally[unit] - tally.get("unknown", 0)
    return tally["loss"] / count if count else math.nan


def hits_by_chance(hits: float, expected: float, answers: float) -> str | None:
    """Words for `hits` of `answers` if they are within two standard deviations of the `expected` ones."""
    if answers < FEWEST_ANSWERS or expected >= answers:
        return None
    margin = min(2 * math.sqrt(expected * (1 - expected / answers)), _CLEAR_GAIN * (answers - expected))
    if hits > expected + margin:
        return None
    return f"it gets {hits / answers:.1%} right, where chance gives {expected / answers:.1%}"


def is_far_from_chance(hits: float, expected: float, answers: float) -> bool:
    """By four standard deviations, and by more than `hits_by_chance` would ask of any number of answers."""
    if answers < FEWEST_ANSWERS:
        return False
    deviation = math.sqrt(max(0, expected * (1 - expected / answers)))
    return hits > expected + max(4 * deviation, _CLEAR_GAIN * (answers - expected))


class Evaluable(Protocol):
    scorer: Metrics

    def collate(self, examples: pa.Table, *, training: bool) -> Batch: ...

    def tally(self, engine: Engine, batch: Batch) -> Tally: ...

    def metrics(self, tally: Tally) -> dict[str, float]: ...


def metrics_of(task: Evaluable, tally: Tally) -> dict[str, float]:
    """All NaN if an output was not finite, since a NaN wins an argmax and is ranked below nothing."""
    metrics = task.metrics(tally)
    return dict.fromkeys(metrics, math.nan) if tally.get(NOT_FINITE) else metrics


def caveats_of(scorer: Metrics, tally: Tally) -> list[Caveat]:
    if times := tally.get(NOT_FINITE):
        return [
            Caveat(NOT_FINITE, times, "Some of the model's outputs were not finite, so the metrics are NaN.")
        ]
    return [caveat for caveat in scorer.caveats(tally) if caveat.times]


def finite_tally(outputs: torch.Tensor) -> Tally:
    """For a tally that keeps the outputs. One that sums them shows a NaN by itself."""
    return {} if outputs.isfinite().all() else {NOT_FINITE: 1}


def add_tallies(task: Evaluable, tallies: Iterable[Tally]) -> Tally:
    total: Tally = {}
    for tally in tallies:
        for name, value in tally.items():
            if isinstance(value, list):
                total.setdefault(name, []).extend(value)
            else:
                total[name] = total.get(name, 0) + value
        total = task.scorer.trim(total) if total else total
    return total


@torch.no_grad()
def tally_examples(task: Evaluable, engine: Engine, examples: pa.Table, batch_size: int = 0) -> Tally:
    device = engine.device
    if len(examples) == 0:
        return {}
    if "length" in examples.column_names:
        lengths = examples["length"].to_numpy()
    else:
        lengths, batch_size = np.ones(len(examples)), batch_size or _ROWS_PER_BATCH_WITHOUT_LENGTHS
    batches = similar_lengths(lengths, device, batch_size)
    collated = (task.collate(examples.take(rows), training=False) for rows in batches)
    return add_tallies(task, (_marked(task.tally(engine, to_device(batch, device))) for batch in collated))


def _marked(tally: Tally) -> Tally:
    has_nan = any(isinstance(value, float) and math.isnan(value) for value in tally.values())
    return {**tally, NOT_FINITE: 1} if has_nan else tally
