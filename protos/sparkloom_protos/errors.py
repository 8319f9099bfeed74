"""The one family of exceptions, and the form in which they cross Spark as plain text."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterable


class SparkloomError(Exception):
    """Base of every error that Sparkloom raises."""


class PlanError(SparkloomError, ValueError):
    """An option, name or column is wrong. Nothing was run."""


class DataError(SparkloomError, ValueError):
    """The rows or the file cannot be used as they are."""


class NotFoundError(SparkloomError, LookupError):
    """No such job or model."""


class NotAllowedError(SparkloomError, PermissionError):
    """The server's operator does not allow this."""


class UnreachableError(SparkloomError, ConnectionError):
    """The server did not answer."""


class SetupError(SparkloomError, RuntimeError):
    """Something is missing or mismatched on the client, the server or the executors."""


class StoreError(SparkloomError, OSError):
    """The store could not be read or written."""


class CorruptFileError(StoreError):
    """A stored file is missing or does not match its checksum."""


class TrainingError(SparkloomError, RuntimeError):
    """A job failed."""


class JobCancelledError(TrainingError):
    """A job was cancelled before it finished."""


class UserCodeError(TrainingError):
    """The user's own function raised; the message holds its traceback."""


class WaitTimeoutError(SparkloomError, TimeoutError):
    """`wait(timeout=)` ran out. The job goes on."""


# Spark may cut a long message short, and the closing mark with it.
_ON_THE_WIRE = re.compile(r"\[sparkloom:(\w+)\] (.*?)(?: \[/sparkloom\]|\Z)", re.DOTALL)


def to_wire(error: SparkloomError) -> str:
    """Spark keeps only an exception's text, so the kind rides inside it."""
    return f"[sparkloom:{type(error).__name__}] {error} [/sparkloom]"


def from_wire(text: str) -> SparkloomError | None:
    """The Sparkloom error inside a Spark error's text, if there is one."""
    found = _ON_THE_WIRE.search(text)
    return error_of_kind(found[1], found[2]) if found else None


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
