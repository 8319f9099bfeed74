"""The tokens that a tenant has spent and the rows that it has predicted: executors' receipts, added up."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, field

from sparkloom_protos.errors import CorruptFileError
from sparkloom_server.inference.metering.receipts import OPEN_SECONDS, RECEIPTS, Predicted, Receipt, Spent
from sparkloom_server.store.days import added_by_day, day_of
from sparkloom_server.store.store import Store

# Far more than a receipt stays open, since the store's clock is not ours.
_ABANDONED_SECONDS = 6 * OPEN_SECONDS
# For queries, and as many for jobs. Those that were used longest ago give up their names.
MOST_MODELS = 100
OTHER_MODELS = "(others)"


@dataclass(frozen=True)
class Totals:
    # Of tokens, one for each endpoint and job.
    receipts: list[Receipt] = field(default_factory=list)
    # The files that were last added. A crash may have left them, and they must count once.
    added: list[str] = field(default_factory=list)
    # By model, the one that was last used at the end.
    in_queries: dict[str, Predicted] = field(default_factory=dict)
    in_jobs: dict[str, Predicted] = field(default_factory=dict)
    # By day. The predictions are those of queries.
    predicted_days: dict[str, Predicted] = field(default_factory=dict)
    spent_days: dict[str, Spent] = field(default_factory=dict)
    # No record names a tenant that only runs others' models.
    tenant: str = ""

    def by_endpoint(self) -> dict[str | None, dict[str, Spent]]:
        """For each job, and under None for all of the tenant's jobs and queries."""
        found: dict[str | None, dict[str, Spent]] = {None: {}}
        for receipt in sorted(self.receipts, key=lambda receipt: receipt.endpoint):
            for amounts in (found[None], found.setdefault(receipt.job, {})):
                amounts[receipt.endpoint] = amounts.get(receipt.endpoint, Spent()) + receipt.spent
        return found


class Receipts:
    def __init__(self, store: Store, folder: str, has_job: Callable[[str], bool]) -> None:
        self._store, self._has_job = store, has_job
        self._folder, self._totals = f"{folder}/{RECEIPTS}", f"{folder}/spent.json"
        self._lock = threading.Lock()
        # No other process writes them.
        self._stored: Totals | None = None
        # What `collect` last gave.
        self.latest = Totals()

    def of_job(self, job_id: str) -> Spent:
        return sum((each.spent for each in self.collect().receipts if each.job == job_id), Spent())

    def collect(self) -> Totals:
        """Of all receipts. Those that are final go into the stored totals, and are deleted."""
        store, final, still_open = self._store, dict[str, Receipt](), list[Receipt]()
        with self._lock:
            stored = self._stored = self._stored or store.read_json(self._totals, Totals) or Totals()
            files = store.list(self._folder)
            left_over = [name for name in stored.added if files.pop(name, None)]
            for name, file in sorted(files.items(), key=lambda each: each[1].mtime_ns):
                receipt, written_at = self._read(name), file.mtime_ns / 1e9
                if receipt.is_final or time.time() - written_at > _ABANDONED_SECONDS:
                    final[name] = receipt
                else:
                    still_open.append(receipt)
            in_use = {receipt.model for receipt in still_open}
            if final:
                stored = self._added_up(stored, final.values(), [*left_over, *final], in_use)
                store.write_json(self._totals, stored, durable=True)
                self._stored = stored
            self.latest = self._added_up(stored, still_open, [], in_use) if still_open else stored
            for name in (*left_over, *final):
                store.delete(f"{self._folder}/{name}")
            return self.latest

    def _read(self, name: str) -> Receipt:
        """One that a power cut has damaged says nothing, and is deleted once it is old."""
        with suppress(CorruptFileError):
            if receipt := self._store.read_json(f"{self._folder}/{name}", Receipt):
                return receipt
        return Receipt("", "", Spent(), is_final=False)

    def _added_up(
        self, so_far: Totals, receipts: Collection[Receipt], names: list[str], in_use: set[str]
    ) -> Totals:
        tokens: dict[tuple[str, str], Spent] = {}
        for receipt in (*so_far.receipts, *receipts):
            if receipt.endpoint:
                key = (receipt.endpoint, receipt.job if self._has_job(receipt.job) else "")
                tokens[key] = tokens.get(key, Spent()) + receipt.spent
        in_queries, in_jobs = dict(so_far.in_queries), dict(so_far.in_jobs)
        predicted_days, spent_days = dict[str, Predicted](), dict[str, Spent]()
        for receipt in receipts:
            day = receipt.day or day_of(time.time())
            if receipt.endpoint:
                spent_days[day] = spent_days.get(day, Spent()) + receipt.spent
            elif receipt.model:
                models = in_jobs if receipt.job else in_queries
                models[receipt.model] = models.pop(receipt.model, Predicted()) + receipt.predicted
                if not receipt.job:
                    predicted_days[day] = predicted_days.get(day, Predicted()) + receipt.predicted
        return Totals(
            [Receipt(*key, spent) for key, spent in tokens.items()],
            names,
            _bounded(in_queries, in_use),
            _bounded(in_jobs, in_use),
            added_by_day(so_far.predicted_days, predicted_days),
            added_by_day(so_far.spent_days, spent_days),
            max([so_far.tenant, *(receipt.tenant for receipt in receipts)]),
        )


def _bounded(models: dict[str, Predicted], in_use: set[str]) -> dict[str, Predicted]:
    """A model with an open receipt keeps its name, or its counters would fall without reaching zero."""
    named = [name for name in models if name != OTHER_MODELS]
    for name in [each for each in named if each not in in_use][: max(0, len(named) - MOST_MODELS)]:
        models[OTHER_MODELS] = models.get(OTHER_MODELS, Predicted()) + models.pop(name)
    return models
