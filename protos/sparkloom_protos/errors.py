"""The one family of exceptions, and the form in which they cross Spark as plain text."""

from __future__ import annotations

import difflib
import json
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any
from urllib.parse import quote, unquote

# How Python words each remedy. The command line has its own words for them, in sparkloom.cli.console.
PYTHON_HINTS = {
    "list_jobs": "loom.jobs() lists yours.",
    "list_all_jobs": "Pick one from loom.jobs(all_tenants=True).",
    "attach_job": "Attach with loom.job({!r}).wait(), or stop it with .cancel().",
    "resume_job": "resume() continues it from its last checkpoint.",
    "list_models": "loom.models() lists yours.",
    "upload_model": "To use a folder on your machine, send it with loom.upload.",
    "check_hub_id": "Check the id. A private model needs token=, and a folder needs loom.upload.",
    "name_task": "Pass task=, such as sl.CausalLM().",
    "predict": "Use predict().",
    "add_or_replace": (
        "Pass incremental=True to add the keys that it lacks, or overwrite=True to delete all that it holds."
    ),
    "allow_failed": "job.failed_rows() has them. To accept them, call job.resume with a larger max_failed.",
}


class SparkloomError(Exception):
    """Base of every error that Sparkloom raises.

    Its text is the problem followed by a hint in Python's words. Another front end words its own hint.

    Args:
        problem: What went wrong, in words that suit any front end.
        option: The option to pass.
        remedy: What else to do, as a key of PYTHON_HINTS.
        value: The value to give the option, or what the remedy acts on.
    """

    def __init__(
        self, problem: str = "", *, option: str = "", remedy: str = "", value: str | float | None = None
    ) -> None:
        self.problem, self.option, self.remedy, self.value = problem, option, remedy, value
        if option:
            problem += f" Pass {option}={'' if value is None else repr(value)}."
        elif remedy:
            problem += f" {PYTHON_HINTS[remedy].format(value)}"
        super().__init__(problem)


class PlanError(SparkloomError, ValueError):
    """An option, name or column is wrong. Nothing was run."""


class DataError(SparkloomError, ValueError):
    """The rows or the file cannot be used as they are."""


class ExecutorLostError(DataError):
    """A query failed because Spark lost executors. It may succeed if it is run again."""


class NotFoundError(SparkloomError, LookupError):
    """No such job or model."""


class NotAllowedError(SparkloomError, PermissionError):
    """The server's operator does not allow this."""


class BusyError(PlanError):
    """Another job is writing to the same folder or table."""


class UnreachableError(SparkloomError, ConnectionError):
    """The server did not answer."""


class NoRouteError(UnreachableError):
    """The workers of a gang cannot connect to each other."""


class SetupError(SparkloomError, RuntimeError):
    """Something is missing or mismatched on the client, the server or the executors."""


class StoreError(SparkloomError, OSError):
    """The store could not be read or written."""


class CorruptFileError(StoreError):
    """A stored file is missing or does not match its checksum."""


class EndpointError(SparkloomError, RuntimeError):
    """An endpoint fails whatever the row: it is down, or refuses the key, the model or an option."""


class TrainingError(SparkloomError, RuntimeError):
    """A job failed."""


class JobCancelledError(TrainingError):
    """A job was cancelled before it finished."""


class BudgetError(TrainingError):
    """A job has stopped at its budget of tokens. It can be resumed with a larger one."""


class TooManyFailedError(TrainingError):
    """More of a scoring job's rows failed than `max_failed` allows."""


class UserCodeError(TrainingError):
    """The user's own function raised; the message holds its traceback."""


class NotBetterError(SparkloomError, RuntimeError):
    """`set_alias(if_better_on=)` found no evidence that the model is better, and left the alias as it was.

    Attributes:
        comparison: The `Comparison` of the alias's version with the model.
    """

    comparison: Any = None


class WaitTimeoutError(SparkloomError, TimeoutError):
    """`wait(timeout=)` ran out. The job keeps running."""


# Spark may cut a long message short, and the closing mark with it.
_ON_THE_WIRE = re.compile(r"\[sparkloom:(\w+)\] (.*?)(?: \[/sparkloom\](?: \[hint:(\S+?)\])?|\Z)", re.DOTALL)


def to_wire(error: SparkloomError) -> str:
    """Spark keeps only an exception's text. The hint's parts follow the end mark."""
    text = f"[sparkloom:{type(error).__name__}] {error} [/sparkloom]"
    if not (error.option or error.remedy):
        return text
    hint = [str(error).removeprefix(error.problem), error.option, error.remedy, error.value]
    return f"{text} [hint:{quote(json.dumps(hint))}]"


def from_wire(text: str) -> SparkloomError | None:
    """The Sparkloom error inside a Spark error's text, if there is one."""
    if not (found := _ON_THE_WIRE.search(text)):
        return None
    error = error_of_kind(found[1], found[2])
    with suppress(ValueError, TypeError):  # Without a readable hint, the text is still whole.
        words, error.option, error.remedy, error.value, *_ = json.loads(unquote(found[3] or ""))
        error.problem = error.problem.removesuffix(words)
    return error


def error_of_kind(name: str, message: str) -> SparkloomError:
    """A kind that only a newer peer knows becomes the base."""
    kind = globals().get(name)
    known = isinstance(kind, type) and issubclass(kind, SparkloomError)
    return kind(message) if kind and known else SparkloomError(message)


def suggest(name: str, valid: Iterable[str]) -> str:
    """A sentence that offers the nearest valid name, or else lists a few."""
    by_folded = {choice.casefold(): choice for choice in valid}
    if not by_folded:
        return "There are none."
    nearest = difflib.get_close_matches(name.casefold(), by_folded, n=1)
    if nearest:
        return f"Did you mean {by_folded[nearest[0]]!r}?"
    listed = ", ".join(repr(choice) for choice in list(by_folded.values())[:12])
    return f"Choose from {listed}{', ...' if len(by_folded) > 12 else ''}."
