"""Taking a training job from its snapshot to a published model."""

from __future__ import annotations

import json
import time
from dataclasses import replace
from functools import partial
from typing import Any

from google.protobuf.message import Message

from sparkloom_protos.errors import NoRouteError, SetupError, UnreachableError
from sparkloom_server.coordinator.spark.stage_view import Stage
from sparkloom_server.coordinator.spark.stages import BarrierRefused, Interrupted, NotStarted, Stages
from sparkloom_server.coordinator.tenancy.namespace import FILES
from sparkloom_server.coordinator.tenancy.records import ModelRecord
from sparkloom_server.coordinator.training import planning
from sparkloom_server.coordinator.training.exchanges import Exchange
from sparkloom_server.coordinator.training.preparation import prepare, widening_of
from sparkloom_server.coordinator.training.progress import Progress
from sparkloom_server.coordinator.training.reports import report_end
from sparkloom_server.models.precision import Precision
from sparkloom_server.tasks.model_spec import ModelSpec
from sparkloom_server.training.export import Written, write_model
from sparkloom_server.training.stored_metrics import stored_metrics, tally_stored
from sparkloom_server.training.strategies import strategy_for


class TrainingStep(Progress):
    # Set once a gang has failed to start; the job then stays with waves.
    _no_gang_because: str | None = None
    _lacked_route = False

    @property
    def doing(self) -> str:
        return f"training {self.part.name}"

    def is_done(self) -> bool:
        return self.job.namespace.models.get(self.id) is not None

    def advance(self, stages: Stages) -> None:
        if self.part.prepared is None:
            prepare(self, stages)
        while not self._trained():
            self._train(stages)
            if not self._trained() and self.services.admission.should_pause(self.job):
                return
        self._publish(stages)

    def _trained(self) -> bool:
        return self.rewind().step == self.run.schedule.total_steps or self.early_stopping().out_of_patience

    def _train(self, stages: Stages) -> None:
        """Runs one stage."""
        options, workers, config = self.part.options, self.part.workers, self.services.config
        only_gang = planning.only_in_gang(options)
        reason = "you chose waves" if options.exchange == "waves" else self._no_gang_because
        reason = reason or self._why_no_gang(patient=only_gang or self.part.exchange == "gang")
        if reason and only_gang:
            raise UnreachableError(f"Too few slots: {reason}")
        if reason is None:
            self._use("gang", "Workers will run together and exchange tensors directly.")
            deadline = None if only_gang or workers == 1 else config.gang_start_seconds
            try:
                return Exchange(self, stages).gang(start_seconds=deadline)
            except NotStarted:
                reason = f"{workers} slots did not become free within {deadline:g} s"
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
        if strategy_for(self.run.settings.strategy).needs_gang:
            self._choose_local_steps()
        Exchange(self, stages).wave()

    def _why_no_gang(self, *, patient: bool) -> str | None:
        """A lost executor takes a while to be replaced."""
        job, deadline = self.job, time.monotonic() + self.services.config.gang_start_seconds
        while (obstacle := self.services.cluster.why_no_gang(self.part.slots)) and patient:
            if time.monotonic() > deadline:
                break
            job.activity = "waiting for executors"
            if job.cancelled.wait(0.2):
                raise Interrupted
        return obstacle

    def _use(self, exchange: str, note: str) -> None:
        if self.part.exchange != exchange:
            self.job.note(note)
            self.update(exchange=exchange)

    def _choose_local_steps(self) -> None:
        """The server chose AllReduce for a gang that it cannot have after all."""
        part = self.part
        resolved = planning.resolve(
            part.options, part.workers, self.run.examples.rows, gang=False, profile=part.profile
        )
        prepared = part.prepared
        # Past the first step, the order of the batches stays, so that no example is skipped or seen twice.
        if prepared and self.rewind().step == 0:
            prepared = replace(prepared, interleaved=resolved.interleaved)
        # What was settled for the job's memory stands.
        for name in ("precision", "micro_batch_tokens", "gradient_checkpointing"):
            if self.run.settings.HasField(name):
                setattr(resolved.settings, name, getattr(self.run.settings, name))
        self.update(settings=resolved.settings, prepared=prepared)
        for note in resolved.strategy_notes:
            self.job.note(note)

    def _publish(self, stages: Stages) -> None:
        job, part, early_stopping = self.job, self.part, self.early_stopping()
        job.activity = "storing the model"
        step = early_stopping.step_to_keep or part.checkpoints[-1].step
        checkpoint = next((each for each in part.checkpoints if each.step == step), part.checkpoints[-1])
        report_end(self, checkpoint)

        def show(stage: Stage) -> None:
            job.activity = stage.activity("storing the model")

        with job.namespace.writing():
            # Clean-up keeps or removes a folder as a whole, so the seen rows last as long as the weights.
            store, folder = self.store, job.namespace.new_folder(FILES)
            write = partial(
                write_model, self.run, checkpoint, part.base_model, folder, widening=widening_of(self)
            )
            [written] = stages.run([write], Written, watch=show)
            model_spec, notes = part.model_spec.trained(written.files), [written.why_wider]
            validated = next((dict(each.metrics) for each in self.rounds if each.step == checkpoint.step), {})
            metrics = {name: repr(value) for name, value in validated.items()}
            if metrics and not written.as_validated:
                measured = self._validate_stored(stages, model_spec)
                notes.append(_note_on_metrics(self.run.settings.precision, metrics, measured))
                metrics = measured or metrics
            seen_rows = part.prepared.seen_rows if part.prepared else None
            if seen_rows:
                seen_rows = store.copy(seen_rows, folder)
            model = ModelRecord(
                id=part.id,
                name=part.name,
                version=0,
                model_spec=model_spec,
                base_model=part.base_model,
                created_at=time.time(),
                job_id=job.record.id,
                metrics=metrics,
                provenance=_provenance(self, written.why_wider),
                seen_rows=seen_rows,
            )
            with job.unless_cancelled():
                job.namespace.publish(model)
        for note in filter(None, notes):
            job.note(note)
        if early_stopping.out_of_patience:
            job.note(f"Stopped early at step {part.checkpoints[-1].step}: validation had stopped improving.")
        if early_stopping.step_to_keep == checkpoint.step:
            metric = self.run.settings.metric_for_best_model
            job.note(f"Kept the model from step {checkpoint.step}, which had the best {metric}.")

    def _validate_stored(self, stages: Stages, stored: ModelSpec) -> dict[str, str]:
        """Empty if no slot can run the model."""
        job, parts = self.job, self.part.slots
        job.activity = "validating the stored model"
        tallies = stages.run([partial(tally_stored, self.run, stored, parts)] * parts, str)
        if not all(tallies):
            return {}
        return stages.run([partial(stored_metrics, stored, tallies)], dict[str, str])[0]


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


def _provenance(step: Progress, why_wider: str) -> str:
    """How the model was trained, as JSON. It is kept with the model, since the job may be deleted."""
    part, snapshot = step.part, step.snapshot
    data = {"fingerprint": snapshot.training.fingerprint}
    if snapshot.validation:
        data["validation_fingerprint"] = snapshot.validation.fingerprint
    return json.dumps(
        {
            "data": data | dict(sorted(part.counts.items())),
            "settings": _set_fields(step.run.settings),
            "model_options": _set_fields(part.model_spec.options),
            **({"why_wider": why_wider} if why_wider else {}),
        }
    )


def _set_fields(value: Any) -> Any:
    """Unlike protobuf's own JSON, which writes 64-bit integers as strings."""
    if not isinstance(value, Message):
        return value if isinstance(value, str | int | float) else list(value)
    fields = {
        field.name: _set_fields(item) for field, item in value.ListFields() if not isinstance(item, bytes)
    }
    if value.DESCRIPTOR.name in ("Optimizer", "Strategy"):
        return next(({"name": name, **options} for name, options in fields.items()), {})
    return fields
