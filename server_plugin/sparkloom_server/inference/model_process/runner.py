"""A child of the model process. It computes one batch at a time, with the cores of the task that sent it."""

from __future__ import annotations

import ctypes
import io
import os
import signal
import socket
import sys
import traceback
from contextlib import redirect_stderr, suppress
from functools import cache, partial
from multiprocessing.connection import Connection, wait
from pathlib import Path

import msgspec
import psutil

from sparkloom_protos.errors import NotAllowedError, to_wire
from sparkloom_server.config import GB
from sparkloom_server.executor import gpu_memory, model_cache
from sparkloom_server.executor.allocator import keep_freed_memory
from sparkloom_server.executor.capacity import host_memory
from sparkloom_server.executor.device import borrowing, gpu_failure
from sparkloom_server.executor.failures import explain
from sparkloom_server.executor.hang_ups import ending_on_hang_up
from sparkloom_server.executor.liveness import TICK_SECONDS, Pulse
from sparkloom_server.inference.loaded import loaded_ids
from sparkloom_server.inference.model_process.wire import Greeting, Outcome
from sparkloom_server.inference.model_process.work import Work, unpack
from sparkloom_server.store.arrow_streams import read_table

_LONGEST_GREETING = 1 << 16
# On a CPU, the bound on memory is what usually decides.
_MOST_MODELS = 16
# For a batch whose task has ended, as after a LIMIT. If it ends within this, the models stay loaded.
_GRACE_SECONDS = 1
_PR_SET_PDEATHSIG = 1
# Of the host's memory, for all runners together.
_DEFAULT_SHARE = 0.25


def serve_tasks(control: socket.socket, stall_seconds: float, *, on_gpu: bool) -> None:
    """Until the supervisor has gone."""
    # Even if it is frozen by then, or in the middle of a batch.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    supervisor = psutil.Process(os.getppid())
    with suppress(OSError):
        # Its death costs only a retry, so the kernel should take it before an executor or a training job.
        Path("/proc/self/oom_score_adj").write_text("1000")
    keep_freed_memory()
    if on_gpu:
        gpu_memory.end_when_asked()
    else:
        # Whatever a library would choose by itself.
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        model_cache.limit(_MOST_MODELS, lambda: is_over_bound(supervisor))
    runner, pulse = _Runner(), Pulse(supervisor)
    while True:
        # A wait that ends shows the supervisor that this process is idle, and not frozen.
        if not (waiting := wait([control, *runner.greetings], TICK_SECONDS)):
            pulse.kill_if_stalled(stall_seconds, "the model process")
        for ready in waiting:
            if isinstance(ready, Connection):
                runner.answer(ready)
                continue
            greeting, numbers, *_ = socket.recv_fds(control, _LONGEST_GREETING, 1)
            if not numbers:
                return
            runner.welcome(Connection(numbers[0]), msgspec.json.decode(greeting, type=Greeting))


def is_over_bound(supervisor: psutil.Process) -> bool:
    """Counts what runners have added since their fork. Mapped weights are the system's to take back."""
    inherited, held = _anonymous_bytes(supervisor), 0
    for runner in supervisor.children():
        with suppress(psutil.NoSuchProcess):
            held += max(0, _anonymous_bytes(runner) - inherited)
    return held > _bound()


@cache
def _bound() -> float:
    given = os.environ.get("SPARKLOOM_MODEL_MEMORY_GB")
    return float(given) * GB if given else _DEFAULT_SHARE * host_memory()


def _anonymous_bytes(process: psutil.Process) -> int:
    memory = process.memory_info()
    return memory.rss - memory.shared


class _Runner:
    def __init__(self) -> None:
        self.greetings: dict[Connection, Greeting] = {}
        self._descriptions: dict[Connection, bytes] = {}
        # By task and description. Two workers of a task share one, and with it its recent answers.
        self._works: dict[tuple[str, bytes], Work] = {}

    def welcome(self, connection: Connection, greeting: Greeting) -> None:
        if greeting.slot.gpu:
            gpu_memory.occupy(greeting.slot.gpu)
        self.greetings[connection] = greeting
        tasks = {each.task for each in self.greetings.values()}
        self._works = {key: work for key, work in self._works.items() if key[0] in tasks}

    def answer(self, connection: Connection) -> None:
        try:
            if connection not in self._descriptions:
                self._descriptions[connection] = connection.recv_bytes()
            rows, carried = connection.recv_bytes(), connection.recv_bytes()
            connection.send_bytes(b"")
            with ending_on_hang_up(connection.fileno(), grace_seconds=_GRACE_SECONDS):
                outcome, result = self._compute(connection, rows, carried)
            if failure := gpu_failure():
                # Its workers send their batches again, and find the row if one is to blame.
                print(f"{failure}, so this runner ends.\n{outcome.traceback}", file=sys.stderr, flush=True)
                os._exit(1)
            gpu_memory.offer_models(loaded_ids())
            connection.send_bytes(msgspec.json.encode(outcome))
            connection.send_bytes(result)
        except (OSError, EOFError):
            del self.greetings[connection]
            self._descriptions.pop(connection, None)
            connection.close()
            if not self.greetings:
                gpu_memory.vacate()

    def _compute(self, connection: Connection, rows: bytes, carried: bytes) -> tuple[Outcome, bytes]:
        greeting, printed = self.greetings[connection], io.StringIO()
        error, trace, result = "", "", b""
        with borrowing(greeting.slot), redirect_stderr(printed):
            try:
                work = self._work(greeting, self._descriptions[connection])
                result = model_cache.with_room(partial(work, read_table(rows), carried))
            except Exception as fault:
                error, trace = to_wire(explain(fault)), traceback.format_exc()
        texts = (each.encode(errors="replace").decode() for each in (error, trace, printed.getvalue()))
        return Outcome(*texts), result

    def _work(self, greeting: Greeting, description: bytes) -> Work:
        if (key := (greeting.task, description)) not in self._works:
            work = unpack(description)
            if work.model.model_spec.has_user_code:
                raise NotAllowedError("The model process does not run users' code.")
            self._works[key] = work
        return self._works[key]
