"""The Arrow function behind a model as a column."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from sparkloom_protos.errors import PlanError
from sparkloom_protos.v1.inference_pb2 import InferenceOptions
from sparkloom_server.executor.failures import errors_on_the_wire
from sparkloom_server.inference.bad_rows import around_bad_rows
from sparkloom_server.inference.details import detailed_type, with_details
from sparkloom_server.inference.loaded import ModelOnExecutor
from sparkloom_server.models.engine import Engine
from sparkloom_server.store.text import with_valid_text
from sparkloom_server.tasks.base import InferenceTask, Predictor
from sparkloom_server.tasks.columns import NULLABLE_ROLES

_NULL_INPUT, _NO_ANSWER = "An input is null.", "The model gives no answer for this row."
# For each row: its prediction, why it has none, and whether it was cut.
_Answers = tuple[pa.Array, ...]


def predictor_for(task: InferenceTask[Any], method: str, options: InferenceOptions) -> Predictor:
    name = task.spec.DESCRIPTOR.name
    if method == "generate" and not task.generates_text:
        raise PlanError(f"A {name} model does not generate text.", remedy="predict")
    predictor = task.logits_predictor(options) if method == "forward" else task.predictor(options)
    honoured = predictor.options | {"precision", "details"}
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
    # The model's name and version, for `details`.
    title: str = ""

    def __call__(self, batches: Iterator[pa.Array | tuple[pa.Array, ...]]) -> Iterator[pa.Array]:
        for arguments in batches:
            with errors_on_the_wire():
                output = self.rows(arguments if isinstance(arguments, tuple) else (arguments,))
            yield output

    def rows(self, arguments: tuple[pa.Array, ...]) -> pa.Array:
        return predict_rows(*self.model.load(), self.method, self.options, arguments, self.title)

    def type_with(self, predictor: Predictor) -> pa.DataType:
        return detailed_type(predictor.output_type) if self.options.details else predictor.output_type


def predict_rows(
    task: InferenceTask[Any],
    engine: Engine,
    method: str,
    options: InferenceOptions,
    arguments: tuple[pa.Array, ...],
    title: str = "",
) -> pa.Array:
    predictor = predictor_for(task, method, options)
    check_argument_count(predictor, len(arguments))
    rows = pa.table(dict(zip(predictor.roles, arguments, strict=False)))
    needed = [rows[role] for role in rows.column_names if role not in NULLABLE_ROLES]
    present = np.logical_and.reduce([column.is_valid().to_numpy() for column in needed])
    rows = with_valid_text(rows.filter(present))
    places = np.arange(len(rows))
    if len(rows) and is_repeatable(task, method, options):
        rows, places = _distinct(rows)
    with torch.inference_mode():
        parts = around_bad_rows(partial(_run_in_memory, predictor, engine), rows) if len(rows) else []
    # The rows with a null all take the last answer.
    answers = [_refused(predictor, part) if isinstance(part, str) else part for part in [*parts, _NULL_INPUT]]
    chosen = np.full(len(present), len(rows))
    chosen[present] = places
    values, errors, cut = (pa.concat_arrays(list(each)).take(chosen) for each in zip(*answers, strict=True))
    return with_details(values, errors, cut, title) if options.details else values


def _refused(predictor: Predictor, reason: str) -> _Answers:
    return pa.nulls(1, predictor.output_type), pa.array([reason]), pa.array([False])


def _distinct(rows: pa.Table) -> tuple[pa.Table, np.ndarray]:
    """A column of texts without its repeats, and where each row is found in that."""
    if rows.num_columns > 1 or not pa.types.is_string(rows[0].type):
        return rows, np.arange(len(rows))
    encoded = rows[0].combine_chunks().dictionary_encode()
    return pa.table([encoded.dictionary], rows.column_names), encoded.indices.to_numpy()


def _run_in_memory(predictor: Predictor, engine: Engine, rows: pa.Table) -> _Answers:
    """Halves the rows for as long as a GPU has no room for them."""
    # Not in an except block, whose traceback would keep the failed batch's tensors alive.
    with suppress(*([torch.OutOfMemoryError] if len(rows) > 1 else [])):
        answers = predictor.answers(engine, rows)
        values = (
            answers.values.combine_chunks() if isinstance(answers.values, pa.ChunkedArray) else answers.values
        )
        errors = pa.array(answers.errors, pa.string()) if answers.errors else pa.nulls(len(rows), pa.string())
        errors = pc.coalesce(errors, pc.if_else(values.is_null(), _NO_ANSWER, None))
        return values, errors, pa.array(answers.truncated or np.zeros(len(rows), bool), pa.bool_())
    halves = (
        _run_in_memory(predictor, engine, half) for half in (rows[: len(rows) // 2], rows[len(rows) // 2 :])
    )
    return tuple(pa.concat_arrays(list(each)) for each in zip(*halves, strict=True))
