"""Hands each Spark task a runner, and ends the runners that idle, freeze or hold too much.

Runners are processes and not threads. Threads would wait for one interpreter lock, transformers changes
global state while it loads a model, and one row that crashes a decoder would stop every tenant's query.
"""

from __future__ import annotations

import os
import select
import socket
import time
import traceback
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection

import msgspec
import psutil

from sparkloom_server.config import STALL_SECONDS
from sparkloom_server.executor.device import executor_process
from sparkloom_server.executor.liveness import TICK_SECONDS, Pulse, StoppedWorkers, is_stopped
from sparkloom_server.inference.model_process.runner import is_over_bound, serve_tasks
from sparkloom_server.inference.model_process.wire import Greeting, hang_up

_GREETING_SECONDS = 2
# The gap between two tasks of one query is shorter, and must not cost them the model.
_GRACE_SECONDS = 3
# A process that hangs in a device's driver may never die.
_DYING_SECONDS = 5


@dataclass(eq=False)
class _Runner:
    pulse: Pulse
    control: socket.socket
    gpu: str
    lane: str = ""
    # Our copies of its connections, which tell when a worker has hung up.
    connections: list[Connection] = field(default_factory=list)
    models: set[str] = field(default_factory=set)
    used_at: float = 0


class Supervisor:
    def __init__(self, listener: socket.socket) -> None:
        self._listener = listener
        self._idle_seconds = float(os.environ.get("SPARKLOOM_MODEL_IDLE_SECONDS", "600"))
        self._runners: list[_Runner] = []
        self._executors = set(filter(None, [executor_process()]))
        self._used_at = time.monotonic()
        self._stall_seconds: float = STALL_SECONDS
        self._stopped_workers = StoppedWorkers()

    def serve(self) -> None:
        """Until it has idled, or every executor that used it has ended."""
        try:
            while self._turn():
                pass
        finally:
            for runner in self._runners.copy():
                self._end(runner)

    def _turn(self) -> bool:
        ready = self._wait()
        # Before the next greeting, so that a slot's next task finds the runner of its last one free.
        for runner in self._runners.copy():
            for connection in [each for each in runner.connections if each.fileno() in ready]:
                runner.connections.remove(connection)
                connection.close()
                runner.used_at = self._used_at = time.monotonic()
            if runner.control.fileno() in ready or runner.pulse.kill_if_stalled(
                self._stall_seconds, "a runner"
            ):
                self._end(runner)
        if self._listener.fileno() in ready:
            self._greet(Connection(self._listener.accept()[0].detach()))
        self._end_idle_runners()
        is_wanted = bool(self._runners) or time.monotonic() - self._used_at < self._idle_seconds
        self._executors = set(filter(_is_alive, self._executors))
        self._stopped_workers.end(self._executors, self._stall_seconds)
        return bool(ready) or (is_wanted and bool(self._executors))

    def _wait(self) -> set[int]:
        events = select.poll()
        events.register(self._listener, select.POLLIN)
        for runner in self._runners:
            events.register(runner.control, select.POLLRDHUP)
            for connection in runner.connections:
                events.register(connection, select.POLLRDHUP)
        return {number for number, _ in events.poll(1000 * TICK_SECONDS)}

    def _greet(self, connection: Connection) -> None:
        """A worker whose connection is closed here tries again."""
        with suppress(OSError, EOFError, msgspec.MsgspecError, psutil.NoSuchProcess):
            if connection.poll(_GREETING_SECONDS):
                greeting = msgspec.json.decode(sent := connection.recv_bytes(), type=Greeting)
                self._executors.add(psutil.Process(greeting.executor_pid))
                self._stall_seconds = greeting.stall_seconds
                runner = self._choose(greeting) or self._fork(greeting.gpu, connection)
                connection.send_bytes(b"")
                socket.send_fds(runner.control, [sent], [connection.fileno()])
                runner.lane = greeting.lane
                runner.models.add(greeting.model)
                runner.connections.append(connection)
                return
        connection.close()

    def _choose(self, greeting: Greeting) -> _Runner | None:
        # Replacing one that is idle costs less than waiting to see whether it goes on.
        for runner in [
            each for each in self._runners if not each.connections and is_stopped(each.pulse.process)
        ]:
            self._end(runner)
        usable = [
            each
            for each in self._runners
            if each.lane == greeting.lane or (not each.connections and each.gpu == greeting.gpu)
        ]
        return min(
            usable,
            key=lambda each: (each.lane != greeting.lane, greeting.model not in each.models, each.used_at),
            default=None,
        )

    def _fork(self, gpu: str, greeted: Connection) -> _Runner:
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        if (pid := os.fork()) == 0:
            try:
                # Copies left open here would hide a hang-up from the other end.
                for runner in self._runners:
                    _close(runner)
                for each in (ours, greeted, self._listener):
                    each.close()
                serve_tasks(theirs, self._stall_seconds, on_gpu=bool(gpu))
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(0)
        theirs.close()
        ours.setblocking(False)
        self._runners.append(_Runner(Pulse(psutil.Process(pid)), ours, gpu))
        return self._runners[-1]

    def _end_idle_runners(self) -> None:
        idle = [each for each in self._runners if not each.connections]
        for runner in sorted(idle, key=lambda each: each.used_at):
            seconds = time.monotonic() - runner.used_at
            if seconds > self._idle_seconds or (seconds > _GRACE_SECONDS and is_over_bound(psutil.Process())):
                self._end(runner)

    def _end(self, runner: _Runner) -> None:
        self._runners.remove(runner)
        with suppress(psutil.Error):
            runner.pulse.process.kill()
            runner.pulse.process.wait(_DYING_SECONDS)
        for connection in runner.connections:
            hang_up(connection)
        _close(runner)


def _close(runner: _Runner) -> None:
    runner.control.close()
    for connection in runner.connections:
        connection.close()


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
