"""Taking a training job from its snapshot to a published model."""

from __future__ import annotations

import json
import time
from dataclasses import replace
from functools import partial
from typing import Any

from sparkloom_protos.errors import (
    CorruptFileError,
    NoRouteError,
    SetupError,
    UnreachableError,
)
from sparkloom_server.coordinator.jobs import planning, strategy_choice
from sparkloom_server.coordinator.jobs.advice import guessing_warning
from sparkloom_server.coordinator.jobs.exchanges import Exchange
from sparkloom_server.coordinator.jobs.preparation import prepare
from sparkloom_server.coordinator.jobs.reports import report_end
from sparkloom_server.coordinator.jobs.runner import Runner
from sparkloom_server.coordinator.spark.stage_view import Stage
from sparkloom_server.coordinator.spark.stages import (
    BarrierRefused,
    Interrupted,
    NotStarted,
    Stages,
)
from sparkloom_server.coordinator.tenancy.namespace import FILES
from sparkloom_server.coordinator.tenancy.records import ModelRecord
from sparkloom_server.models.precision import Precision
from sparkloom_server.tasks.model_spec import ModelSpec
from sparkloom_server.training.export import Written, write_model
from sparkloom_server.training.stored_metrics import stored_metrics, tally_stored
from sparkloom_server.training.strategies import strategy_for


