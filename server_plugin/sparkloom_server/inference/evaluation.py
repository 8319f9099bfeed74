"""Metrics over any number of rows: each partition adds up a tally, and one task sums those."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from sparkloom_protos.errors import DataError
from sparkloom_protos.v1.inference_pb2 import Evaluation
from sparkloom_protos.v1.service_pb2 import Reply
from sparkloom_server.executor.failures import errors_on_the_wire
from sparkloom_server.inference.class_report import add_class_report
from sparkloom_server.inference.loaded import ModelOnExecutor
from sparkloom_server.store.tables import without_missing
from sparkloom_server.tasks.base import Tally, Task
from sparkloom_server.tasks.batching import device_of, similar_lengths, to_device

_ROWS_PER_BATCH_WITHOUT_LENGTHS = 16


def add_tallies(task: Task[Any], tallies: Iterable[Tally]) -> Tally:
    total: Tally = {}
    for tally in tallies:
        for name, value in tally.items():
            if isinstance(value, list):
                total.setdefault(name, []).extend(value)
            else:
                total[name] = total.get(name, 0) + value
        total = task.trim_tally(total) if total else total
    return total


@torch.no_grad()
def tally_examples(task: Task[Any], model: torch.nn.Module, examples: pa.Table) -> Tally:
    device = device_of(model)
    if len(examples) == 0:
        return {}
    if "length" in examples.column_names:
        batches = similar_lengths(examples["length"].to_numpy(), device)
    else:
        batches = similar_lengths(np.ones(len(examples)), device, _ROWS_PER_BATCH_WITHOUT_LENGTHS)
    collated = (task.collate(examples.take(rows), training=False) for rows in batches)
    return add_tallies(task, (task.tally(model, to_device(batch, device)) for batch in collated))


@dataclass(frozen=True)
class TallyPartition:
    model: ModelOnExecutor

    def __call__(self, batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        tally: Tally = {}
        counts = Counter[str]()
        for batch in batches:
            with errors_on_the_wire():
                rows = without_missing(pa.Table.from_batches([batch]))
                counts.update(rows=len(batch), skipped_rows=len(batch) - len(rows))
                if len(rows):
                    task, model = self.model.load()
                    encoded = task.encode_for_evaluation(rows)
                    counts.update(encoded.counts)
                    tally = add_tallies(task, [tally, tally_examples(task, model, encoded.examples)])
        yield pa.record_batch({"result": [json.dumps([tally, counts]).encode()]})


@dataclass(frozen=True)
class FinishEvaluation:
    model: ModelOnExecutor

    def __call__(self, batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        parts = [json.loads(text) for batch in batches for text in batch.column(0).to_pylist()]
        with errors_on_the_wire():
            task = self.model.task()
            tally = add_tallies(task, (tally for tally, _ in parts))
            if not tally:
                raise no_rows_to_evaluate()
            counts = sum((Counter(counts) for _, counts in parts), Counter[str]())
            reply = Reply(evaluation=Evaluation(metrics=task.metrics(tally), counts=counts))
            add_class_report(reply.evaluation, task.labels, tally)
        yield pa.record_batch({"result": [reply.SerializeToString()]})


def no_rows_to_evaluate() -> DataError:
    return DataError("There are no usable rows to evaluate. Rows with a null in a needed column are skipped.")
