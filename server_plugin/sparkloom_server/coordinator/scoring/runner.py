"""Taking a scoring job through its rows.

A piece counts once the job's record names its rows. Only then is it moved from among the drafts. So a piece
from a worker that was given up for lost is never seen, and a move that a crash cut short is made up for.
"""

from __future__ import annotations

import math
import time
from collections import Counter
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, NoReturn

import pyarrow as pa
from msgspec.structs import replace

from sparkloom_protos.errors import BudgetError, DataError, UnreachableError
from sparkloom_server.coordinator.jobs.kind import Services, Step
from sparkloom_server.coordinator.scoring import failures
from sparkloom_server.coordinator.scoring.destinations import Destination, FolderDestination, TableDestination
from sparkloom_server.coordinator.scoring.keys import output_schema
from sparkloom_server.coordinator.spark.stage_view import Stage
from sparkloom_server.coordinator.spark.stages import Stages
from sparkloom_server.coordinator.tenancy.endpoints import with_current_endpoint
from sparkloom_server.coordinator.tenancy.job_parts import Scoring
from sparkloom_server.coordinator.tenancy.namespace import SNAPSHOTS
from sparkloom_server.inference.endpoint_scoring import score_on_endpoint
from sparkloom_server.inference.loaded import ModelOnExecutor
from sparkloom_server.inference.loans import loan_of
from sparkloom_server.inference.model_process.work import pack
from sparkloom_server.inference.prediction import Predict, predictor_for
from sparkloom_server.inference.scoring import OUTPUT_COLUMN, ScoreRows
from sparkloom_server.store.pieces import Piece, Range, dealt, gaps, joined, size_of

# Once a worker has ended, the rest of the rows are dealt out anew if they would take longer than this.
_LONGEST_TAIL_SECONDS = 4


