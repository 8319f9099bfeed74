"""Taking a scoring job through its rows.

A piece counts once the job's record names its rows. Only then is it moved from among the drafts. So a piece
from a worker that was given up for lost is never seen, and a move that a crash cut short is made up for.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import pyarrow as pa

from sparkloom_protos.errors import UnreachableError
from sparkloom_server.coordinator.jobs.kind import Services, Step
from sparkloom_server.coordinator.scoring import failures
from sparkloom_server.coordinator.scoring.dealing import Deal, tokens_left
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
from sparkloom_server.store.pieces import Piece, Range, gaps, joined, size_of

# Runs a stage of these calls.
Run = Callable[[list[Any]], object]


class ScoringStep(Step[Scoring]):
    # For its activity, and for the warning about rows that were cut.
    activity, reader = "scoring", "the model"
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
        if error := failures.nothing_scored(part):
            self._forget_pieces()
            raise error
        destination.finish(stages, self._output_schema)
        if failed := part.counts["failed_rows"]:
            where = f"{OUTPUT_COLUMN}.error says why."
            if part.holds_keys_once:
                where = f"They were left out for an incremental job to try again. One error: {part.error}"
            self.warn(f"{failed:,} row(s) could not be scored. {where}")
        if cut := part.counts["truncated_rows"]:
            self.warn(f"{cut:,} row(s) were cut to fit {self.reader}. {OUTPUT_COLUMN}.truncated marks them.")
        self._whole = True

    def _forget_pieces(self) -> None:
        """So that a resumed job tries each row again."""
        part = self.part
        lost = dict.fromkeys(part.counts.keys() & {"failed_rows", "failed_again_rows", "truncated_rows"}, 0)
        self.update(done=[], unwritten=[], moving=[], counts=part.counts | lost, failures="")
        self._destination.output.discard_drafts(held_too=True)

    @property
    def _output_schema(self) -> pa.Schema:
        prediction = prediction_type(self.services, self.job.record.owner, self.part)
        return output_schema(self.snapshot.arrow_schema, self.part.key, prediction)

    @property
    def _predict(self) -> Predict:
        return predict_of(self.services, self.job.record.owner, self.part, self.job.record.id)

    def _run_stage(self, stages: Stages) -> None:
        job, table, output = self.job, self.snapshot.training, self._destination.output
        if not self.part.failures:
            self.update(failures=job.namespace.new_folder(SNAPSHOTS))
        deal = Deal(
            self.services, job, gaps(self.part.done, table.rows), self.part.workers, self.part.committed
        )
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
            failures.failures_left(self.part) / len(deal.shares),
        )

        def watch(stage: Stage) -> None:
            self._commit(stage.take_events(Piece))
            deal.follow(stage, self.activity, may_end_early=bool(self.part.model_spec.endpoint))
            if failures.failures_left(self.part) < 0:
                stage.ask_to_stop()

        self.run_workers(work, deal.shares, partial(stages.run, result_type=None, watch=watch))
        job.step = self.part.committed

    def run_workers(self, work: ScoreRows, shares: list[list[Range]], run: Run) -> None:
        if not self.part.model_spec.endpoint:
            run([partial(work, ranges) for ranges in shares])
            return
        with tokens_left(self.job, self.id, self.part.committed) as left:
            count = len(shares)
            run([partial(score_on_endpoint, work, ranges, count, left / count) for ranges in shares])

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
    predict, task = (
        predict_of(services, owner, part),
        part.model_spec.plan(services.launcher.environment.store),
    )
    return predict.type_with(predictor_for(task, predict.method, predict.options))


def predict_of(services: Services, owner: str, part: Scoring, job_id: str = "") -> Predict:
    environment = services.launcher.environment
    model = ModelOnExecutor(
        environment,
        part.model_id,
        with_current_endpoint(services.config, owner, part.model_spec),
        part.options.precision,
        owner,
        loan=loan_of(services.config, environment, owner, part.model_id, part.base_model),
        job=job_id,
        title=part.base_model,
    )
    return Predict(model, "predict", part.options, part.base_model)
