"""A small classifier on an embedding model's vectors."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import safetensors.numpy

# Among a model's files, beside those of the embedding model.
PROBE_FILE = "probe.safetensors"


@dataclass(frozen=True)
class Probe:
    weight: np.ndarray
    bias: np.ndarray

    def logits(self, vectors: np.ndarray) -> np.ndarray:
        """In fp32, with a column a class. Their softmax gives the probabilities."""
        return (vectors @ self.weight.T + self.bias).astype(np.float32)

    def to_bytes(self) -> bytes:
        return safetensors.numpy.save(vars(self))

    @classmethod
    def from_bytes(cls, data: bytes) -> Probe:
        return cls(**safetensors.numpy.load(data))
