"""A child of the model process. It computes one batch at a time, with the cores of the task that sent it."""

from __future__ import annotations

import io
import os
import select
import socket
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, suppress
from multiprocessing.connection import Connection, wait
from pathlib import Path

import msgspec
import psutil

from sparkloom_protos.errors import NotAllowedError, to_wire
from sparkloom_server.executor import model_cache
from sparkloom_server.executor.allocator import keep_freed_memory
from sparkloom_server.executor.device import borrowing
from sparkloom_server.executor.failures import explain
from sparkloom_server.inference.model_process.memory_bound import is_over_bound
from sparkloom_server.inference.model_process.wire import Greeting, Outcome
from sparkloom_server.inference.work import Work, unpack
from sparkloom_server.store.arrow_streams import read_table

_LONGEST_GREETING = 1 << 16
# On a CPU, the bound on memory is what usually decides.
_MOST_MODELS = 16


def serve_tasks(control: socket.socket, *, on_gpu: bool) -> None:
    """Until the supervisor has gone."""
    with suppress(OSError):
        # Its death costs only a retry, so the kernel should take it before an executor or a training job.
        Path("/proc/self/oom_score_adj").write_text("1000")
    keep_freed_memory()
    if not on_gpu:
        supervisor = psutil.Process(os.getppid())
        model_cache.limit(_MOST_MODELS, lambda: is_over_bound(supervisor))
    runner = _Runner()
    while True:
        for ready in wait([control, *runner.greetings]):
            if isinstance(ready, Connection):
                runner.answer(ready)
                continue
            greeting, numbers, *_ = socket.recv_fds(control, _LONGEST_GREETING, 1)
            if not numbers:
                return
            runner.welcome(Connection(numbers[0]), msgspec.json.decode(greeting, type=Greeting))


class _Runner:
    def __init__(self) -> None:
        self.greetings: dict[Connection, Greeting] = {}
        self._descriptions: dict[Connection, bytes] = {}
        # By task and description. Two workers of a task share one, and with it its recent answers.
        self._works: dict[tuple[str, bytes], Work] = {}

    def welcome(self, connection: Connection, greeting: Greeting) -> None:
        self.greetings[connection] = greeting
        tasks = {each.task for each in self.greetings.values()}
        self._works = {key: work for key, work in self._works.items() if key[0] in tasks}

    def answer(self, connection: Connection) -> None:
        try:
            if connection not in self._descriptions:
                self._descriptions[connection] = connection.recv_bytes()
            outcome, result = self._compute(connection, connection.recv_bytes(), connection.recv_bytes())
            connection.send_bytes(msgspec.json.encode(outcome))
            connection.send_bytes(result)
        except (OSError, EOFError):
            del self.greetings[connection]
            self._descriptions.pop(connection, None)
            connection.close()

    def _compute(self, connection: Connection, rows: bytes, carried: bytes) -> tuple[Outcome, bytes]:
        greeting, printed = self.greetings[connection], io.StringIO()
        error, trace, result = "", "", b""
        with _only_while_open(connection), borrowing(greeting.slot), redirect_stderr(printed):
            try:
                result = self._work(greeting, self._descriptions[connection])(read_table(rows), carried)
            except Exception as fault:
                error, trace = to_wire(explain(fault)), traceback.format_exc()
        texts = (each.encode(errors="replace").decode() for each in (error, trace, printed.getvalue()))
        return Outcome(*texts), result

    def _work(self, greeting: Greeting, description: bytes) -> Work:
        if (key := (greeting.task, description)) not in self._works:
            work = unpack(greeting.kind, description)
            if work.model.model_spec.has_user_code:
                raise NotAllowedError("The model process does not run users' code.")
            self._works[key] = work
        return self._works[key]


@contextmanager
def _only_while_open(connection: Connection) -> Iterator[None]:
    """A task that Spark has killed holds no slot. Only ending the process stops a model safely."""
    done, tell_done = os.pipe()

    def watch() -> None:
        events = select.poll()
        events.register(connection.fileno(), select.POLLRDHUP)
        events.register(done, select.POLLIN)
        if done not in dict(events.poll()):
            os._exit(0)

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    finally:
        os.close(tell_done)
        watcher.join()
        os.close(done)
