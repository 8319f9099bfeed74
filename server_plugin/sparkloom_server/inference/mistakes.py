"""Judging a batch of labelled rows, for `mistakes`."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from sparkloom_protos.v1.inference_pb2 import InferenceOptions
from sparkloom_server.inference.backends import open_backend
from sparkloom_server.inference.loaded import ModelOnExecutor
from sparkloom_server.inference.prediction import Counting, RecentAnswers, answer_rows, as_reported, no_answer
from sparkloom_server.store.arrow_streams import table_bytes
from sparkloom_server.tasks.base import InferenceTask, Predictor


class JudgeRows(msgspec.Struct, frozen=True, tag=True, dict=True):
    """Takes a model's inputs and then the label, and gives a reported prediction of the task's `judge`."""

    model: ModelOnExecutor
    # Of the label column, with any names of its integers.
    label: pa.Schema
    options: InferenceOptions

    def __call__(self, rows: pa.Table, asker: bytes) -> bytes:
        *inputs, labels = (column.combine_chunks() for column in rows.columns)
        if pa.types.is_floating(labels.type):
            labels = pc.if_else(pc.is_nan(labels), None, labels)
        task, backend = open_backend(self.model)
        counting = Counting(self.model.count, asker)
        answers = answer_rows(self._judge(task), backend, (*inputs, labels), self._recent, counting)
        return table_bytes(pa.table({"judgment": as_reported(*answers)}))

    def output_type(self, task: InferenceTask[Any]) -> pa.DataType:
        return as_reported(*no_answer(self._judge(task))).type

    def _judge(self, task: InferenceTask[Any]) -> Predictor:
        return task.with_max_length(self.options.max_length).judge(self.label[0], self.options.batch_size)

    @cached_property
    def _recent(self) -> RecentAnswers:
        return RecentAnswers()
