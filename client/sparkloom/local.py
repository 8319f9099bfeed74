"""The private server behind `connect("local")`: another process, which ends when this one does."""

from __future__ import annotations

import atexit
import importlib.util
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress

from sparkloom.link import Link
from sparkloom_protos.errors import SetupError, SparkloomError

# Its only user could do all this without it.
_SETTINGS = ("allowUserCode=true", "allowRemoteCode=true", "allowedRoots=/")
_STOP_SECONDS = 70


def server_command(*arguments: str) -> list[str]:
    if not all(importlib.util.find_spec(package) for package in ("torch", "transformers", "py4j")):
        raise SetupError(
            "Running a server here needs sparkloom[server]. Install that, or connect to one: sc://host:15002."
        )
    return [sys.executable, "-P", "-m", "sparkloom_server", *arguments]


class LocalServer:
    """One for the whole process, since a store can have only one server."""

    _running: LocalServer | None = None
    _lock = threading.RLock()

    @classmethod
    def acquire(cls) -> LocalServer:
        with cls._lock:
            if cls._running is None or cls._running._process.poll() is not None:
                cls._running = cls()
            cls._running._users += 1
            return cls._running

    def __init__(self) -> None:
        settings = [f"--conf=spark.sparkloom.{setting}" for setting in _SETTINGS]
        command = server_command("serve", "--port=0", "--until-stdin-closes", "--conf=spark.ui.enabled=false")
        self._users = 0
        with tempfile.TemporaryFile("w+", errors="replace") as log:
            # In a session of its own, so that Ctrl-C detaches from a job and does not end the server.
            self._process = subprocess.Popen(
                [*command, *settings],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                start_new_session=True,
            )
            announcement = self._process.stdout.readline() if self._process.stdout else ""
            if not announcement:
                self._process.communicate()
                log.seek(0)
                raise SetupError(_reason(log.read().splitlines()))
        self.url = announcement.split()[-1]
        atexit.register(self._stop)

    def release(self) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._stop()

    def _stop(self) -> None:
        atexit.unregister(self._stop)
        if self._process.poll() is None:
            self._warn_of_unfinished_jobs()
        try:
            self._process.communicate(timeout=_STOP_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()

    def _warn_of_unfinished_jobs(self) -> None:
        link = Link(self.url)
        with suppress(SparkloomError):
            for job in link.query_once(5, jobs={}).jobs.jobs:
                if not job.HasField("finished_at"):
                    print(
                        f"sparkloom: job {job.id} is still {job.status}, and stops with the local server. It "
                        "goes on from its last checkpoint when a server next starts on this store.",
                        file=sys.stderr,
                    )
        link.close()


def _reason(log: list[str]) -> str:
    ours = [line.removeprefix("sparkloom: ") for line in log if line.startswith("sparkloom: ")]
    if ours and not ours[-1].startswith("Spark ended"):
        return ours[-1]
    causes = [line for line in log if "Exception" in line or "Error" in line] or log or ["it said nothing"]
    return (
        f"The local server did not start ({causes[0].strip()[:300]}). `sparkloom serve` shows its whole log."
    )
