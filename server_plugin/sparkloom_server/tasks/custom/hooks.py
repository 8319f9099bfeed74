"""A task with the user's own optimizer, loss, batches or metrics in place of its own."""

from __future__ import annotations

import inspect
import json
import numbers
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, cast

import numpy as np
import pyarrow as pa
import torch

from sparkloom_protos.errors import SparkloomError, UserCodeError
from sparkloom_protos.v1.inference_pb2 import InferenceOptions
from sparkloom_server.evaluation.tallies import Tally
from sparkloom_server.models.batching import Batch
from sparkloom_server.models.engine import Engine
from sparkloom_server.models.precision import Loading
from sparkloom_server.store.class_names import class_names_of
from sparkloom_server.tasks.base import Encoded, Predictor, TrainableTask
from sparkloom_server.tasks.custom.user_code import describe
from sparkloom_server.tasks.label_reader import LabelReader
from sparkloom_server.tasks.text.local_backend import LocalBackend

# The rows that examples were made from: a column of the examples, and a key of evaluation's batches.
_SOURCE_ROWS = "sparkloom_source_rows"
# A key of the batches that collate_fn made: the number of their examples.
COLLATED_BY_USER = "sparkloom_collated_by_user"
# A key of the tally.
_ANSWERS = "sparkloom_answers"

Hook = Callable[..., Any]


