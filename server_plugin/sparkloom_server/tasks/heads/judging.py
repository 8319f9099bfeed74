"""Judging labels for `mistakes`: how strongly a model disagrees with each, and what it would put instead."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from sparkloom_protos.errors import DataError
from sparkloom_protos.v1.inference_pb2 import InferenceOptions
from sparkloom_server.models.backend import Answers
from sparkloom_server.models.batching import list_array, ragged_array
from sparkloom_server.models.engine import Engine
from sparkloom_server.tasks.base import InferenceTask, Predictor
from sparkloom_server.tasks.columns import is_list, is_number, is_text
from sparkloom_server.tasks.heads.kinds import MultiLabel, Regression, SingleLabel
from sparkloom_server.tasks.label_reader import LabelReader
from sparkloom_server.tasks.labels import Labels

# For each row, the suggested label and the score.
_Judged = tuple[pa.Array, np.ndarray]


@dataclass(frozen=True)
class Spelling:
    """A model's classes as a label column would write them, so that users can compare the two."""

    labels: Labels
    field: pa.Field
    label_names: Sequence[str] = ()

    def reader(self) -> LabelReader:
        return LabelReader(self.labels, self.field, self.label_names)

    @property
    def given_type(self) -> pa.DataType:
        kind = self.field.type.value_type if is_list(self.field.type) else self.field.type
        return pa.string() if is_text(kind) else kind

    @cached_property
    def values(self) -> pa.Array:
        """By id. They are names if the column has no value for some class."""
        spelled = None if is_text(self.given_type) else self.reader().values_in(self.given_type)
        return pa.array(self.labels.names, pa.string()) if spelled is None else spelled

    def write(self, ids: pa.Array | np.ndarray, given: pa.Array, kept: np.ndarray) -> pa.Array:
        """The `kept` labels stay as they were given, which may be in another case."""
        spelled = self.values.take(ids)
        return (
            pc.if_else(kept, given.cast(spelled.type), spelled)
            if spelled.type == self.given_type
            else spelled
        )


def judgment_type(suggested: pa.DataType) -> pa.DataType:
    """`unknown` has the row's labels that the model lacks, each as JSON."""
    return pa.struct({"suggested": suggested, "score": pa.float64(), "unknown": pa.list_(pa.string())})


def doubts(logits: torch.Tensor, ids: np.ndarray) -> np.ndarray:
    """One less each label's "self-confidence" (Northcutt et al. 2021, "Confident Learning")."""
    known, probabilities = ids < logits.shape[1], logits.double().softmax(-1).numpy()
    return 1 - np.where(known, probabilities[np.arange(len(ids)), np.where(known, ids, 0)], 0)


def head_judge(
    task: InferenceTask[Any],
    head: SingleLabel | Regression,
    label: pa.Field,
    batch_size: int,
    label_names: Sequence[str] = (),
) -> Predictor:
    """For a task whose predictions can carry the logits of `head`, or are just that head's one number."""
    predictor = task.predictor(InferenceOptions(batch_size=batch_size, logits=True))
    spelling = Spelling(task.labels or Labels([], "string"), label, label_names)
    judge: _Numbers | _OneClass
    if isinstance(head, Regression):
        judge = _Numbers(label)
    else:
        judge = (_SeveralClasses if isinstance(head, MultiLabel) else _OneClass)(head, spelling)
    kind = judgment_type(judge.suggests)

    def run(engine: Engine, rows: pa.Table) -> Answers[pa.Array]:
        # Before the model runs, since a bad label has the rows tried again in halves.
        targets = head.encode(rows["label"], reader := spelling.reader())
        found = predictor.run(engine, rows.drop_columns("label"))
        answers = found if isinstance(found, Answers) else Answers(found)
        answered, values = answers.values.is_valid().to_numpy(zero_copy_only=False), pa.array([], kind)
        if answered.any():
            given, targets = rows["label"].filter(answered).combine_chunks(), targets.filter(answered)
            judged = judge(_logits(answers.values.drop_null()), given, targets)
            unknown = (
                reader.unknown_in(targets) if task.labels else pa.nulls(len(given), kind["unknown"].type)
            )
            values = pa.StructArray.from_arrays([*judged, unknown], fields=list(kind))
        values = values.take(pa.array(answered.cumsum() - 1, mask=~answered))
        return Answers(values, answers.truncated, answers.errors)

    roles = (*task.input_columns(), "label")
    return Predictor(roles, kind, run, required=len(roles))


