"""Sending a batch through the model in parts, which takes less memory and gives the same gradient."""

from __future__ import annotations

import math

import torch

from sparkloom_server.models.batch_norm import has_batch_norm
from sparkloom_server.models.batching import Batch
from sparkloom_server.training.model import TrainingModel


def rows_are_independent(model: TrainingModel) -> bool:
    return model.objective.separable and not has_batch_norm(model.module)


def row_count(batch: Batch) -> int:
    """0 unless the batch is just tensors with a row an example."""
    counts = {len(each) if isinstance(each, torch.Tensor) and each.ndim else 0 for each in batch.values()}
    return counts.pop() if len(counts) == 1 else 0


def split_rows(batch: Batch, parts: int) -> list[Batch]:
    """As evenly as can be. The last parts are empty if there are too few rows."""
    columns = (each.tensor_split(parts) for each in batch.values())
    return [dict(zip(batch, part, strict=True)) for part in zip(*columns, strict=True)]


def micro_batches(batch: Batch, tokens: int, shards: int) -> list[Batch]:
    """Each gives a shard at most `tokens` tokens, or else one row."""
    rows = row_count(batch)
    if not rows or "input_ids" not in batch:
        return [batch]
    return split_rows(batch, math.ceil(rows / (max(1, tokens // batch["input_ids"][0].numel()) * shards)))
