"""A Python worker's side. It imports torch only if it has to run the model itself."""

from __future__ import annotations

import logging
import os
import sys
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from enum import Enum, auto
from functools import cached_property, partial
from multiprocessing.connection import Connection

import msgspec
import psutil
import pyarrow as pa

from sparkloom_protos.errors import TrainingError, from_wire
from sparkloom_server.executor import model_cache
from sparkloom_server.executor.device import executor_pid, gpu_failure, own_slot, using_slot
from sparkloom_server.executor.hang_ups import ending_with_task
from sparkloom_server.executor.liveness import Pulse
from sparkloom_server.executor.preloading import ask_for_later_workers
from sparkloom_server.inference.metering.client import count
from sparkloom_server.inference.metering.receipts import Predicted
from sparkloom_server.inference.model_process.address import connect, supervisor_of
from sparkloom_server.inference.model_process.fatal_rows import AroundFatalRows, RunnerDied
from sparkloom_server.inference.model_process.wire import Greeting, Outcome, PackedWork, hang_up
from sparkloom_server.store.arrow_streams import read_table, table_bytes

log = logging.getLogger(__name__)

_ATTEMPTS = 3
# A GPU's runner also dies for the other tasks that it serves.
_MOST_OTHERS_DEATHS = 50
# How often a long task asks whether its model is still shared.
_LOAN_SECONDS = 10


class _Reached(Enum):
    """How far a batch had come when its connection broke."""

    NOTHING = auto()
    RUNNER = auto()
    MODEL = auto()


class Performer:
    """Has one Spark task's batches computed. If the model process dies or freezes, a batch is sent again."""

    def __init__(self, work: PackedWork) -> None:
        self._work = work
        # Elsewhere, a process that has imported torch cannot safely fork.
        self._hosted = not work.in_worker and sys.platform == "linux"
        self._connection: Connection | None = None
        self._reached = _Reached.NOTHING
        self._supervisor: Pulse | None = None
        self._lent_until = 0.0
        self._leaving = ExitStack()
        self._leaving.enter_context(using_slot())
        asker = os.urandom(8)
        self._around_fatal_rows = AroundFatalRows(
            lambda rows, deaths: read_table(self(rows, asker, deaths=deaths))[0].combine_chunks(),
            partial(count, work.store_uri, work.account, Predicted(rows=1, failed_rows=1)),
        )

    def __call__(self, rows: pa.Table, carried: bytes = b"", *, deaths: int = _ATTEMPTS) -> bytes:
        """Raises RunnerDied once that many runners have died while they computed these rows."""
        if self._work.loan and time.monotonic() >= self._lent_until:
            self._work.loan.check()
            self._lent_until = time.monotonic() + _LOAN_SECONDS
        with ending_with_task(meanwhile=self._watch_supervisor):
            faults = Counter[_Reached]()
            while self._hosted:
                try:
                    outcome, result = self._ask(rows, carried)
                except (OSError, EOFError) as fault:
                    self._disconnect()
                    faults[self._reached] += 1
                    self._hosted = (
                        faults[_Reached.NOTHING] < _ATTEMPTS and faults[_Reached.RUNNER] < _MOST_OTHERS_DEATHS
                    )
                    next_step = "Trying again" if self._hosted else "This worker runs the model itself"
                    log.warning("The model process did not answer (%r). %s.", fault, next_step)
                    if faults[_Reached.MODEL] == deaths:
                        raise RunnerDied from None
                else:
                    return _result(outcome, result)
            return self._compute(rows, carried)

    def predict(self, arguments: list[pa.Array]) -> pa.Array:
        return self._around_fatal_rows(pa.table(arguments, [str(number) for number in range(len(arguments))]))

    def close(self) -> None:
        self._disconnect()
        self._leaving.close()

    def _disconnect(self) -> None:
        if self._connection:
            self._connection.close()
            self._connection = None

    def _compute(self, rows: pa.Table, carried: bytes) -> bytes:
        try:
            return model_cache.with_room(partial(self._in_this_worker, rows, carried))
        finally:
            # The failure may have passed for a bad row, or for a fault in the user's code.
            if failure := gpu_failure():
                raise TrainingError(f"{failure}. The executor's log has the traceback.")

    @cached_property
    def _in_this_worker(self) -> Callable[[pa.Table, bytes], bytes]:
        from sparkloom_server.inference.model_process.work import unpack

        # Spark discards a worker after each LIMIT, and the next should not import all that again.
        ask_for_later_workers()
        return unpack(self._work.description)

    def _ask(self, rows: pa.Table, carried: bytes) -> tuple[Outcome, bytes]:
        self._reached = _Reached.RUNNER
        if self._connection is None:
            self._reached, greeting = _Reached.NOTHING, msgspec.json.encode(_greeting(self._work))
            self._connection = connect(self._work.store_id, self._work.stall_seconds)
            self._supervisor = None
            self._connection.send_bytes(greeting)
            self._connection.recv_bytes()
            self._reached = _Reached.RUNNER
            self._connection.send_bytes(self._work.description)
        self._connection.send_bytes(table_bytes(rows))
        self._connection.send_bytes(carried)
        self._connection.recv_bytes()
        self._reached = _Reached.MODEL
        return msgspec.json.decode(self._connection.recv_bytes(), type=Outcome), self._connection.recv_bytes()

    def _watch_supervisor(self) -> None:
        """It watches the runners in its turn. So every wait above ends, if only by a death."""
        if not self._hosted:
            return
        if self._supervisor is None and (found := supervisor_of(self._work.store_id)):
            self._supervisor = Pulse(found)
        pulse, connection = self._supervisor, self._connection
        if pulse and pulse.kill_if_stalled(self._work.stall_seconds, "the model process") and connection:
            hang_up(connection)


def _result(outcome: Outcome, result: bytes) -> bytes:
    sys.stderr.write(outcome.printed)
    if error := from_wire(outcome.error):
        error.add_note(f"In the model process:\n{outcome.traceback}")
        raise error
    return result


def _greeting(work: PackedWork) -> Greeting:
    from pyspark import TaskContext

    context, slot, executor = TaskContext.get(), own_slot(work.model), executor_pid()
    task = f"{executor} {context.taskAttemptId() if context else psutil.Process().pid}"
    return Greeting(executor, task, slot, work.model, work.stall_seconds)
