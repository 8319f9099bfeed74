"""What the MNIST examples share: their arguments, and the 10,000 test digits of LeCun and Cortes."""

import argparse
import gzip
from pathlib import Path

import numpy as np


def parse_arguments(description: str) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--data", type=Path, required=True, help="the folder with MNIST's t10k-*-ubyte.gz")
    parser.add_argument("--remote", help="sc://host:port; by default SPARK_REMOTE, or a local server")
    return parser.parse_args()


def read_digits(folder: Path) -> tuple[np.ndarray, np.ndarray]:
    """Images of 28 x 28 bytes and their labels, in a fixed random order."""
    images = gzip.decompress((folder / "t10k-images-idx3-ubyte.gz").read_bytes())
    labels = gzip.decompress((folder / "t10k-labels-idx1-ubyte.gz").read_bytes())
    digits = np.frombuffer(labels, np.uint8, offset=8).astype(np.int32)
    order = np.random.default_rng(0).permutation(len(digits))
    return np.frombuffer(images, np.uint8, offset=16).reshape(-1, 28, 28)[order], digits[order]
