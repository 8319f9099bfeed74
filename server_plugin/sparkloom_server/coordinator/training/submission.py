"""From a Train message to a training step that is ready to be queued."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import msgspec
import pyarrow as pa

from sparkloom_protos.errors import DataError, NotFoundError, PlanError
from sparkloom_protos.v1.training_pb2 import MemoryPlan, ModelOptions, Train
from sparkloom_server.coordinator.jobs.kind import Kind, Services, Submission
from sparkloom_server.coordinator.labels.label_set import choose_labels
from sparkloom_server.coordinator.memory import fitting
from sparkloom_server.coordinator.memory.room import Surveyor
from sparkloom_server.coordinator.tenancy import policy
from sparkloom_server.coordinator.tenancy.access import Access
from sparkloom_server.coordinator.tenancy.job_parts import Part, Snapshot, Training
from sparkloom_server.coordinator.tenancy.job_records import TrainingJob
from sparkloom_server.coordinator.tenancy.namespace import SNAPSHOTS, Namespace
from sparkloom_server.coordinator.training import planning
from sparkloom_server.coordinator.training.memory_planning import Forecast
from sparkloom_server.coordinator.training.runner import TrainingStep
from sparkloom_server.coordinator.training.splitting import with_seen_rows
from sparkloom_server.tasks.base import TrainableTask, trainable
from sparkloom_server.tasks.heads.kinds import REGRESSION
from sparkloom_server.tasks.labels import Labels
from sparkloom_server.tasks.model_spec import ModelSpec
from sparkloom_server.tasks.registry import embedder_of, kind_of, task_class
from sparkloom_server.tasks.saved_task import SavedTask, inheriting, read_saved
from sparkloom_server.training.profile import profile_job


class TrainingKind(Kind):
    command, record, steps = "train", TrainingJob, {Training: TrainingStep}

    def __init__(self, services: Services) -> None:
        super().__init__(services)
        self._surveyor = Surveyor(services.config, services.cluster, services.launcher)

    def asks_for(self, plan: Train) -> tuple[int, int]:
        return plan.options.workers, plan.options.shards

    def submit(self, submission: Submission, plan: Train) -> list[Part]:
        access, namespace = submission.access, submission.access.namespace
        snapshot = _earlier_snapshot(namespace, plan)
        planning.check_options(plan.options, self.services.cluster, validates=_validates(plan, snapshot))
        forecast = self._forecast(access, plan)
        room = self._surveyor.room(namespace, ask=forecast.is_large)
        forecast.require_room(room)
        description, model_spec, base_labels = self._model(access, plan)
        task = trainable(model_spec.plan(namespace.store))
        policy.check_model_config(self.services.config.for_tenant(access.tenant), task.folder.config)
        if plan.model_options.HasField("teacher"):
            _check_student(task)
        part = Training(
            id=submission.id,
            name=plan.name or f"model-{submission.id[:8]}",
            base_model=description,
            model_spec=model_spec,
            options=plan.options,
        )

        def accept(schemas: list[pa.Schema]) -> None:
            submission.notes.extend(task.settle(schemas[0]))
            planning.check_metric_for(plan.options, None if plan.hooks.HasField("metrics_fn") else task)
            for schema in schemas[1:]:
                task.settle(schema)
            submission.announce(part)

        if snapshot:
            if snapshot.columns != task.training_columns():
                raise PlanError("The earlier job's data has other columns than this task reads.")
            accept([snapshot.arrow_schema])
        else:
            folder = namespace.new_folder(SNAPSHOTS)
            try:
                snapshot = self.services.snapshots.take(submission.caller, plan, task, folder, accept)
            except BaseException:
                namespace.store.delete_folder(folder)
                raise
        ready = self._ready(
            submission, plan, part, task, base_labels, snapshot, partial(forecast.has_room, room)
        )
        return [with_seen_rows(ready, access, plan, snapshot)]

    def dry_run(self, access: Access, plan: Train) -> MemoryPlan:
        planning.check_options(plan.options, self.services.cluster, validates=True)
        forecast = self._forecast(access, plan)
        room, settings = self._surveyor.room(access.namespace, ask=True), forecast.settings()
        chosen = fitting.fit(forecast.demand, settings, room)
        return fitting.describe(
            chosen, [] if chosen.fits else fitting.remedies(forecast.demand, settings, room)
        )

    def _forecast(self, access: Access, plan: Train) -> Forecast:
        policy.check_model_options(plan.model_options)
        if task_class(kind_of(plan.task)).has_base_model and plan.model.WhichOneof("kind") is None:
            raise PlanError("The plan names no model. Pass a hub id, or a handle from loom.model().")
        planning.check_model_changes(plan)
        outline = self.services.sources.outline(
            access, plan.model, weights=not plan.model_options.from_scratch
        )
        return Forecast(ModelSpec(plan.task, {}, None, plan.model_options, plan.hooks), outline, plan.options)

    def _model(self, access: Access, plan: Train) -> tuple[str, ModelSpec, Labels | None]:
        """The base model's description, the model to train, and the labels that the base was saved with."""
        base = self.services.sources.for_training(access, plan.model, plan.model_options)
        options = ModelOptions()
        options.CopyFrom(plan.model_options)
        if options.tokenizer.HasField("hub"):
            options.tokenizer.hub.ClearField("token")
        model_spec = ModelSpec(plan.task, base.files, None, options, plan.hooks, base.trust_remote_code)
        if options.from_scratch:
            return base.description, model_spec, None
        earlier: ModelSpec | SavedTask = (
            access.model(plan.model.stored)[1].model_spec
            if plan.model.HasField("stored")
            else read_saved(model_spec.folder(access.namespace.store))
        )
        # A student's labels are its probe's, and not those of a head that its encoder may still have.
        labels = None if embedder_of(earlier.task) else earlier.labels
        return base.description, replace(model_spec, task=inheriting(plan.task, earlier.task)), labels

    def _ready(
        self,
        submission: Submission,
        plan: Train,
        part: Training,
        task: TrainableTask[Any],
        base_labels: Labels | None,
        snapshot: Snapshot,
        has_room: Callable[[int], bool],
    ) -> Training:
        options, cluster = plan.options, self.services.cluster
        chosen = choose_labels(task, base_labels, snapshot, getattr(plan.task, kind_of(plan.task)))
        # The labels may have turned out to be classes.
        planning.check_metric_for(options, None if plan.hooks.HasField("metrics_fn") else task)
        submission.notes.extend(chosen.notes)
        rows = snapshot.training.rows
        held_out = min(int(rows * options.validation_fraction + 0.5), rows - 1)
        if options.validation_fraction and rows == 1:
            raise DataError("One row cannot be split into training and validation data. Add rows.")
        quota = self.services.config.for_tenant(submission.access.tenant).max_workers
        workers = planning.choose_workers(options, cluster, rows - held_out, has_room, quota)
        profile = profile_job(replace(part.model_spec, labels=chosen.labels))
        gang = planning.gang_is_possible(options, cluster, workers)
        estimate = planning.resolve(options, workers, rows - held_out, gang, profile=profile)
        if snapshot.skipped_rows:
            submission.notes.append(
                f"Skipped {snapshot.skipped_rows:,} row(s) with a null in a needed column."
            )
        every_row = rows + (snapshot.validation.rows if snapshot.validation else 0) + snapshot.skipped_rows
        return msgspec.structs.replace(
            part,
            model_spec=replace(
                part.model_spec,
                task=part.model_spec.settled_by(task),
                labels=chosen.labels,
                head_start=chosen.head_start,
            ),
            workers=workers,
            profile=profile,
            snapshot=snapshot,
            counts={"rows": every_row, "skipped_rows": snapshot.skipped_rows},
            label_warnings=chosen.warnings,
            warnings=estimate.warnings,
        )


def _check_student(task: TrainableTask[Any]) -> None:
    if not task.learns_from_teacher:
        raise PlanError("Only TextClassification and ImageClassification learn from a teacher.")
    if task.spec.class_weights or task.spec.problem_type == REGRESSION:
        raise PlanError(
            "A teacher gives the probabilities of classes. Leave out class_weights and regression."
        )


def _earlier_snapshot(namespace: Namespace, plan: Train) -> Snapshot | None:
    if not plan.HasField("data_of_job"):
        return None
    record = namespace.jobs.get(plan.data_of_job)
    earlier = next(iter(record.parts_of(Training)), None) if record else None
    if earlier is None or earlier.snapshot is None:
        raise NotFoundError(f"There is no job {plan.data_of_job!r} whose data is still kept.")
    if earlier.model_spec.options.teacher != plan.model_options.teacher:
        raise PlanError("Jobs that share one copy of the data must have the same teacher.")
    return earlier.snapshot


def _validates(plan: Train, earlier: Snapshot | None) -> bool:
    table = earlier.validation if earlier else plan.HasField("validation")
    if table and plan.options.validation_fraction:
        raise PlanError("validation is a fraction or a table, not both.")
    return bool(table or plan.options.validation_fraction)
