"""What a Python worker and the model process say to each other. Nothing is pickled."""

from __future__ import annotations

from dataclasses import dataclass

from sparkloom_server.executor.device import Slot


@dataclass(frozen=True)
class Greeting:
    """Opens a connection. The work's description follows, and then two frames for each batch."""

    executor_pid: int
    # Names the Spark task, which may have several Python workers.
    task: str
    slot: Slot
    gpu: str
    kind: str
    model: str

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
