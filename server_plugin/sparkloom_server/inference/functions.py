"""The functions that Spark runs in a caller's own session. Opening them does not import torch."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Collection, Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from sparkloom_protos.errors import PlanError, to_wire
from sparkloom_server.executor.device import gpu_failure
from sparkloom_server.executor.failures import errors_on_the_wire, explain
from sparkloom_server.inference.model_process.client import Performer
from sparkloom_server.inference.model_process.wire import PackedWork

STEP_SCHEMA = pa.schema([("result", pa.binary()), ("error", pa.string())])


@dataclass(frozen=True)
class ModelColumn:
    work: PackedWork
    # Spark does not know how many arguments a Python function takes, so only its batches can tell.
    refuses_pairs: bool = False

    def __call__(self, batches: Iterator[pa.Array | tuple[pa.Array, ...]]) -> Iterator[pa.Array]:
        with closing(Performer(self.work)) as perform:
            for batch in batches:
                arguments = list(batch) if isinstance(batch, tuple) else [batch]
                with errors_on_the_wire():
                    if self.refuses_pairs:
                        check_no_pair(len(arguments))
                    output = perform.predict(arguments)
                yield output


def could_take_pair(roles: Collection[str], columns: Collection[str]) -> bool:
    """Whether a predictor would read a second text, although its task names none."""
    return "text_pair" in roles and "text_pair" not in columns


def check_no_pair(count: int) -> None:
    if count > 1:
        raise PlanError(
            f"The model takes 1 input(s) a row (text), but got {count}. Join the texts with concat_ws, or "
            "use a model whose task names a text_pair."
        )


@dataclass(frozen=True)
class Refusal:
    """Stands in for a function whose model cannot be called, so that a query is told why."""

    error: str

    def __call__(self, batches: Iterator[Any]) -> Iterator[pa.Array]:
        raise RuntimeError(self.error)


class Step(ABC):
    """Gives one row. Spark discards a worker that raises, so one whose GPU works returns its error."""

    def __call__(self, batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        row: dict[str, Any] = {}
        try:
            row["result"] = self.compute(batches)
        except Exception as error:
            row["error"] = to_wire(explain(error))
            if gpu_failure():
                raise RuntimeError(row["error"]) from None
            deque(batches, maxlen=0)
        yield pa.RecordBatch.from_pylist([row], STEP_SCHEMA)

    @abstractmethod
    def compute(self, batches: Iterator[pa.RecordBatch]) -> bytes: ...


@dataclass(frozen=True)
class EvaluationStep(Step):
    work: PackedWork
    # Whether the work takes all rows at once. Otherwise it adds each batch to what it gave before.
    whole: bool = False

    def compute(self, batches: Iterator[pa.RecordBatch]) -> bytes:
        result = b""
        with closing(Performer(self.work)) as perform:
            if self.whole:
                return perform(all_rows(batches))
            for batch in batches:
                result = perform(pa.table(batch), result)
        return result


def all_rows(steps: Iterator[pa.RecordBatch]) -> pa.Table:
    return pa.concat_tables([STEP_SCHEMA.empty_table(), *map(pa.table, steps)])
