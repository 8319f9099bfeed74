"""Dealing rows out to the slots, following the workers, and keeping an endpoint's within their budget."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager

from msgspec.structs import replace

from sparkloom_protos.errors import BudgetError
from sparkloom_server.coordinator.jobs.job import Job
from sparkloom_server.coordinator.jobs.kind import Services
from sparkloom_server.coordinator.spark.stage_view import Stage
from sparkloom_server.store.pieces import Range, dealt, size_of

# Once a worker has ended, the rest of the rows are dealt out anew if they would take longer than this.
_LONGEST_TAIL_SECONDS = 4


class Deal:
    """One stage's ranges of rows. The job's steps go on from `began_with`."""

    def __init__(
        self, services: Services, job: Job, left: list[Range], workers: int, began_with: int
    ) -> None:
        self._services, self._job, self._began_with = services, job, began_with
        slots = workers if services.cluster.dynamic_allocation else max(1, services.cluster.slots)
        self.shares = dealt(left, min(workers, slots, size_of(left)))
        self._last, self._counted_at = began_with + size_of(left), time.monotonic()

    def follow(self, stage: Stage, doing: str, *, may_end_early: bool) -> None:
        """Shows how far the stage has come, and stops it if the job must pause or slots stand idle."""
        job = self._job
        job.activity = stage.activity(doing) if stage.started else "waiting for a free slot"
        if time.monotonic() - self._counted_at > max(0.5, stage.tasks / 16):
            self._counted_at = time.monotonic()
            reported = sum(
                size_of(self.shares[task])
                if task in stage.done and not (stage.stopping or may_end_early)
                else stage.step_of(task)
                for task in stage.started
            )
            job.step = max(job.step, min(self._last, self._began_with + reported))
        speed = (job.step - self._began_with) / max(stage.seconds_since_first_start, 1e-3)
        has_long_tail = bool(stage.done) and self._last - job.step > max(
            stage.tasks, speed * _LONGEST_TAIL_SECONDS
        )
        if self._services.admission.should_pause(job) or has_long_tail:
            stage.ask_to_stop()


@contextmanager
def tokens_left(job: Job, scoring_id: str, answered: int) -> Iterator[float]:
    """Of that part's budget, around a stage that spends them."""
    part = job.part(scoring_id)
    budget, spent = part.token_budget or math.inf, _count_tokens(job, scoring_id)
    if spent >= budget:
        raise BudgetError(
            f"The job has spent {spent:,} tokens of its budget of {budget:,}, on {answered:,} "
            f"of {part.counts['rows']:,} rows. To go on, resume it with a larger token_budget."
        )
    try:
        yield budget - spent
    finally:
        _count_tokens(job, scoring_id)


def _count_tokens(job: Job, scoring_id: str) -> int:
    """Also those of answers that were lost before they were committed."""
    spent = job.namespace.receipts.of_job(job.record.id)
    tokens = {"prompt_tokens": spent.prompt_tokens, "completion_tokens": spent.completion_tokens}
    with job.lock:
        part = job.part(scoring_id)
        job.amend(replace(part, counts=part.counts | tokens))
    return spent.tokens
