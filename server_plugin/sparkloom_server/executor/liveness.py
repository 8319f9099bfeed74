"""Telling a frozen process on this host from one that is only slow, without its help."""

from __future__ import annotations

import logging
import time
from contextlib import suppress

import psutil

log = logging.getLogger(__name__)

# How often watchers look, and how often a watched process must wake when it has nothing to do.
TICK_SECONDS = 1
_SHORTEST_STALL_SECONDS = 3 * TICK_SECONDS


class Pulse:
    """A process lives while it computes, waits for a core, or wakes now and then."""

    def __init__(self, process: psutil.Process) -> None:
        self.process = process
        self._signs: object = None
        self._looked_at = time.monotonic()
        self._silence = 0.0

    def kill_if_stalled(self, seconds: float, name: str) -> bool:
        """To be asked at every tick."""
        if (passed := time.monotonic() - self._looked_at) < TICK_SECONDS / 2:
            return False
        self._looked_at += passed
        try:
            with self.process.oneshot():
                signs = (self.process.cpu_times(), self.process.num_ctx_switches())
                is_silent = signs == self._signs and self.process.status() != psutil.STATUS_RUNNING
        except psutil.NoSuchProcess:
            return False
        # A pause of the whole container or machine, which stops the watcher too, does not count.
        self._signs, self._silence = signs, self._silence + min(passed, 2 * TICK_SECONDS) if is_silent else 0
        if self._silence < max(seconds, _SHORTEST_STALL_SECONDS):
            return False
        log.warning("Ending %s, process %d: it has been frozen for %g s.", name, self.process.pid, seconds)
        with suppress(psutil.Error):
            self.process.kill()
        return True


class StoppedWorkers:
    """Spark waits for ever on a Python worker or daemon that is stopped, even on one that was idle."""

    def __init__(self) -> None:
        self._pulses: dict[psutil.Process, Pulse] = {}
        self._listed_at = time.monotonic()

    def end(self, executors: set[psutil.Process], seconds: float) -> None:
        """To be called at every tick."""
        if time.monotonic() - self._listed_at > max(TICK_SECONDS, seconds / 10):
            self._listed_at = time.monotonic()
            for executor in executors:
                with suppress(psutil.Error):
                    for worker in filter(_is_stopped_worker, executor.children(recursive=True)):
                        self._pulses.setdefault(worker, Pulse(worker))
        for worker, pulse in self._pulses.copy().items():
            if not is_stopped(worker) or pulse.kill_if_stalled(seconds, "a Python worker"):
                del self._pulses[worker]


def is_stopped(process: psutil.Process) -> bool:
    """By a signal. One that a debugger holds has another status."""
    with suppress(psutil.Error):
        return process.status() == psutil.STATUS_STOPPED
    return False


def _is_stopped_worker(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return is_stopped(process) and any(each.startswith("pyspark.") for each in process.cmdline())
    return False
