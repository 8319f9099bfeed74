"""Forming padded batches from Arrow columns."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import ArrayLike

# Small enough for a CPU's cache, and large enough to keep a GPU busy.
TOKENS_PER_BATCH = {"cpu": 1024, "cuda": 16384}
# The label of a token that has none, as in torch's losses.
IGNORED = -100

# Tensors, perhaps inside lists and dicts.
Batch = dict[str, Any]


def device_of(model: torch.nn.Module) -> torch.device:
    return next(model.parameters()).device


def to_device(value: Any, device: torch.device) -> Any:
    if isinstance(value, torch.Tensor):
        # Only from pinned memory does the copy overlap with the GPU's work.
        pins = device.type == "cuda" and value.is_cpu
        return (value.pin_memory() if pins else value).to(device, non_blocking=True)
    if isinstance(value, Mapping):
        return {key: to_device(item, device) for key, item in value.items()}
    if isinstance(value, list):
        return [to_device(item, device) for item in value]
    return value


def upload(numbers: ArrayLike, device: torch.device) -> torch.Tensor:
    """`torch.tensor(..., device=)` waits for all of a GPU's work, and so does indexing by a list."""
    return to_device(torch.from_numpy(np.ascontiguousarray(numbers, np.int64)), device)


def digest(numbers: Sequence[int]) -> int:
    """63 bits that stand for the numbers, alike in every process."""
    hashed = hashlib.blake2b(np.array(numbers, "<i8").tobytes(), digest_size=8)
    return int.from_bytes(hashed.digest(), "little") >> 1


def id_lists(rows: Sequence[Any]) -> pa.ListArray:
    return pa.array(rows, pa.list_(pa.int32()))


def token_examples(input_ids: Sequence[Any], **more: Sequence[Any]) -> pa.Table:
    """Examples from lists of ids, with their lengths."""
    columns = {name: id_lists(rows) for name, rows in {"input_ids": input_ids, **more}.items()}
    return pa.table({**columns, "length": columns["input_ids"].value_lengths()})


def pad(column: pa.Array | pa.ChunkedArray, fill: int, *, left: bool = False) -> torch.Tensor:
    """A column of integer lists as one int64 matrix, as wide as its longest row."""
    if isinstance(column, pa.ChunkedArray):
        column = column.combine_chunks()
    mask = padding_mask(column, left=left).numpy().astype(bool)
    matrix = np.full(mask.shape, fill, dtype=np.int64)
    matrix[mask] = column.flatten().to_numpy()
    return torch.from_numpy(matrix)


def padding_mask(column: pa.Array | pa.ChunkedArray, *, left: bool = False) -> torch.Tensor:
    """1 where `pad` puts a value and 0 where it fills, even if the value equals the fill."""
    if isinstance(column, pa.ChunkedArray):
        column = column.combine_chunks()
    lengths = column.value_lengths().to_numpy()
    positions = np.arange(max(lengths.max(), 1))
    mask = (positions[::-1] if left else positions) < lengths[:, None]
    return torch.from_numpy(mask.astype(np.int64))


def padded_inputs(prompts: list[list[int]], fill: int, device: torch.device, *, left: bool = False) -> Batch:
    ids = id_lists(prompts)
    inputs = {"input_ids": pad(ids, fill, left=left), "attention_mask": padding_mask(ids, left=left)}
    return to_device(inputs, device)


def tokens_per_batch(device: torch.device) -> int:
    return TOKENS_PER_BATCH.get(device.type, TOKENS_PER_BATCH["cpu"])


def similar_lengths(lengths: np.ndarray, device: torch.device, max_rows: int = 0) -> Iterator[np.ndarray]:
    """Row numbers in batches that need little padding, longest first so that memory peaks early."""
    order = np.argsort(-lengths, kind="stable")
    budget = tokens_per_batch(device)
    start = 0
    while start < len(order):
        width = max(1, int(lengths[order[start]]))
        size = max_rows or max(1, budget // width)
        if not max_rows:
            # Past a quarter of the budget, a larger batch saves less than padding by a tenth would cost.
            alike = np.count_nonzero(lengths[order[start : start + size]] >= 0.9 * width)
            size = max(1, size // 4, int(alike))
        yield order[start : start + size]
        start += size


def list_array(matrix: np.ndarray | pa.Array, width: int) -> pa.ListArray:
    """Values, row after row, as lists of `width` each."""
    values = pa.array(matrix.reshape(-1)) if isinstance(matrix, np.ndarray) else matrix
    return pa.ListArray.from_arrays(np.arange(0, len(values) + 1, width, dtype=np.int32), values)


def ragged_array(values: pa.Array, lengths: np.ndarray) -> pa.ListArray:
    return pa.ListArray.from_arrays(np.concatenate([[0], np.cumsum(lengths)]).astype(np.int32), values)


def as_struct(fields: dict[str, pa.Array]) -> pa.Array:
    return pa.StructArray.from_arrays(list(fields.values()), list(fields))