class ScoringStep(Step[Scoring]):
    _whole = False

    @cached_property
    def _destination(self) -> Destination:
        return TableDestination(self) if self.part.is_table else FolderDestination(self)

    @property
    def doing(self) -> str:
        return f"scoring with {self.part.base_model}"

    def is_done(self) -> bool:
        return self._whole

    def discard_uncommitted(self) -> None:
        self.job.step = self.part.committed

    def advance(self, stages: Stages) -> None:
        rows, destination = self.snapshot.training.rows, self._destination
        # Workers check it too, but only once they have fetched the model's files.
        if loan := self._predict.model.loan:
            loan.check()
        with self.job.unless_cancelled():
            self._keep_last_commit()
        destination.output.discard_drafts(held_too=not self.part.done)
        destination.check()
        while self.part.committed < rows and failures.failures_left(self.part) >= 0:
            before = self.part.committed
            self._run_stage(stages)
            if self.part.committed < rows and self.services.admission.should_pause(self.job):
                return
            if self.part.committed == before:
                raise UnreachableError("The workers ended without a piece")
        part = self.part
        failures.require_few_failures(part, self.job.record.id)
        has_own_limit = part.holds_keys_once and part.max_failed is not None and not part.overwrite
        if failures.new_rows(part) and not part.has_predictions and not has_own_limit:
            self._fail_for_every_row()
        destination.finish(stages, self._output_schema)
        if failed := part.counts["failed_rows"]:
            where = f"{OUTPUT_COLUMN}.error says why."
            if part.holds_keys_once:
                where = f"They were left out for an incremental job to try again. One error: {part.error}"
            self.warn(f"{failed:,} row(s) could not be scored. {where}")
        if cut := part.counts["truncated_rows"]:
            self.warn(f"{cut:,} row(s) were cut to fit the model. {OUTPUT_COLUMN}.truncated marks them.")
        self._whole = True

    def _fail_for_every_row(self) -> NoReturn:
        """Forgets the pieces, so that a resumed job tries each row again."""
        part = self.part
        lost = dict.fromkeys(part.counts.keys() & {"failed_rows", "failed_again_rows", "truncated_rows"}, 0)
        self.update(done=[], unwritten=[], moving=[], counts=part.counts | lost, failures="")
        self._destination.output.discard_drafts(held_too=True)
        raise DataError(
            f"None of the {part.counts['rows']:,} row(s) could be scored, so nothing was written to "
            f"{part.to}. One row's error: {part.error}"
        )

    @property
    def _output_schema(self) -> pa.Schema:
        prediction = prediction_type(self.services, self.job.record.owner, self.part)
        return output_schema(self.snapshot.arrow_schema, self.part.key, prediction)

    @property
    def _predict(self) -> Predict:
        return _predict(self.services, self.job.record.owner, self.part, self.job.record.id)

    def _run_stage(self, stages: Stages) -> None:
        job, table, output = self.job, self.snapshot.training, self._destination.output
        if not self.part.failures:
            self.update(failures=job.namespace.new_folder(SNAPSHOTS))
        left, began_with = gaps(self.part.done, table.rows), self.part.committed
        workers, cluster = self.part.workers, self.services.cluster
        slots = workers if cluster.dynamic_allocation else max(1, cluster.slots)
        shares = dealt(left, min(workers, slots, size_of(left)))
        work = ScoreRows(
            pack(self._predict),
            self.part.model_spec.files,
            table,
            self.part.key,
            output.store,
            output.drafts,
            self.services.config.checkpoint_seconds,
            self._output_schema.metadata,
            self.part.failures,
            not self.part.holds_keys_once,
            failures.failures_left(self.part) / len(shares),
        )
        counted_at = time.monotonic()

        def watch(stage: Stage) -> None:
            nonlocal counted_at
            job.activity = stage.activity("scoring") if stage.started else "waiting for a free slot"
            self._commit(stage.take_events(Piece))
            if time.monotonic() - counted_at > max(0.5, stage.tasks / 16):
                counted_at = time.monotonic()
                reported = sum(
                    size_of(shares[task])
                    if task in stage.done and not (stage.stopping or self.part.model_spec.endpoint)
                    else stage.step_of(task)
                    for task in stage.started
                )
                job.step = max(job.step, min(table.rows, began_with + reported))
            speed = (job.step - began_with) / max(stage.seconds_since_first_start, 1e-3)
            has_long_tail = bool(stage.done) and table.rows - job.step > max(
                stage.tasks, speed * _LONGEST_TAIL_SECONDS
            )
            is_lost = failures.failures_left(self.part) < 0
            if self.services.admission.should_pause(job) or has_long_tail or is_lost:
                stage.ask_to_stop()

        if self.part.model_spec.endpoint:
            self._run_on_endpoint(work, shares, partial(stages.run, result_type=None, watch=watch))
        else:
            stages.run([partial(work, ranges) for ranges in shares], None, watch=watch)
        job.step = self.part.committed

    def _run_on_endpoint(self, work: ScoreRows, shares: list[list[Range]], run: Callable[[Any], Any]) -> None:
        """Each worker gets an equal part of what is left of the budget."""
        budget, spent = self.part.token_budget or math.inf, self._count_tokens()
        if spent >= budget:
            raise BudgetError(
                f"The job has spent {spent:,} tokens of its budget of {budget:,}, on {self.part.committed:,} "
                f"of {self.part.counts['rows']:,} rows. To go on, resume it with a larger token_budget."
            )
        allowance = (budget - spent) / len(shares)
        try:
            run([partial(score_on_endpoint, work, ranges, len(shares), allowance) for ranges in shares])
        finally:
            self._count_tokens()

    def _count_tokens(self) -> int:
        """Also those of answers that were lost before they were committed."""
        spent = self.job.namespace.receipts.of_job(self.job.record.id)
        tokens = {"prompt_tokens": spent.prompt_tokens, "completion_tokens": spent.completion_tokens}
        with self.job.lock:
            self.job.amend(replace(self.part, counts=self.part.counts | tokens))
        return spent.tokens

    def _commit(self, offered: list[Piece]) -> None:
        job, part, done, pieces = self.job, self.part, self.part.done, []
        for piece in offered:
            # A task that Spark runs again offers rows that its first attempt has committed.
            if all(piece.stop <= start or stop <= piece.start for start, stop in done):
                done = joined([*done, (piece.start, piece.stop)])
                pieces.append(piece)
        if not pieces:
            return
        counts = Counter(part.counts)
        for piece in pieces:
            counts.update(failed_rows=piece.failed_rows, truncated_rows=piece.truncated_rows)
            if part.holds_keys_once:
                counts.update(failed_again_rows=piece.failed_again_rows)
        unwritten = joined([*part.unwritten, *((each.start, each.stop) for each in pieces if not each.draft)])
        error = max(pieces, key=lambda piece: piece.failed_rows - piece.failed_again_rows).error or part.error
        with job.unless_cancelled():
            self.update(done=done, unwritten=unwritten, moving=pieces, counts=dict(counts), error=error)
            job.step = max(job.step, size_of(done))
            self._keep_last_commit()

    def _keep_last_commit(self) -> None:
        failures.keep_failed_rows(self.store, self.part)
        self._destination.keep()


def prediction_type(services: Services, owner: str, part: Scoring) -> pa.DataType:
    predict, task = _predict(services, owner, part), part.model_spec.plan(services.launcher.environment.store)
    return predict.type_with(predictor_for(task, predict.method, predict.options))


def _predict(services: Services, owner: str, part: Scoring, job_id: str = "") -> Predict:
    environment = services.launcher.environment
    model = ModelOnExecutor(
        environment,
        part.model_id,
        with_current_endpoint(services.config, owner, part.model_spec),
        part.options.precision,
        owner,
        loan=loan_of(services.config, environment, owner, part.model_id, part.base_model),
        job=job_id,
    )
    return Predict(model, "predict", part.options, part.base_model)
