"""A scoring job's chunks, several at a time, so that the endpoint never waits for one chunk's last row."""

from __future__ import annotations

import math
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import Any, Generic, TypeVar

import pyarrow as pa

from sparkloom_protos.errors import EndpointError
from sparkloom_protos.v1.inference_pb2 import InferenceOptions
from sparkloom_server.executor.channel import Channel
from sparkloom_server.executor.device import task_context
from sparkloom_server.executor.hang_ups import ending_with_task
from sparkloom_server.inference.endpoints.bodies import rows_a_call
from sparkloom_server.inference.endpoints.calls import calls_for
from sparkloom_server.inference.loaded import ModelOnExecutor
from sparkloom_server.inference.model_process.work import unpack
from sparkloom_server.inference.scoring import ScoreRows
from sparkloom_server.store.pieces import Range
from sparkloom_server.store.tables import TableReader

# Together they hold four times the worker's part of the calls in flight.
_CHUNKS, _CHUNKS_A_PART = 16, 4
# Behind one slow chunk, so many for each running one may wait to be written.
_WAITING = 64
T = TypeVar("T")


def score_on_endpoint(
    work: ScoreRows, ranges: list[Range], workers: int, allowance: float, channel: Channel
) -> None:
    """In place of a call of `work`. `allowance` is the tokens that it may spend."""
    if is_retry():
        return
    predict: Any = unpack(work.work.description)
    reader, reading = TableReader(channel.store, work.table), threading.Lock()

    def score(start: int, stop: int) -> pa.Table:
        with reading:
            rows = reader.slice(start, stop)
        return work.with_predictions(lambda cells: predict.column(pa.table(cells, [""] * len(cells))), rows)

    pipeline = Pipeline(
        predict.model, predict.options, workers, allowance, score, lambda: channel.stop_requested
    )
    with ending_with_task(meanwhile=lambda: None):
        work.write_pieces(ranges, channel, pipeline.chunks)
    if pipeline.failure:
        raise pipeline.failure


def is_retry() -> bool:
    """Spark's own retry would pay again for rows that are kept. The coordinator deals out only the others."""
    return bool((context := task_context()) and context.attemptNumber())


class Pipeline(Generic[T]):
    def __init__(
        self,
        model: ModelOnExecutor,
        options: InferenceOptions,
        workers: int,
        allowance: float,
        score: Callable[[int, int], T],
        stopping: Callable[[], bool],
        *,
        row_by_row: bool = False,
    ) -> None:
        """`row_by_row` has just one chunk, of one row, for each call that may be in flight."""
        endpoint, self._score, self._stopping = model.model_spec.endpoint, score, stopping
        assert endpoint
        config, self._name = endpoint.config, endpoint.name
        calls = config.max_concurrent / workers
        size = rows_a_call(endpoint, options) * math.ceil(calls / _CHUNKS_A_PART)
        self._size, self._chunks = (1, max(1, int(calls))) if row_by_row else (size, _CHUNKS)
        self._meter, self._allowance = calls_for(model).meter, allowance
        self._before, self._rows_asked = self._meter.total, 0
        # Raised only once the other chunks have been written, since they are paid for.
        self.failure: BaseException | None = None

    def chunks(self, start: int, stop: int) -> Iterator[tuple[int, T]]:
        """In order, each with its first row. They end early at a stop, the allowance or a failure."""
        waiting: deque[tuple[int, Future[T]]] = deque()
        running: dict[Future[T], int] = {}
        with ThreadPoolExecutor(self._chunks) as threads:
            while True:
                while start < stop and len(running) < self._chunks and len(waiting) < self._chunks * _WAITING:
                    size = int(min(self._size, stop - start, self._affordable(sum(running.values()))))
                    if size < 1 or self._stopping() or self.failure:
                        break
                    running[chunk := threads.submit(self._score, start, start + size)] = size
                    waiting.append((start, chunk))
                    start, self._rows_asked = start + size, self._rows_asked + size
                if not running:
                    return
                for chunk in wait(running, return_when=FIRST_COMPLETED).done:
                    del running[chunk]
                    self.failure = self.failure or chunk.exception()
                while waiting and waiting[0][1] not in running:
                    first, chunk = waiting.popleft()
                    if not chunk.exception():
                        yield first, chunk.result()

    def _affordable(self, unanswered: int) -> float:
        """Rows, at the cost of those so far. Few answers say little, so no more are asked than have come."""
        if self._allowance == math.inf:
            return math.inf
        total, answered = self._meter.total, self._rows_asked - unanswered
        if total.uncounted_calls > self._before.uncounted_calls:
            self.failure = self.failure or EndpointError(
                f"The endpoint {self._name!r} does not count its tokens, so no token_budget can be kept."
            )
        if (spent := total.tokens - self._before.tokens) >= self._allowance:
            return 0
        rows = min(answered, (self._allowance - spent) * answered / spent) if spent else 0
        return rows - unanswered if unanswered else max(1, rows)
