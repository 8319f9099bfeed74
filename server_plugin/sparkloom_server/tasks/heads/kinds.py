"""Heads that give one class, any number of classes, or a number."""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch.nn import functional

from sparkloom_protos.errors import DataError, PlanError, suggest
from sparkloom_protos.v1.inference_pb2 import InferenceOptions
from sparkloom_server.evaluation.classification import ClassMetrics, multi_label_tally, single_label_tally
from sparkloom_server.evaluation.regression import RegressionMetrics, regression_tally
from sparkloom_server.evaluation.tallies import Metrics, Tally
from sparkloom_server.executor.failures import RowError
from sparkloom_server.models.batching import Batch, as_struct, list_array, ragged_array
from sparkloom_server.tasks.columns import is_list, is_text
from sparkloom_server.tasks.label_reader import UNKNOWN_LABELS, LabelReader, unknown_labels
from sparkloom_server.tasks.labels import Labels

SINGLE_LABEL = "single_label_classification"
MULTI_LABEL = "multi_label_classification"
REGRESSION = "regression"


class SingleLabel:
    """Exactly one class an example."""

    objective = "cross_entropy"
    scorer: Metrics = ClassMetrics()
    tally = staticmethod(single_label_tally)
    options = frozenset({"batch_size", "all_scores", "logits"})

    def __init__(self, labels: Labels, class_weights: str = "") -> None:
        self.labels = labels
        self._class_weights = class_weights

    @cached_property
    def class_weights(self) -> torch.Tensor | None:
        wanted = json.loads(self._class_weights or "null")
        if wanted is None:
            return None
        if wanted == "balanced":
            counts = torch.tensor(self.labels.counts, dtype=torch.float32)
            return counts.sum() / (len(counts) * counts.clamp(min=1))
        if not isinstance(wanted, dict):
            raise PlanError('class_weights must be "balanced" or a dict from label to weight.')
        for name, weight in wanted.items():
            if name not in (*self.labels.names, *map(str, self.labels.values)):
                raise PlanError(f"class_weights names {name!r}. {suggest(name, self.labels.names)}")
            if not isinstance(weight, int | float) or not 0 < weight < math.inf:
                raise PlanError(f"class_weights must be numbers above 0, not {weight!r}.")
        spellings = zip(self.labels.names, map(str, self.labels.values), strict=True)
        return torch.tensor([float(wanted.get(name) or wanted.get(value, 1)) for name, value in spellings])

    def config(self) -> dict[str, Any]:
        return {**self.labels.as_config(), "problem_type": SINGLE_LABEL}

    def encode(self, column: pa.ChunkedArray, reader: LabelReader) -> pa.Array:
        return reader.ids(column)

    def collate(self, examples: pa.Table) -> Batch:
        return {"labels": torch.tensor(examples["labels"].to_numpy()).long(), **unknown_labels(examples)}

    def logits_for_loss(self, logits: torch.Tensor) -> torch.Tensor:
        return logits

    def output_type(self, options: InferenceOptions) -> pa.DataType:
        return self.decode(torch.zeros(0, len(self.labels)), options).type

    def decode(self, logits: torch.Tensor, options: InferenceOptions) -> pa.Array:
        scores = self._scores(logits).numpy()
        fields = self._answer(scores, options)
        if options.all_scores:
            every_label = self.labels.decode(np.tile(np.arange(len(self.labels)), len(scores)))
            pairs = as_struct({"label": every_label, "score": pa.array(scores.reshape(-1))})
            fields["scores"] = list_array(pairs, len(self.labels))
        return _with_logits(fields, logits, options)

    def _scores(self, logits: torch.Tensor) -> torch.Tensor:
        return self.logits_for_loss(logits).softmax(-1)

    def _answer(self, scores: np.ndarray, options: InferenceOptions) -> dict[str, pa.Array]:
        return {"label": self.labels.decode(scores.argmax(-1)), "score": pa.array(scores.max(-1))}


class OneOutput(SingleLabel):
    """Two classes from one logit, as a cross-encoder gives it."""

    def config(self) -> dict[str, Any]:
        # transformers has no name for this. With none, its pipeline applies the sigmoid.
        return {"problem_type": None}

    def logits_for_loss(self, logits: torch.Tensor) -> torch.Tensor:
        """The softmax of (0, z) is the sigmoid of z, so their cross-entropy is the binary one."""
        return functional.pad(logits[:, :1], (1, 0))


class MultiLabel(SingleLabel):
    """Any number of classes an example."""

    objective = "binary_cross_entropy"
    tally = staticmethod(multi_label_tally)
    options = SingleLabel.options | {"threshold"}

    def config(self) -> dict[str, Any]:
        return {**self.labels.as_config(), "problem_type": MULTI_LABEL}

    def encode(self, column: pa.ChunkedArray, reader: LabelReader) -> pa.Array:
        return reader.id_lists(column)

    def collate(self, examples: pa.Table) -> Batch:
        unknown = unknown_labels(examples)
        targets = torch.zeros(len(examples), len(self.labels) + len(unknown.get(UNKNOWN_LABELS, ())))
        for row, ids in enumerate(examples["labels"].to_pylist()):
            targets[row, ids] = 1
        return {"labels": targets, **unknown}

    def _scores(self, logits: torch.Tensor) -> torch.Tensor:
        return logits.sigmoid()

    def _answer(self, scores: np.ndarray, options: InferenceOptions) -> dict[str, pa.Array]:
        chosen = scores >= (options.threshold if options.HasField("threshold") else 0.5)
        labels, counts = self.labels.decode(chosen.nonzero()[1]), chosen.sum(-1)
        return {
            "label": ragged_array(labels, counts),
            "score": ragged_array(pa.array(scores[chosen]), counts),
        }


class Regression:
    """One number an example."""

    objective = "squared_error"
    scorer: Metrics = RegressionMetrics()
    options = frozenset({"batch_size", "logits"})

    def config(self) -> dict[str, Any]:
        return {**Labels(["LABEL_0"], "string").as_config(), "problem_type": REGRESSION}

    def encode(self, column: pa.ChunkedArray, reader: LabelReader) -> pa.Array:
        if is_text(column.type) or is_list(column.type):
            raise DataError(f"The label column holds {column.type}, but this model predicts one number.")
        values = column.combine_chunks().cast(pa.float64(), safe=False).cast(pa.float32(), safe=False)
        if not np.isfinite(values.to_numpy()).all():
            raise RowError("A label is infinite, or too large for 32 bits. Remove or rescale it.")
        return values

    def collate(self, examples: pa.Table) -> Batch:
        return {"labels": torch.tensor(examples["labels"].to_numpy())}

    def logits_for_loss(self, logits: torch.Tensor) -> torch.Tensor:
        return logits

    def tally(self, logits: torch.Tensor, targets: torch.Tensor, unknown: Sequence[object]) -> Tally:
        return regression_tally(logits, targets)

    def output_type(self, options: InferenceOptions) -> pa.DataType:
        return self.decode(torch.zeros(0, 1), options).type

    def decode(self, logits: torch.Tensor, options: InferenceOptions) -> pa.Array:
        return _with_logits({"label": pa.array(logits[:, 0].double().numpy())}, logits, options)


def _with_logits(fields: dict[str, pa.Array], logits: torch.Tensor, options: InferenceOptions) -> pa.Array:
    if options.logits:
        fields["logits"] = list_array(logits.numpy(), logits.shape[1])
    return as_struct(fields)
