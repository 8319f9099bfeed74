"""Progress on standard error. Bars show in a terminal or a notebook, and a file gets a line now and then."""

from __future__ import annotations

import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from tqdm import tqdm

from sparkloom.display.summaries import step_unit
from sparkloom.display.text import printable
from sparkloom_protos.errors import SparkloomError
from sparkloom_protos.v1.jobs_pb2 import JobInfo
from sparkloom_protos.v1.service_pb2 import Progress

_ASK_SECONDS = 0.5
_BEFORE_TRAINING = "{desc}: {bar}[{elapsed}{postfix}]"
# Between lines in a file. The longer the work has lasted, the rarer they come.
_SHORTEST_GAP_SECONDS, _LONGEST_GAP_SECONDS = 15, 600


def progress_bar(description: str, *, shown: bool, **options: Any) -> Any:
    kind = _bar_kind() if (shown := shown and sys.stderr is not None) else tqdm
    return kind(desc=printable(description), disable=not shown, dynamic_ncols=True, **options)


def _bar_kind() -> Any:
    # That ipykernel is imported does not make this a notebook: pyspark imports it wherever it is installed.
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    if not hasattr(shell, "kernel"):
        return tqdm if sys.stderr.isatty() else _PlainLines
    with warnings.catch_warnings():
        # A notebook without ipywidgets gets the text bar, which is no cause for a warning.
        warnings.filterwarnings("ignore", message="IProgress not found")
        from tqdm import auto

    return auto.tqdm


class _PlainLines(tqdm):
    """For a file or a pipe, where a bar cannot be drawn over its last frame. Brief work writes nothing."""

    disable: bool

    def __init__(self, **options: Any) -> None:
        self._began = self._written = time.monotonic()
        super().__init__(**options)

    def display(self, *_: Any, **__: Any) -> None:
        gap = min(max((self._written - self._began) / 4, _SHORTEST_GAP_SECONDS), _LONGEST_GAP_SECONDS)
        if time.monotonic() - self._written >= gap:
            self._write_line()

    def clear(self, *_: Any, **__: Any) -> None:
        pass

    def close(self) -> None:
        if not self.disable and self.leave and (not self.delay or self._written > self._began):
            self._write_line()
        self.disable = True
        self._decr_instances(self)

    def _write_line(self) -> None:
        self._written = time.monotonic()
        done = " {n_fmt}/{total_fmt} ({percentage:.0f}%)" if self.total else ""
        line = {"bar_format": f"sparkloom: {{desc}}:{done} [{{elapsed}}{{postfix}}]", "ncols": None}
        print(self.format_meter(**self.format_dict | line), file=self.fp, flush=True)


@contextmanager
def command_progress(ask: Callable[[], Progress], *, shown: bool) -> Iterator[None]:
    ended = threading.Event()
    follower = threading.Thread(target=_follow, args=(ask, ended), daemon=True)
    if shown:
        follower.start()
    try:
        yield
    finally:
        ended.set()
        if follower.is_alive():
            follower.join(_ASK_SECONDS)


def _follow(ask: Callable[[], Progress], ended: threading.Event) -> None:
    activity = ""
    # A fault will show in the command itself.
    with ExitStack() as bars, suppress(SparkloomError):
        while not ended.wait(_ASK_SECONDS):
            now = ask()
            if now.activity != activity:
                bars.close()
                if activity := now.activity:
                    sized = {
                        "total": now.total_bytes,
                        "initial": now.done_bytes,
                        "unit": "B",
                        "unit_scale": True,
                    }
                    look = sized if now.total_bytes else {"bar_format": "{desc} [{elapsed}]"}
                    bar = bars.enter_context(progress_bar(activity, shown=True, leave=False, **look))
            if activity:
                bar.update(now.done_bytes - bar.n)
                bar.refresh()


class JobProgress:
    def __init__(self, name: str, *, shown: bool) -> None:
        self._shown = shown
        self._bar = progress_bar(name, shown=shown, unit="step", smoothing=0.1, bar_format=_BEFORE_TRAINING)
        self._notes_shown = 0
        self._unit = ""

    def show(self, job: JobInfo) -> None:
        for note in job.notes[self._notes_shown :] if self._shown else ():
            self._bar.write(f"sparkloom: {printable(note)}", file=sys.stderr)
        self._notes_shown = len(job.notes)
        if self._bar.disable:
            return
        unit = step_unit(job)
        # A cascade counts predictions, and then starts again with the rows that it writes.
        again = job.HasField("cascade") and job.step < self._bar.n
        if again or (unit != self._unit and (job.step or self._unit)):
            # The time spent in the queue, and steps taken before we attached, would spoil the estimate.
            self._bar.unit = self._unit = unit
            self._bar.bar_format, self._bar.initial = None, 0
            self._bar.reset(job.total_steps)
            self._bar.initial = self._bar.n = self._bar.last_print_n = job.step
        # A job that stopped early is complete all the same.
        self._bar.total = (job.step if job.status == "succeeded" else job.total_steps) or None
        self._bar.update(job.step - self._bar.n)
        loss = f"loss {job.loss:.4f}" if job.HasField("loss") else ""
        activity = "" if job.activity == "training" else job.activity or job.status
        self._bar.set_postfix_str(", ".join(filter(None, (loss, activity))))

    def show_outage(self) -> None:
        if not self._bar.disable:
            self._bar.set_postfix_str("waiting for the server to answer")

    def __enter__(self) -> JobProgress:
        return self

    def __exit__(self, *error: object) -> None:
        self._bar.close()
