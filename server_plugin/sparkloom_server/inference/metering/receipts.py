"""What calls and predictions have cost. Executors write receipts, and the coordinator adds them up."""

from __future__ import annotations

import operator
import time
import uuid
from collections.abc import Callable
from typing import Generic, Self, TypeVar

import msgspec
from msgspec.structs import astuple, replace

from sparkloom_server.store.days import day_of
from sparkloom_server.store.layout import owner_folder
from sparkloom_server.store.store import Store

RECEIPTS = "receipts"
# A meter writes a receipt for no longer than this, so that a much older one is final.
OPEN_SECONDS = 600
# Spark kills a cancelled task's worker, and what it has not saved goes uncounted.
_SAVE_SECONDS = 0.5


class Amounts(msgspec.Struct, frozen=True):
    def __add__(self, other: Self) -> Self:
        return type(self)(*map(operator.add, astuple(self), astuple(other)))

    def __sub__(self, other: Self) -> Self:
        return type(self)(*map(operator.sub, astuple(self), astuple(other)))

    def __bool__(self) -> bool:
        return any(astuple(self))


A = TypeVar("A", bound=Amounts)


class Spent(Amounts, frozen=True):
    """Its fields are those of EndpointUsage."""

    calls: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0
    uncounted_calls: int = 0

    @property
    def tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens


class Predicted(Amounts, frozen=True):
    # With those that failed or were cut.
    rows: int = 0
    failed_rows: int = 0
    truncated_rows: int = 0
    microseconds: int = 0

    @property
    def seconds(self) -> float:
        return self.microseconds / 1e6


class Receipt(msgspec.Struct, frozen=True, omit_defaults=True):
    """Of an endpoint's tokens, or else of a model's predictions."""

    endpoint: str
    # Empty for a query.
    job: str
    spent: Spent
    is_final: bool = True
    model: str = ""
    predicted: Predicted = Predicted()
    day: str = ""
    # The folder that it lies in holds only a hash of this.
    tenant: str = ""


class Meter(Generic[A]):
    """Rewrites one receipt as its total grows, so a write that fails, or is repeated, does no harm."""

    def __init__(self, store: Store, tenant: str, nothing: A, receipt_for: Callable[[A], Receipt]) -> None:
        # By this process, so far.
        self.total = nothing
        self._store, self._tenant, self._receipt_for = store, tenant, receipt_for
        self._saved = self._before_receipt = nothing
        self._path, self._opened_at, self._saved_at = "", 0.0, 0.0

    @property
    def is_saved(self) -> bool:
        return self.total == self._saved

    def save(self, *, is_final: bool) -> None:
        total, now = self.total, time.time()
        is_due = total != self._saved and abs(now - self._saved_at) > _SAVE_SECONDS
        if not (is_due or (is_final and total != self._before_receipt)):
            return
        if not self._path or now - self._opened_at > OPEN_SECONDS or day_of(now) != day_of(self._opened_at):
            self._path = f"{owner_folder(self._tenant)}/{RECEIPTS}/{uuid.uuid4().hex}.json"
            self._opened_at, self._before_receipt = now, self._saved
        receipt = self._receipt_for(total - self._before_receipt)
        receipt = replace(receipt, is_final=is_final, day=day_of(now), tenant=self._tenant)
        self._store.write_json(self._path, receipt)
        self._saved, self._saved_at = total, now
        if is_final:
            self._path, self._before_receipt = "", total