def _logits(predictions: pa.Array) -> torch.Tensor:
    flat = predictions.field("logits").flatten() if pa.types.is_struct(predictions.type) else predictions
    return torch.tensor(flat.to_numpy()).double().reshape(len(predictions), -1)


class _Numbers:
    suggests = pa.float64()

    def __init__(self, label: pa.Field) -> None:
        if not (is_number(label.type) or pa.types.is_boolean(label.type)):
            raise DataError(f"The label column holds {label.type}, but this model predicts one number.")

    def __call__(self, logits: torch.Tensor, given: pa.Array, _: pa.Array) -> _Judged:
        predicted = logits[:, 0].numpy()
        return pa.array(predicted), np.abs(predicted - given.cast(pa.float64(), safe=False).to_numpy())


class _OneClass:
    def __init__(self, head: SingleLabel, spelling: Spelling) -> None:
        self._head, self._spelling = head, spelling

    @property
    def suggests(self) -> pa.DataType:
        return self._spelling.values.type

    def __call__(self, logits: torch.Tensor, given: pa.Array, targets: pa.Array) -> _Judged:
        logits, ids = self._head.logits_for_loss(logits), targets.to_numpy()
        best = logits.argmax(-1).numpy()
        return self._spelling.write(best, given, best == ids), doubts(logits, ids)


class _SeveralClasses(_OneClass):
    """A row is as doubtful as its most doubtful class, whether it has that class or lacks it."""

    @property
    def suggests(self) -> pa.DataType:
        return pa.list_(self._spelling.given_type if self._only_marks else self._spelling.values.type)

    @property
    def _only_marks(self) -> bool:
        return pa.types.is_floating(kind := self._spelling.given_type) or pa.types.is_boolean(kind)

    def __call__(self, logits: torch.Tensor, given: pa.Array, targets: pa.Array) -> _Judged:
        # The last column stands for all the labels that the model lacks.
        probabilities, width = np.pad(logits.sigmoid().numpy(), [(0, 0), (0, 1)]), logits.shape[1]
        marks, chosen = np.zeros(probabilities.shape, bool), probabilities >= 0.5
        marks[targets.value_parent_indices().to_numpy(), targets.flatten().to_numpy().clip(max=width)] = True
        scores = np.abs(marks - probabilities).max(-1)
        return self._written(chosen, given, (marks == chosen).all(-1)), scores

    def _written(self, chosen: np.ndarray, given: pa.Array, agrees: np.ndarray) -> pa.Array:
        """In the form of the given labels, if their type allows it."""
        spelling, width = self._spelling, len(self._spelling.labels)
        same_type = self.suggests.value_type == spelling.given_type
        if same_type and spelling.reader().is_multi_hot(pa.chunked_array([given])):
            ids = spelling.reader().id_lists(pa.chunked_array([[[True] * width]])).flatten().to_numpy()
            return list_array(chosen[:, ids.clip(max=width)].astype(np.int8), width).cast(self.suggests)
        if self._only_marks:
            raise DataError(f"Every row's labels need a 0 or a 1 for each of the model's {width} classes.")
        lists = ragged_array(spelling.values.take(chosen.nonzero()[1]), chosen.sum(-1))
        return pc.if_else(agrees, given.cast(lists.type), lists) if same_type else lists
