"""A head that gives one number."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from sparkloom_protos.errors import DataError
from sparkloom_protos.v1.inference_pb2 import InferenceOptions
from sparkloom_server.evaluation.regression import RegressionMetrics, regression_tally
from sparkloom_server.evaluation.tallies import Metrics, Tally
from sparkloom_server.executor.failures import RowError
from sparkloom_server.tasks.columns import is_list, is_text
from sparkloom_server.tasks.heads.classification import with_logits
from sparkloom_server.tasks.label_reader import LabelReader
from sparkloom_server.tasks.labels import Labels

REGRESSION = "regression"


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

    def collate(self, column: pa.ChunkedArray, unknown: int) -> torch.Tensor:
        return torch.tensor(column.to_numpy())

    def logits_for_loss(self, logits: torch.Tensor) -> torch.Tensor:
        return logits

    def tally(self, logits: torch.Tensor, targets: torch.Tensor, unknown: Sequence[object]) -> Tally:
        return regression_tally(logits, targets)

    def output_type(self, options: InferenceOptions) -> pa.DataType:
        return self.decode(torch.zeros(0, 1), options).type

    def decode(self, logits: torch.Tensor, options: InferenceOptions) -> pa.Array:
        return with_logits({"label": pa.array(logits[:, 0].double().numpy())}, logits, options)
