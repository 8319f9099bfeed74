"""The Arrow function behind a model as a column."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from sparkloom_protos.errors import PlanError
from sparkloom_protos.v1.inference_pb2 import InferenceOptions
from sparkloom_server.executor.failures import errors_on_the_wire
from sparkloom_server.inference.bad_rows import around_bad_rows
from sparkloom_server.inference.loaded import ModelOnExecutor
from sparkloom_server.models.engine import Engine
from sparkloom_server.store.text import with_valid_text
from sparkloom_server.tasks.base import InferenceTask, Predictor
from sparkloom_server.tasks.columns import NULLABLE_ROLES


def predictor_for(task: InferenceTask[Any], method: str, options: InferenceOptions) -> Predictor:
    name = task.spec.DESCRIPTOR.name
    if method == "generate" and not task.generates_text:
        raise PlanError(f"A {name} model does not generate text.", remedy="predict")
    predictor = task.logits_predictor(options) if method == "forward" else task.predictor(options)
    honoured = predictor.options | {"precision"}
    for field, _ in options.ListFields():
        if field.name not in honoured:
            known = ", ".join(sorted(honoured))
            mode = next((f" with {each}" for each in ("choices", "schema") if each in honoured), "")
            raise PlanError(f"This {name} model has no use for {field.name}{mode}. Its options are: {known}.")
    return predictor


def is_repeatable(task: InferenceTask[Any], method: str, options: InferenceOptions) -> bool:
    """Whether a row always gets the same answer. Only then may it be computed twice, or shared."""
    if not task.generates_text or method == "forward" or options.HasField("seed") or options.choices:
        return True
    of_model = task.folder.generation_config
    return not (options.do_sample if options.HasField("do_sample") else of_model.get("do_sample"))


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
        task, engine = self.model.load()
        predictor = predictor_for(task, self.method, self.options)
        check_argument_count(predictor, len(arguments))
        needed = [
            each for role, each in zip(predictor.roles, arguments, strict=False) if role not in NULLABLE_ROLES
        ]
        present = np.logical_and.reduce(
            [column.is_valid().to_numpy(zero_copy_only=False) for column in needed]
        )
        if not present.any():
            return pa.nulls(len(present), predictor.output_type)
        rows = with_valid_text(pa.table(dict(zip(predictor.roles, arguments, strict=False))).filter(present))
        places = np.arange(len(rows))
        if is_repeatable(task, self.method, self.options):
            rows, places = _distinct(rows)
        with torch.inference_mode():
            parts = around_bad_rows(partial(_run_in_memory, predictor, engine), rows)
        missing = pa.nulls(1, predictor.output_type)
        output = pa.concat_arrays([missing if isinstance(part, str) else part for part in parts])
        return output.take(pa.array(places[np.cumsum(present) - 1], mask=~present))


def _distinct(rows: pa.Table) -> tuple[pa.Table, np.ndarray]:
    """A column of texts without its repeats, and where each row is found in that."""
    if rows.num_columns > 1 or not pa.types.is_string(rows[0].type):
        return rows, np.arange(len(rows))
    encoded = rows[0].combine_chunks().dictionary_encode()
    return pa.table([encoded.dictionary], rows.column_names), encoded.indices.to_numpy()


def _run_in_memory(predictor: Predictor, engine: Engine, rows: pa.Table) -> pa.Array:
    """Halves the rows for as long as a GPU has no room for them."""
    # Not in an except block, whose traceback would keep the failed batch's tensors alive.
    with suppress(*([torch.OutOfMemoryError] if len(rows) > 1 else [])):
        output = predictor.run(engine, rows)
        return output.combine_chunks() if isinstance(output, pa.ChunkedArray) else output
    halves = (rows[: len(rows) // 2], rows[len(rows) // 2 :])
    return pa.concat_arrays([_run_in_memory(predictor, engine, half) for half in halves])
