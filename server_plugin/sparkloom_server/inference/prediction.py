"""The Arrow function behind a model as a column."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from sparkloom_protos.errors import PlanError
from sparkloom_protos.v1.inference_pb2 import InferenceOptions
from sparkloom_server.executor.failures import errors_on_the_wire
from sparkloom_server.inference.loaded import ModelOnExecutor
from sparkloom_server.tasks.base import Predictor, Task


def predictor_for(task: Task[Any], method: str, options: InferenceOptions) -> Predictor:
    name = task.spec.DESCRIPTOR.name
    if method == "generate" and not task.generates_text:
        raise PlanError(f"A {name} model does not generate text. Use predict().")
    predictor = task.logits_predictor(options) if method == "forward" else task.predictor(options)
    for field, _ in options.ListFields():
        if field.name not in predictor.options:
            known = ", ".join(sorted(predictor.options))
            raise PlanError(f"This {name} model has no use for {field.name}. Its options are: {known}.")
    return predictor


def check_argument_count(predictor: Predictor, count: int) -> None:
    if not predictor.required <= count <= len(predictor.roles):
        wanted = ", ".join(predictor.roles[: predictor.required])
        raise PlanError(f"The model takes {predictor.required} input(s) a row ({wanted}), but got {count}.")


@dataclass(frozen=True)
class Predict:
    model: ModelOnExecutor
    method: str
    options: InferenceOptions

    def __call__(self, batches: Iterator[pa.Array | tuple[pa.Array, ...]]) -> Iterator[pa.Array]:
        for arguments in batches:
            with errors_on_the_wire():
                output = self._predict(arguments if isinstance(arguments, tuple) else (arguments,))
            yield output

    def _predict(self, arguments: tuple[pa.Array, ...]) -> pa.Array:
        task, model = self.model.load()
        predictor = predictor_for(task, self.method, self.options)
        check_argument_count(predictor, len(arguments))
        present = np.logical_and.reduce(
            [column.is_valid().to_numpy(zero_copy_only=False) for column in arguments]
        )
        if not present.any():
            return pa.nulls(len(present), predictor.output_type)
        rows = pa.table(dict(zip(predictor.roles, arguments, strict=False))).filter(present)
        with torch.inference_mode():
            output = predictor.run(model, rows)
        if isinstance(output, pa.ChunkedArray):
            output = output.combine_chunks()
        return output.take(pa.array(np.cumsum(present) - 1, mask=~present))
