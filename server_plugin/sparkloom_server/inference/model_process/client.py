"""A Python worker's side. It imports torch only if it has to run the model itself."""

from __future__ import annotations

import logging
import sys
from collections.abc import Callable
from functools import cache, cached_property
from multiprocessing.connection import Connection

import msgspec
import psutil
import pyarrow as pa

from sparkloom_protos.errors import from_wire
from sparkloom_server.executor.device import executor_process, own_slot
from sparkloom_server.inference.model_process.address import connect
from sparkloom_server.inference.model_process.wire import Greeting, Outcome
from sparkloom_server.inference.packed import PackedWork
from sparkloom_server.store.arrow_streams import table_bytes

log = logging.getLogger(__name__)

_ATTEMPTS = 3

# From a batch, and what the batch before it gave, to a result.
Perform = Callable[[pa.Table, bytes], bytes]


class Performer:
    """Has one Spark task's batches computed. If the model process dies, the batch is sent again."""

    def __init__(self, work: PackedWork, unpack: Callable[[PackedWork], Perform]) -> None:
        self._work = work
        self._unpack = unpack
        # Elsewhere, a process that has imported torch cannot safely fork.
        self._hosted = not work.has_user_code and sys.platform == "linux"
        self._connection: Connection | None = None

    def __call__(self, rows: pa.Table, carried: bytes = b"") -> bytes:
        for attempt in range(1, _ATTEMPTS + 1) if self._hosted else ():
            try:
                outcome, result = self._ask(rows, carried)
            except (OSError, EOFError) as fault:
                self.close()
                self._hosted = attempt < _ATTEMPTS
                next_step = "Trying again" if self._hosted else "This worker runs the model itself"
                log.warning("The model process did not answer (%r). %s.", fault, next_step)
                continue
            sys.stderr.write(outcome.printed)
            if error := from_wire(outcome.error):
                error.add_note(f"In the model process:\n{outcome.traceback}")
                raise error
            return result
        return self._in_this_worker(rows, carried)

    def close(self) -> None:
        if self._connection:
            self._connection.close()
            self._connection = None

    @cached_property
    def _in_this_worker(self) -> Perform:
        return self._unpack(self._work)

    def _ask(self, rows: pa.Table, carried: bytes) -> tuple[Outcome, bytes]:
        if self._connection is None:
            greeting = msgspec.json.encode(_greeting(self._work))
            self._connection = connect(self._work.store_id)
            self._connection.send_bytes(greeting)
            self._connection.send_bytes(self._work.description)
        self._connection.send_bytes(table_bytes(rows))
        self._connection.send_bytes(carried)
        return msgspec.json.decode(self._connection.recv_bytes(), type=Outcome), self._connection.recv_bytes()


def _greeting(work: PackedWork) -> Greeting:
    from pyspark import TaskContext

    context, slot, executor = TaskContext.get(), own_slot(), _executor_pid()
    task = f"{executor} {context.taskAttemptId() if context else psutil.Process().pid}"
    return Greeting(executor, task, slot, slot.gpu_name(), work.kind, work.model)


@cache
def _executor_pid() -> int:
    return (executor_process() or psutil.Process()).pid
