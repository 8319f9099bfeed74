"""How a scoring job's committed pieces reach its folder or its table."""

from __future__ import annotations

from abc import ABC, abstractmethod
from functools import partial

import pyarrow as pa

from sparkloom_server.coordinator.jobs.kind import Step
from sparkloom_server.coordinator.scoring.files import frame_of
from sparkloom_server.coordinator.scoring.keys import spark_columns
from sparkloom_server.coordinator.scoring.output import Output
from sparkloom_server.coordinator.scoring.table import opened_table
from sparkloom_server.coordinator.spark.stages import Stages
from sparkloom_server.coordinator.tenancy.identity import Caller
from sparkloom_server.coordinator.tenancy.job_parts import Scoring
from sparkloom_server.inference.scored_files import split_files
from sparkloom_server.inference.scoring import as_parquet
from sparkloom_server.store.store import Store


class Destination(ABC):
    def __init__(self, step: Step[Scoring], store: Store) -> None:
        self._step = step
        # Where workers write the pieces.
        self.output = Output(store, step.part.to, step.id)

    def keep(self) -> None:
        """Puts the pieces of the last commit in their places. It may be repeated after a crash."""
        self.output.keep(self._step.part.moving, in_view=False)

    def check(self) -> None:
        """Raises if the output is no longer as the job left it."""
        if not self.output.has_just(self._step.part.done, self._step.part.unwritten):
            raise self.output.changed()

    @abstractmethod
    def finish(self, stages: Stages, schema: pa.Schema) -> None:
        """Once all rows are committed. It may be repeated after a crash."""


class FolderDestination(Destination):
    def __init__(self, step: Step[Scoring]) -> None:
        super().__init__(step, Store(step.part.uri))

    def keep(self) -> None:
        part = self._step.part
        # Held until then, a job that fails for its rows leaves the folder as it was.
        if part.has_predictions and part.max_failed is None and not (part.with_failures or part.shows_at_end):
            self._open()
        self.output.keep(part.moving, in_view=self._step.part.claimed)
        if self._step.part.claimed:
            self.output.show_held()

    def check(self) -> None:
        part, output = self._step.part, self.output
        is_whole = output.has_just(part.done, part.unwritten)
        # A job that was killed at its very end has given up its claim.
        if (part.claimed or part.incremental) and not (is_whole and part.committed == part.counts["rows"]):
            output.require_claim()
        if not is_whole or (part.claimed and not part.incremental and output.shows_others()):
            raise output.changed()

    def finish(self, stages: Stages, schema: pa.Schema) -> None:
        part, output = self._step.part, self.output
        if part.with_failures and part.counts["rows"]:
            self._set_aside_failed_rows(stages)
        with self._step.job.unless_cancelled():
            if part.has_predictions or not part.incremental:
                self._open()
            output.show_held()
            self.check()
            output.discard_drafts(held_too=True)
            output.mark_whole(as_parquet(schema.empty_table()).to_pybytes())
            output.give_up_claim()

    def _open(self) -> None:
        part, output = self._step.part, self.output
        if part.claimed:
            return
        if part.incremental:
            output.require_claim()
            output.mark_partial()
        else:
            if not part.overwrite:
                output.require_empty()
            output.claim()
            if part.overwrite:
                output.clear()
            output.require_empty()
        self._step.update(claimed=True)

    def _set_aside_failed_rows(self, stages: Stages) -> None:
        """Before their keys come again."""
        step, output, names = self._step, self.output, self._step.part.with_failures
        output.require_claim()
        tasks = min(len(names), step.part.workers)
        calls = [partial(split_files, output.store, names[n::tasks], output.drafts) for n in range(tasks)]
        results = stages.run(calls, dict[str, tuple[str, str]])
        with step.job.unless_cancelled():
            for name, drafts in (each for result in results for each in result.items()):
                output.set_aside(name, *drafts)
            note = f"The failed rows that {step.part.to} held were moved to its hidden folder _failed."
            step.update(with_failures=[], notes=[note])


class TableDestination(Destination):
    """The pieces wait beside the snapshot, and go in with one write, which most formats make atomic."""

    def __init__(self, step: Step[Scoring]) -> None:
        super().__init__(step, step.store.within(f"{step.snapshot.folder}/scored"))

    def finish(self, stages: Stages, schema: pa.Schema) -> None:
        step, part, job = self._step, self._step.part, self._step.job
        if not (part.has_predictions or part.overwrite):
            return
        self.check()
        with job.unless_cancelled():
            step.update(claimed=True)
        job.activity = f"writing to {part.to}"
        with opened_table(step.services, Caller(job.record.owner, "", job.record.person), part.to) as table:
            # It may have been dropped or forgotten since. The next job adds the rows that it lost.
            if not table.exists():
                table.create(spark_columns(schema))
            rows = frame_of(table.session, self.output.store, self.output.held(), schema, part.workers)
            table.write(
                rows, part.committed - part.counts["failed_rows"], job.cancelled, overwrite=part.overwrite
            )
