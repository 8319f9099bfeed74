"""`model.forward`: logits for rows that are already token ids."""

from __future__ import annotations

from typing import ClassVar, Protocol

import numpy as np
import pyarrow as pa
import torch

from sparkloom_protos.errors import DataError, PlanError
from sparkloom_protos.v1.inference_pb2 import InferenceOptions
from sparkloom_server.executor.failures import RowError
from sparkloom_server.models.batching import Batch, list_array, pad, ragged_array, similar_lengths, to_device
from sparkloom_server.models.engine import Engine
from sparkloom_server.tasks.base import Predictor

# 1 GiB. A language model gives some 50,000 logits a token, and Arrow cannot return over 2 GiB at once.
_MOST_LOGITS = 2**28


class _ReadsTokens(Protocol):
    logits_per_token: ClassVar[bool]

    @property
    def positions(self) -> int: ...

    def model_inputs(self, examples: pa.Table) -> Batch: ...

    def logits(self, engine: Engine, inputs: Batch) -> torch.Tensor: ...


def forward_predictor(task: _ReadsTokens, options: InferenceOptions) -> Predictor:
    if options.HasField("logits_to_keep") and not options.logits_to_keep:
        raise PlanError("logits_to_keep must be above 0. Leave it out to keep every token's logits.")

    def run(engine: Engine, rows: pa.Table) -> pa.Array:
        lengths = _checked_lengths(rows, engine.vocabulary_size, task.positions)
        kept = np.minimum(lengths, options.logits_to_keep or lengths)
        found: dict[int, torch.Tensor] = {}
        for batch in similar_lengths(lengths, engine.device, options.batch_size):
            inputs = task.model_inputs(part := rows.take(batch))
            if "attention_mask" in rows.column_names:
                inputs["attention_mask"] = pad(part["attention_mask"], 0)
            logits = task.logits(engine, to_device(inputs, engine.device)).float().cpu()
            if task.logits_per_token and kept.sum() * logits.shape[-1] > _MOST_LOGITS:
                raise DataError(
                    f"The logits of {kept.sum():,} tokens in one batch of rows are over 1 GiB. "
                    "Pass logits_to_keep=1 for each row's last token, or give fewer rows at a time."
                )
            for row, values in zip(batch, logits, strict=True):
                span = slice(lengths[row] - kept[row], lengths[row])
                found[row] = values[span].clone() if task.logits_per_token else values[None]
        matrix = torch.cat([found[row] for row in range(len(rows))]).numpy()
        vectors = list_array(matrix, matrix.shape[1])
        return ragged_array(vectors, kept) if task.logits_per_token else vectors

    roles, vector = ("input_ids", "attention_mask"), pa.list_(pa.float32())
    if task.logits_per_token:
        return Predictor(roles, pa.list_(vector), run, frozenset({"batch_size", "logits_to_keep"}))
    return Predictor(roles, vector, run)


def _checked_lengths(rows: pa.Table, vocabulary_size: int, positions: int) -> np.ndarray:
    lengths = _check_integers(rows, "input_ids", below=vocabulary_size)
    if lengths.min() == 0:
        raise RowError("A row of input_ids is empty. Filter it out, or make it null.")
    if lengths.max() > positions:
        raise RowError(f"A row has {lengths.max()} input_ids, but the model takes at most {positions}.")
    masked = "attention_mask" in rows.column_names
    if masked and (_check_integers(rows, "attention_mask", below=2) != lengths).any():
        raise RowError("A row's attention_mask is not as long as its input_ids.")
    return lengths


def _check_integers(rows: pa.Table, role: str, *, below: int) -> np.ndarray:
    """The length of each row."""
    column = rows[role].combine_chunks()
    if not pa.types.is_integer(getattr(column.type, "value_type", pa.null())):
        raise DataError(f"{role} holds {column.type}, not arrays of integers.")
    if column.flatten().null_count:
        raise RowError(f"An array of {role} holds a null.")
    values = column.flatten().to_numpy()
    outside = values[(values < 0) | (values >= below)]
    if len(outside):
        raise RowError(f"{role} holds {outside[0]}, but this model takes only 0 to {below - 1}.")
    return column.value_lengths().to_numpy()
