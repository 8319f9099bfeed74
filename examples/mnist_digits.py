"""MNIST's 10,000 test digits (LeCun and Cortes)."""

import gzip
from pathlib import Path

import numpy as np

FILES = "MNIST's t10k-*-ubyte.gz"


def read_digits(folder: Path) -> tuple[np.ndarray, np.ndarray]:
    """Images of 28 x 28 bytes and their labels, in a fixed random order."""
    images = gzip.decompress((folder / "t10k-images-idx3-ubyte.gz").read_bytes())
    labels = gzip.decompress((folder / "t10k-labels-idx1-ubyte.gz").read_bytes())
    digits = np.frombuffer(labels, np.uint8, offset=8).astype(np.int32)
    order = np.random.default_rng(0).permutation(len(digits))
    return np.frombuffer(images, np.uint8, offset=16).reshape(-1, 28, 28)[order], digits[order]
