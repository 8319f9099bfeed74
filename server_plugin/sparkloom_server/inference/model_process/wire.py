"""What a Python worker and the model process say to each other. Nothing is pickled."""

from __future__ import annotations

import socket
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection

from sparkloom_server.executor.device import Slot
from sparkloom_server.inference.loans import Loan
from sparkloom_server.inference.metering.wire import Account


@dataclass(frozen=True)
class PackedWork:
    """What to do with each batch. It rides in a Spark plan, and opening it does not import torch."""

    description: bytes
    store_id: str
    # Tells which runner has the model loaded.
    model: str
    # Whether it stays out of the model process.
    in_worker: bool
    stall_seconds: float
    loan: Loan | None
    # For a row that kills its runner, which only the worker can count.
    store_uri: str
    account: Account


@dataclass(frozen=True)
class Greeting:
    """Opens a connection, and the supervisor answers with an empty frame once it has chosen a runner.

    The work's description follows, and then two frames for each batch. The runner sends an empty frame as it
    begins a batch, so that the worker can tell whose batch a death was on.
    """

    executor_pid: int
    # Names the Spark task, which may have several Python workers.
    task: str
    slot: Slot
    model: str
    stall_seconds: float

    @property
    def gpu(self) -> str:
        return self.slot.gpu.name if self.slot.gpu else ""

    @property
    def lane(self) -> str:
        """The connections of one lane take turns on one runner."""
        return f"gpu {self.gpu}" if self.gpu else self.task


@dataclass(frozen=True)
class Outcome:
    """Comes before each batch's result."""

    error: str
    traceback: str
    printed: str


def hang_up(connection: Connection) -> None:
    """Unlike closing, it ends every wait on the connection, whichever processes have a copy."""
    with suppress(OSError), socket.fromfd(connection.fileno(), socket.AF_UNIX, socket.SOCK_STREAM) as copy:
        copy.shutdown(socket.SHUT_RDWR)
