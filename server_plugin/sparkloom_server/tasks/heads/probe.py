"""A small classifier on an embedding model's vectors."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import safetensors.numpy

# A row's features are several times the size of its vector.
_ROWS_AT_ONCE = 2048


@dataclass(frozen=True)
class Probe:
    """With only a weight and a bias, it is linear."""

    weight: np.ndarray
    bias: np.ndarray
    # For `features`.
    centre: np.ndarray | None = None
    hidden: np.ndarray | None = None
    # The share of rows that get each class whatever the logits say. It is not in them, as it would hide
    # which of two sure rows is surer.
    floor: np.ndarray | None = None
    # The answers that it has learned from, and the share of rows like theirs that it should get wrong.
    taught: int = 0
    error: float = 0.0

    def logits(self, vectors: np.ndarray) -> np.ndarray:
        """In fp32, with a column a class. Their softmax gives the probabilities."""
        logits = np.empty((len(vectors), len(self.bias)), np.float32)
        for start in range(0, len(vectors), _ROWS_AT_ONCE):
            rows = vectors[start : start + _ROWS_AT_ONCE]
            if self.centre is not None and self.hidden is not None:
                rows = features(directions(rows, self.centre), self.hidden)
            logits[start : start + _ROWS_AT_ONCE] = rows @ self.weight.T + self.bias
        return logits

    def to_bytes(self) -> bytes:
        given = {name: value for name, value in vars(self).items() if value is not None}
        # safetensors writes an array's memory as it lies.
        return safetensors.numpy.save({name: np.array(value, order="C") for name, value in given.items()})

    @classmethod
    def from_bytes(cls, data: bytes) -> Probe:
        stored: dict[str, Any] = safetensors.numpy.load(data)
        probe = cls(**stored | {name: stored[name].item() for name in {"taught", "error"} & set(stored)})
        floor = np.zeros(probe.bias.shape) if probe.floor is None else probe.floor
        if floor.shape != probe.bias.shape or not ((floor >= 0).all() and floor.sum() < 1):
            raise ValueError("The floor is not a share of the rows for each class.")
        return probe


def directions(vectors: np.ndarray, centre: np.ndarray) -> np.ndarray:
    """Of length 1, or 0 for a vector that is at the centre or is not finite."""
    rows = np.asarray(vectors, np.float32) - centre
    rows[~np.isfinite(rows).all(axis=1)] = 0
    return rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-20)


def features(rows: np.ndarray, hidden: np.ndarray) -> np.ndarray:
    """The squares of random projections stand in for all products of two coordinates."""
    return np.hstack([rows, np.square(rows @ hidden)])
