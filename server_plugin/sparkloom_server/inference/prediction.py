"""Predicting for a batch of rows."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
import xxhash

from sparkloom_protos.errors import PlanError
from sparkloom_protos.v1.inference_pb2 import InferenceOptions
from sparkloom_server.executor import model_cache
from sparkloom_server.executor.failures import NotFinite
from sparkloom_server.inference.backends import open_backend
from sparkloom_server.inference.bad_rows import around_bad_rows, in_portions
from sparkloom_server.inference.endpoints.answer_cache import first_askers
from sparkloom_server.inference.finite import is_finite
from sparkloom_server.inference.loaded import ModelOnExecutor
from sparkloom_server.inference.metering.receipts import Predicted
from sparkloom_server.models.backend import Backend
from sparkloom_server.store.arrow_streams import table_bytes, with_valid_text
from sparkloom_server.tasks.base import InferenceTask, Predictor
from sparkloom_server.tasks.columns import NULLABLE_ROLES

_NULL_INPUT, _NO_ANSWER = "An input is null.", "The model gives no answer for this row."
# For each row: its prediction, why it has none, and whether it was cut.
_ANSWER_NAMES = ["value", "error", "truncated"]
_DETAILS = pa.struct({"error": pa.string(), "truncated": pa.bool_(), "model": pa.string()})
# Spark's second request for a row follows the first by a few batches, of 10,000 rows each.
_RECENT_ROWS, _RECENT_BYTES = 50_000, 128 << 20
_Compute = Callable[[pa.Table], pa.Table]


def predictor_for(task: InferenceTask[Any], method: str, options: InferenceOptions) -> Predictor:
    name = task.spec.DESCRIPTOR.name
    if method == "generate" and not task.generates_text:
        raise PlanError(f"A {name} model does not generate text.", remedy="predict")
    length = None if method == "forward" else task.length_option
    task = task.with_max_length(getattr(options, length)) if length else task
    predictor = task.logits_predictor(options) if method == "forward" else task.predictor(options)
    honoured = predictor.options | {"precision", "details", *filter(None, [length])}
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


class Counting(msgspec.Struct, frozen=True):
    count: Callable[[Predicted], None]
    # Names the function that Spark is running. A row that another one has had answered counted there.
    asker: bytes
    # Gives each row's first asker, where the functions of one Spark task have no recent answers in common.
    first_askers: Callable[[list[bytes], bytes], list[bytes]] | None = None


class Predict(msgspec.Struct, frozen=True, tag=True, dict=True):
    model: ModelOnExecutor
    method: str
    options: InferenceOptions
    # The model's name and version, for `details`.
    title: str = ""
    # As in ModelCall.
    reported: bool = False

    def __call__(self, rows: pa.Table, asker: bytes) -> bytes:
        # A user's module may draw a new sample for each of several equal feature rows.
        may_draw = self.model.model_spec.has_user_code and set(rows.schema.types) != {pa.string()}
        column = self.column(rows, None if may_draw else self._recent, asker)
        return table_bytes(pa.table({"prediction": column}))

    def column(self, rows: pa.Table, recent: RecentAnswers | None = None, asker: bytes = b"") -> pa.Array:
        task, backend = open_backend(self.model)
        endpoint, asked = self.model.model_spec.endpoint, self.options.SerializeToString()
        shared = partial(first_askers, endpoint, asked) if endpoint else None
        counting = Counting(self.model.count, asker, shared) if self.model.title else None
        answers = predict_rows(task, backend, self.method, self.options, _arrays(rows), recent, counting)
        return self._shaped(*answers)

    @cached_property
    def _recent(self) -> RecentAnswers:
        return RecentAnswers()

    def type_with(self, predictor: Predictor) -> pa.DataType:
        return self._shaped(*no_answer(predictor)).type

    def _shaped(self, values: pa.Array, errors: pa.Array, cut: pa.Array) -> pa.Array:
        output = _with_details(values, errors, cut, self.title) if self.options.details else values
        return as_reported(output, errors, cut) if self.reported else output


def as_reported(values: pa.Array, errors: pa.Array, cut: pa.Array) -> pa.Array:
    faults = pc.if_else(pc.equal(errors, _NULL_INPUT), None, errors)
    return pa.StructArray.from_arrays([values, faults, cut], _ANSWER_NAMES)


def no_answer(predictor: Predictor) -> tuple[pa.Array, ...]:
    """For its types."""
    return _arrays(_refused(predictor, ""))


def _with_details(values: pa.Array, errors: pa.Array, cut: pa.Array, model: str) -> pa.Array:
    """Adds why a row failed, whether it was cut, and which model answered it."""
    kind = values.type
    if pa.types.is_struct(kind) and all(field.name.lower() not in _DETAILS.names for field in kind):
        own, fields = values.flatten(), list(kind)
    else:
        own, fields = [values], [pa.field("value", kind)]
    details = [errors, cut, pa.repeat(model, len(values))]
    return pa.StructArray.from_arrays([*own, *details], fields=[*fields, *_DETAILS])


def predict_rows(
    task: InferenceTask[Any],
    backend: Backend,
    method: str,
    options: InferenceOptions,
    arguments: tuple[pa.Array, ...],
    recent: RecentAnswers | None = None,
    counting: Counting | None = None,
) -> tuple[pa.Array, ...]:
    predictor = predictor_for(task, method, options)
    recent = recent if is_repeatable(task, method, options) else None
    return answer_rows(predictor, backend, arguments, recent, counting)


def answer_rows(
    predictor: Predictor,
    backend: Backend,
    arguments: tuple[pa.Array, ...],
    recent: RecentAnswers | None,
    counting: Counting | None = None,
) -> tuple[pa.Array, ...]:
    check_argument_count(predictor, len(arguments))
    rows = pa.table(dict(zip(predictor.roles, arguments, strict=False)))
    needed = [rows[role] for role in rows.column_names if role not in NULLABLE_ROLES]
    present = np.logical_and.reduce([column.is_valid().to_numpy() for column in needed])
    rows, answers = with_valid_text(rows.filter(present)), []
    if len(rows):
        compute = partial(_answers, predictor, backend)
        answers.append(
            _counted(rows, compute, recent, counting) if counting else _once(rows, compute, recent)
        )
    # The rows with a null all take the last answer.
    answers.append(_refused(predictor, _NULL_INPUT))
    chosen = np.full(len(present), len(rows))
    chosen[present] = np.arange(len(rows))
    return _arrays(pa.concat_tables(answers).take(chosen))


def _once(rows: pa.Table, compute: _Compute, recent: RecentAnswers | None) -> pa.Table:
    return recent.answer(rows, compute) if recent else compute(rows)


def _counted(rows: pa.Table, compute: _Compute, recent: RecentAnswers | None, counting: Counting) -> pa.Table:
    began, asker = time.perf_counter_ns(), pa.scalar(counting.asker)

    def signed(some: pa.Table) -> pa.Table:
        if recent and counting.first_askers:
            return compute(some).append_column(
                "asker", [counting.first_askers(_digests(some), counting.asker)]
            )
        return compute(some).append_column("asker", pa.repeat(asker, len(some)))

    answers = _once(rows, signed, recent)
    own = answers.select(["error", "truncated"]).filter(pc.equal(answers["asker"], asker))
    failed, cut = len(own) - own["error"].null_count, pc.sum(own["truncated"]).as_py() or 0
    counting.count(Predicted(len(own), failed, cut, (time.perf_counter_ns() - began) // 1000))
    return answers.select(_ANSWER_NAMES)


def _digests(rows: pa.Table) -> list[bytes]:
    encode, digest = msgspec.msgpack.Encoder(enc_hook=repr).encode, xxhash.xxh3_128_digest
    return [digest(encode(row)) for row in zip(*(each.to_pylist() for each in rows.columns), strict=True)]


def _arrays(table: pa.Table) -> tuple[pa.Array, ...]:
    return tuple(column.combine_chunks() for column in table.columns)


def _answers(predictor: Predictor, backend: Backend, rows: pa.Table) -> pa.Table:
    with torch.inference_mode():
        run = partial(_run_in_memory, predictor, backend)
        parts = [part for some in in_portions(rows, backend) for part in around_bad_rows(run, some)]
    tables = [_refused(predictor, part) if isinstance(part, str) else part for part in parts]
    return pa.concat_tables(tables).combine_chunks()


def _refused(predictor: Predictor, reason: str) -> pa.Table:
    return pa.table([pa.nulls(1, predictor.output_type), [reason], [False]], _ANSWER_NAMES)


def _run_in_memory(predictor: Predictor, backend: Backend, rows: pa.Table) -> pa.Table:
    """Halves the rows for as long as a GPU has no room for them."""
    # Not in an except block, whose traceback would keep the failed batch's tensors alive.
    with suppress(*([torch.OutOfMemoryError] if len(rows) > 1 else [])):
        answers = model_cache.with_room(partial(predictor.answers, backend, rows))
        values = (
            answers.values.combine_chunks() if isinstance(answers.values, pa.ChunkedArray) else answers.values
        )
        if not is_finite(values):
            raise NotFinite
        errors = pa.array(answers.errors, pa.string()) if answers.errors else pa.nulls(len(rows), pa.string())
        errors = pc.coalesce(errors, pc.if_else(values.is_null(), _NO_ANSWER, None))
        cut = pa.array(answers.truncated or np.zeros(len(rows), bool), pa.bool_())
        return pa.table([values, errors, cut], _ANSWER_NAMES)
    halves = (rows[: len(rows) // 2], rows[len(rows) // 2 :])
    return pa.concat_tables([_run_in_memory(predictor, backend, half) for half in halves])


class RecentAnswers:
    """Those of one Spark task. Spark asks for a row twice when a query filters on its prediction."""

    def __init__(self) -> None:
        # Each has the digests of some rows, and their answers.
        self._kept: deque[tuple[list[bytes], pa.Table]] = deque()
        self._places: dict[bytes, int] = {}
        # The place of the first row that is still kept.
        self._first = 0

    def answer(self, rows: pa.Table, compute: _Compute) -> pa.Table:
        """`compute(rows)`, which is given only the rows that are new."""
        keys = _digests(rows)
        new = {key: number for number, key in enumerate(keys) if key not in self._places}
        if new:
            answers = compute(rows.take(list(new.values())))
            end = self._first + len(self._places)
            self._places.update(zip(new, range(end, end + len(new)), strict=True))
            self._kept.append((list(new), answers))
        places = np.array([self._places[key] for key in keys]) - self._first
        everything = pa.concat_tables([answers for _, answers in self._kept])
        found = everything[places.min() :].take(places - places.min())
        while len(self._places) > _RECENT_ROWS or sum(each.nbytes for _, each in self._kept) > _RECENT_BYTES:
            for key in self._kept.popleft()[0]:
                del self._places[key]
                self._first += 1
        return found