class TrainingRunner(Runner):
    unit = "step"
    # Set once a gang has failed to start; the job then stays with waves.
    _no_gang_because: str | None = None
    _lacked_route = False

    def _is_done(self) -> bool:
        return self._job.namespace.models.get(self._job.record.id) is not None

    def _committed_step(self) -> int:
        checkpoints = self._job.record.checkpoints
        return checkpoints[-1].step if checkpoints else 0

    def _no_longer_needed(self) -> dict[str, Any]:
        return {"checkpoints": [], "prepared": None}

    def _advance(self, stages: Stages) -> None:
        job, config = self._job, self._config
        if job.record.prepared is None:
            prepare(config, self._cluster, job, stages)
        while not self._trained():
            if self._train(stages) and not self._trained():
                return
        self._publish(stages)

    def _trained(self) -> bool:
        job = self._job
        return job.rewind().step == job.run.schedule.total_steps or job.early_stopping().out_of_patience

    def _train(self, stages: Stages) -> bool:
        """Runs one stage. Returns whether the job has been asked to give up its slots."""
        job, options, config = self._job, self._job.record.options, self._config
        exchange = partial(
            Exchange, config, self._cluster, job, stages, partial(self._admission.should_pause, job)
        )
        only_gang = planning.only_in_gang(options)
        reason = "you chose waves" if options.exchange == "waves" else self._no_gang_because
        reason = reason or self._why_no_gang(patient=only_gang or job.record.exchange == "gang")
        if reason and only_gang:
            raise UnreachableError(f"Too few slots: {reason}")
        if reason is None:
            self._use("gang", "Workers will run together and exchange tensors directly.")
            deadline = None if only_gang or job.record.workers == 1 else config.gang_start_seconds
            try:
                return exchange().gang(start_seconds=deadline)
            except NotStarted:
                reason = f"{job.record.workers} slots did not become free within {deadline:g} s"
            except BarrierRefused as refusal:
                reason = f"Spark refuses barrier stages ({refusal})"
            except NoRouteError as error:
                # The first time, an executor may only have been lost at that moment.
                if not self._lacked_route:
                    self._lacked_route = True
                    raise
                reason = f"executors cannot reach each other ({error})"
            if only_gang:
                if options.shards > 1:
                    raise SetupError(f"Shards must run together, but {reason}. Leave shards out.")
                raise SetupError(
                    f"The job's exchange or strategy needs a gang, but {reason}. Leave both to the server."
                )
            self._no_gang_because = reason
        self._use("waves", f"Workers will run in waves and exchange tensors through the store: {reason}.")
        if strategy_for(job.run.settings.strategy).needs_gang:
            self._choose_local_steps()
        return exchange().wave()

    def _why_no_gang(self, *, patient: bool) -> str | None:
        """A lost executor takes a while to be replaced."""
        job, deadline = self._job, time.monotonic() + self._config.gang_start_seconds
        while (obstacle := self._cluster.why_no_gang(job.record.slots)) and patient:
            if time.monotonic() > deadline:
                break
            job.activity = "waiting for executors"
            if job.cancelled.wait(0.2):
                raise Interrupted
        return obstacle

    def _use(self, exchange: str, note: str) -> None:
        if self._job.record.exchange != exchange:
            self._job.note(note)
            self._job.update(exchange=exchange)

    def _choose_local_steps(self) -> None:
        """The server chose AllReduce for a gang that it cannot have after all."""
        job, record = self._job, self._job.record
        resolved = planning.resolve(
            record.options, record.workers, job.run.examples.rows, gang=False, profile=record.profile
        )
        prepared = record.prepared
        # Past the first step, the order of the batches stays, so that no example is skipped or seen twice.
        if prepared and job.rewind().step == 0:
            prepared = replace(prepared, interleaved=resolved.interleaved)
        # What was settled for the job's memory stands. A job of an earlier release names no precision.
        for name in ("precision", "micro_batch_tokens", "gradient_checkpointing"):
            resolved.settings.ClearField(name)
            if job.run.settings.HasField(name):
                setattr(resolved.settings, name, getattr(job.run.settings, name))
        job.update(settings=resolved.settings, prepared=prepared)
        job.note(strategy_choice.describe(resolved.settings))

    def _publish(self, stages: Stages) -> None:
        job, record, early_stopping = self._job, self._job.record, self._job.early_stopping()
        job.activity = "storing the model"
        step = early_stopping.step_to_keep or record.checkpoints[-1].step
        checkpoint = next((each for each in record.checkpoints if each.step == step), record.checkpoints[-1])
        report_end(job, checkpoint)
        if checkpoint.guessing:
            job.warn(guessing_warning(checkpoint.guessing, record.options, job.run))

        def show(stage: Stage) -> None:
            job.activity = stage.activity("storing the model")

        with job.namespace.writing():
            # Clean-up keeps or removes a folder as a whole, so the seen rows last as long as the weights.
            store, folder = job.namespace.store, job.namespace.new_folder(FILES)
            write = partial(write_model, job.run, checkpoint, record.base_model, folder)
            [written] = stages.run([write], Written, watch=show)
            model_spec, notes = record.model_spec.trained(written.files), [written.why_wider]
            validated = next((dict(each.metrics) for each in job.rounds if each.step == checkpoint.step), {})
            metrics = {name: repr(value) for name, value in validated.items()}
            if metrics and not written.as_validated:
                measured = self._validate_stored(stages, model_spec)
                notes.append(_note_on_metrics(job.run.settings.precision, metrics, measured))
                metrics = measured or metrics
            seen_rows = record.prepared.seen_rows if record.prepared else None
            if seen_rows:
                seen_rows = store.put(folder, store.stream(seen_rows))
                store.make_durable(seen_rows.path)
            model = ModelRecord(
                id=record.id,
                name=record.name,
                version=0,
                model_spec=model_spec,
                base_model=record.base_model,
                created_at=time.time(),
                job_id=record.id,
                metrics=metrics,
                provenance=json.dumps({"why_wider": written.why_wider}) if written.why_wider else "",
                seen_rows=seen_rows,
            )
            with job.unless_cancelled():
                job.namespace.publish(model)
        for note in filter(None, notes):
            job.note(note)
        if early_stopping.out_of_patience:
            job.note(
                f"Stopped early at step {record.checkpoints[-1].step}: validation had stopped improving."
            )
        if early_stopping.step_to_keep == checkpoint.step:
            metric = job.run.settings.metric_for_best_model
            job.note(f"Kept the model from step {checkpoint.step}, which had the best {metric}.")

    def _validate_stored(self, stages: Stages, stored: ModelSpec) -> dict[str, str]:
        """Empty if no slot can run the model."""
        job, parts = self._job, self._job.record.slots
        job.activity = "validating the stored model"
        tallies = stages.run([partial(tally_stored, job.run, stored, parts)] * parts, str)
        if not all(tallies):
            return {}
        return stages.run([partial(stored_metrics, stored, tallies)], dict[str, str])[0]

    def _get_over(self, error: CorruptFileError) -> None:
        """Raises the error unless an earlier checkpoint can take the corrupt one's place."""
        job = self._job
        corrupt = [
            each.step
            for each in job.record.checkpoints
            if any(file.path in str(error) for file in each.files())
        ]
        earlier = [each for each in job.record.checkpoints if corrupt and each.step < corrupt[0]]
        if not earlier:
            raise error
        job.note(f"The checkpoint of step {corrupt[0]} is corrupt. Continuing from step {earlier[-1].step}.")
        job.update(checkpoints=earlier)


def _note_on_metrics(precision: str, validated: dict[str, str], stored: dict[str, str]) -> str:
    if not stored:
        return "The stored model does not fit one GPU, so its metrics are those of the job's validation."
    if not Precision.named(precision).bits:
        return ""
    before, after = (float(each["loss"]) for each in (validated, stored))
    return (
        f"The job validated the adapter on a base in {precision}, with a loss of {before:.4g}. The stored "
        f"model has the original base, and a loss of {after:.4g}."
    )
