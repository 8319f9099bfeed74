"""Results go to standard output, and all else to standard error."""

from __future__ import annotations

import os
import signal
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from sparkloom.cli.files import FileWarning
from sparkloom.cli.files.writers import to_json
from sparkloom.cli.flags import flag_of
from sparkloom.cli.parser import Arguments
from sparkloom.connection import connect
from sparkloom.display.shortfalls import PredictionWarning
from sparkloom.display.text import printable, text_table
from sparkloom.evaluation import EvaluationWarning
from sparkloom.job import TrainingWarning
from sparkloom.loom import Loom
from sparkloom.scoring import ScoringWarning
from sparkloom.transport import spark
from sparkloom_protos import errors

# What to do about an error, in the command line's words. Has the keys of PYTHON_HINTS.
HINTS = {
    "list_jobs": "`sparkloom jobs` lists yours.",
    "list_all_jobs": "`sparkloom jobs --all-tenants` lists them.",
    "attach_job": "Follow it with `sparkloom jobs watch {}`, or stop it with `jobs cancel`.",
    "resume_job": "`sparkloom jobs resume {}` continues it from its last checkpoint.",
    "list_models": "`sparkloom models` lists yours.",
    "upload_model": "To use a folder on your machine, send it with `sparkloom models upload`.",
    "check_hub_id": (
        "Check the id. A private model needs --token-from-env, and a folder needs `sparkloom models upload`."
    ),
    "name_task": "Pass --task, such as --task causal-lm.",
    "predict": "Use `sparkloom predict`.",
    "add_or_replace": (
        "Pass --incremental to add the keys that it lacks, or --overwrite to delete all that it holds."
    ),
    "allow_failed": (
        "`sparkloom jobs failed-rows {0}` prints them. To accept them, run `sparkloom jobs resume {0}` with "
        "a larger --max-failed."
    ),
}
# The options whose flags have other names.
_FLAG_NAMES = {"token": "token_from_env"}


def loom_of(arguments: Arguments) -> Loom:
    """Connects at the first call, so that a mistake can show before a server starts. `main` closes it."""
    if "loom" not in arguments:
        arguments.loom = arguments.resources.enter_context(connect(getattr(arguments, "remote", None)))
    return arguments.loom


def is_local(arguments: Arguments) -> bool:
    """Whether its server is the private one, which ends with its last user."""
    return (getattr(arguments, "remote", None) or os.environ.get("SPARK_REMOTE") or "local").startswith(
        "local"
    )


def is_watched(arguments: Arguments) -> bool:
    return "quiet" not in arguments and sys.stderr.isatty()


def say(text: str) -> None:
    print(f"sparkloom: {printable(text)}", file=sys.stderr)


def report(error: Exception) -> None:
    if isinstance(error, errors.SparkloomError):
        say(worded(error))
    elif isinstance(error, OSError) and error.strerror:
        say(f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror}.")
    else:
        say(str(error))


def worded(error: errors.SparkloomError) -> str:
    """A remedy that only a newer server knows keeps that server's words."""
    if error.option:
        return f"{error.problem} Pass {_flag(error.option, error.value)}."
    if error.remedy in HINTS:
        return f"{error.problem} {HINTS[error.remedy].format(error.value)}"
    return str(error)


def _flag(option: str, value: str | float | None) -> str:
    name = _FLAG_NAMES.get(option, option)
    if value is None or isinstance(value, bool):
        return flag_of(f"no_{name}" if value is False else name)
    return f"{flag_of(name)} {value}"


@contextmanager
def plain_warnings() -> Iterator[None]:
    """Shows each of our warnings on one line, and hides those of libraries."""
    spark.stop_logging_errors()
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


def show_listing(arguments: Arguments, listing: Any, row: Callable[[Any], Any], footer: str = "") -> None:
    """Of `loom.jobs` or `loom.models`. `row` gives an entry's JSON."""
    table = text_table(listing._lines(owners="all_tenants" in arguments))
    show(arguments, [row(each._info) for each in listing], "\n\n".join(filter(None, [table, footer])))
    if listing._left_out and (is_watched(arguments) or "limit" not in arguments):
        total = len(listing) + listing._left_out
        say(f"There are {listing._left_out:,} more. --limit {total} lists them all, and --search finds some.")


def show(arguments: Arguments, result: Any, text: str, *, indent: int | None = 2) -> None:
    """The result for a program, or the text for a person."""
    if "json" in arguments:
        sys.stdout.buffer.write(f"{to_json(result, indent=indent)}\n".encode(errors="replace"))
    elif text:
        sys.stdout.buffer.write(f"{printable(text)}\n".encode(sys.stdout.encoding, "backslashreplace"))
    sys.stdout.buffer.flush()