class HookedTask:
    """Wraps rather than extends the task, so that the task's methods still call one another unhooked.

    `loss_fn` and `collate_fn` shape training alone. Validation keeps the task's batches and loss, so
    that it measures the model as inference will run it.
    """

    objective = "user_hooks"

    def __init__(
        self,
        task: TrainableTask[Any],
        optimizer_fn: Hook | None = None,
        loss_fn: Hook | None = None,
        collate_fn: Hook | None = None,
        metrics_fn: Hook | None = None,
    ) -> None:
        self.unhooked = task
        self.loss_fn = loss_fn
        self._optimizer_fn = optimizer_fn
        self._collate_fn = collate_fn
        self._metrics_fn = metrics_fn

    def __getattr__(self, name: str) -> Any:
        return getattr(self.unhooked, name)

    def with_max_length(self, tokens: int) -> HookedTask:
        return self._around(self.unhooked.with_max_length(tokens))

    def with_loading(self, loading: Loading) -> HookedTask:
        return self._around(self.unhooked.with_loading(loading))

    def _around(self, task: TrainableTask[Any]) -> HookedTask:
        other = object.__new__(HookedTask)
        vars(other).update(vars(self), unhooked=task)
        return other

    def make_optimizer(self, model: torch.nn.Module) -> torch.optim.Optimizer | None:
        if self._optimizer_fn is None:
            return self.unhooked.make_optimizer(model)
        optimizer = self._optimizer_fn(model)
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise UserCodeError(f"optimizer_fn must return a torch optimizer, not {describe(optimizer)}.")
        return optimizer

    def encode_for_evaluation(self, rows: pa.Table) -> Encoded:
        encoded = self.unhooked.encode_for_evaluation(rows)
        count = len(encoded.examples)
        if self._metrics_fn is None:
            return encoded
        role, labels = self.unhooked.class_role(), self.unhooked.labels
        if role and labels and class_names_of(field := rows.schema.field(role)):
            rows = rows.set_column(
                rows.column_names.index(role), role, LabelReader(labels, field).as_predicted(rows[role])
            )
        # A task may drop, split or pack rows. Dealt out evenly, each row still rides with one example.
        offsets = np.arange(count + 1) * len(rows) // max(count, 1)
        structs = rows.to_struct_array().combine_chunks()
        dealt = pa.ListArray.from_arrays(offsets.astype(np.int32), structs)
        return Encoded(encoded.examples.append_column(_SOURCE_ROWS, dealt), encoded.counts)

    def collate(self, examples: pa.Table, *, training: bool) -> Batch:
        if training and self._collate_fn:
            return self._users_batch(self._collate_fn, examples)
        if _SOURCE_ROWS not in examples.column_names:
            return self.unhooked.collate(examples, training=training)
        batch = self.unhooked.collate(examples.drop_columns(_SOURCE_ROWS), training=training)
        return {**batch, _SOURCE_ROWS: examples[_SOURCE_ROWS].combine_chunks().flatten()}

    def tally(self, engine: Engine, batch: Batch) -> Tally:
        tally = self.unhooked.tally(engine, without_marks(batch))
        if self._metrics_fn is None or len(batch[_SOURCE_ROWS]) == 0:
            return tally
        return {**tally, _ANSWERS: self._answers(engine, pa.Table.from_struct_array(batch[_SOURCE_ROWS]))}

    def metric_names(self) -> tuple[str, ...] | None:
        return None if self._metrics_fn else self.unhooked.metric_names()

    def metrics(self, tally: Tally) -> dict[str, float]:
        own = self.unhooked.metrics({name: value for name, value in tally.items() if name != _ANSWERS})
        if self._metrics_fn is None or not tally.get(_ANSWERS):
            return own
        predictions, labels = map(list, zip(*tally[_ANSWERS], strict=True))
        return {**own, **_as_metrics(self._metrics_fn(predictions, labels))}

    def _users_batch(self, collate_fn: Hook, examples: pa.Table) -> Batch:
        def default(rows: list[dict[str, Any]]) -> Batch:
            return self.unhooked.collate(pa.Table.from_pylist(rows, examples.schema), training=True)

        options = {"default": default} if self._collate_takes_default else {}
        batch = collate_fn(examples.to_pylist(), **options)
        if not isinstance(batch, Mapping):
            raise UserCodeError(f"collate_fn must return a dict of tensors, not {describe(batch)}.")
        return {**batch, COLLATED_BY_USER: len(examples)}

    @cached_property
    def _collate_takes_default(self) -> bool:
        try:
            return "default" in inspect.signature(cast(Hook, self._collate_fn)).parameters
        except SparkloomError:
            raise
        except ValueError:  # A function written in C may have no signature.
            return False

    @cached_property
    def _predictor(self) -> Predictor:
        plain = self.unhooked.predictor(InferenceOptions())
        if "all_scores" not in plain.options:
            return plain
        return self.unhooked.predictor(InferenceOptions(all_scores=True))

    def _answers(self, engine: Engine, rows: pa.Table) -> list[Any]:
        """Each row's prediction beside its label, or beside its input if the task has no labels."""
        inputs = [role for role in self.unhooked.input_columns() if role in rows.column_names]
        backend = LocalBackend(self.unhooked, engine)
        predictions = self._predictor.answers(backend, rows.select(inputs)).values.to_pylist()
        targets = rows.drop_columns(inputs) if rows.num_columns > len(inputs) else rows
        labels = (targets[0] if targets.num_columns == 1 else targets).to_pylist()
        answered = [pair for pair in zip(predictions, labels, strict=True) if pair[0] is not None]
        # A tally holds JSON values, which decimals are not.
        return json.loads(json.dumps(answered, default=float))


def without_marks(batch: Batch) -> Batch:
    return {name: value for name, value in batch.items() if name not in (_SOURCE_ROWS, COLLATED_BY_USER)}


def _as_metrics(result: Any) -> dict[str, float]:
    if not isinstance(result, Mapping):
        raise UserCodeError(f"metrics_fn must return a dict from name to number, not {describe(result)}.")
    for name, value in result.items():
        scalar = isinstance(value, numbers.Real) or getattr(value, "shape", None) == ()
        if not isinstance(name, str) or not scalar:
            raise UserCodeError(f"metrics_fn must return numbers by name, but {name!r} is {describe(value)}.")
    return {name: float(value) for name, value in result.items()}
