"""Results go to standard output, and all else to standard error."""

from __future__ import annotations

import signal
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from sparkloom.cli import hints
from sparkloom.cli.files import FileWarning
from sparkloom.cli.files.writers import to_json
from sparkloom.cli.parser import Arguments
from sparkloom.connection import connect
from sparkloom.display.shortfalls import PredictionWarning
from sparkloom.display.summaries import without_lone_owner
from sparkloom.display.text import printable, text_table
from sparkloom.evaluation import EvaluationWarning
from sparkloom.job import TrainingWarning
from sparkloom.loom import Loom
from sparkloom.scoring import ScoringWarning
from sparkloom_protos import errors

INTERRUPTED, BROKEN_PIPE = 130, 141
# Any other failure is 1.
EXIT_CODES: dict[type[Exception], int] = {
    errors.PlanError: 2,
    errors.DataError: 3,
    errors.NotFoundError: 4,
    errors.NotAllowedError: 5,
    errors.UnreachableError: 6,
    errors.SetupError: 7,
    errors.JobCancelledError: 8,
    errors.WaitTimeoutError: 124,
}


def open_loom(arguments: Arguments) -> Loom:
    return connect(getattr(arguments, "remote", None))


def is_watched(arguments: Arguments) -> bool:
    return "quiet" not in arguments and sys.stderr.isatty()


def say(text: str) -> None:
    print(f"sparkloom: {printable(text)}", file=sys.stderr)


def report(error: Exception) -> int:
    if isinstance(error, errors.SparkloomError):
        say(hints.worded(error))
    elif isinstance(error, OSError) and error.strerror:
        say(f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror}.")
    else:
        say(str(error))
    return next((code for kind, code in EXIT_CODES.items() if isinstance(error, kind)), 1)


@contextmanager
def plain_warnings() -> Iterator[None]:
    """Shows each of our warnings on one line, and hides those of libraries."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for ours in (EvaluationWarning, FileWarning, PredictionWarning, ScoringWarning, TrainingWarning):
            warnings.simplefilter("default", ours)
        warnings.showwarning = lambda message, *_, **__: say(f"warning: {message}")
        yield


@contextmanager
def exit_when_terminated() -> Iterator[None]:
    """By default Python dies on the spot, and would leave a half-written temporary file."""
    before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


def show_listing(arguments: Arguments, rows: list[dict[str, Any]]) -> None:
    show(arguments, rows, text_table(rows if "all_tenants" in arguments else without_lone_owner(rows)))


def show(arguments: Arguments, result: Any, text: str, *, indent: int | None = 2) -> None:
    """The result for a program, or the text for a person."""
    if "json" in arguments:
        sys.stdout.buffer.write(f"{to_json(result, indent=indent)}\n".encode(errors="replace"))
    elif text:
        sys.stdout.buffer.write(f"{printable(text)}\n".encode(sys.stdout.encoding, "backslashreplace"))
    sys.stdout.buffer.flush()
