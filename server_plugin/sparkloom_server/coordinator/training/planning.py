"""Filling in what the user left out of a plan. A value that the user gave is never changed."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from google.protobuf.message import Message

from sparkloom_protos.errors import PlanError
from sparkloom_protos.rules import greater_is_better
from sparkloom_protos.v1.training_pb2 import Train, TrainingOptions
from sparkloom_server.coordinator.spark.cluster import Cluster
from sparkloom_server.coordinator.training import defaults, strategy_choice
from sparkloom_server.models.precision import Precision
from sparkloom_server.tasks.base import TrainableTask
from sparkloom_server.tasks.registry import kind_of, task_class
from sparkloom_server.training.objectives import ENOUGH_EXAMPLES
from sparkloom_server.training.optimizers import check_optimizer, optimizer_defaults
from sparkloom_server.training.profile import JobProfile
from sparkloom_server.training.rounds import check_metric
from sparkloom_server.training.schedule import Schedule
from sparkloom_server.training.strategies import strategy_for

_DEFAULTS: dict[str, Any] = {
    "gradient_accumulation_steps": 1,
    "seed": 0,
    "precision": "auto",
    "exchange": "auto",
    "warmup_steps": 0,
    "lr_scheduler_type": "linear",
    "lr_scaling": "none",
    "max_grad_norm": 1.0,
    "shuffle": True,
    "reshuffle": True,
    "save_total_limit": 2,
}
_PLAIN = JobProfile()
_EPOCHS_BESIDE_MAX_STEPS = 3
_MOST_CHOSEN_WORKERS = 8
_ROWS_PER_CHOSEN_WORKER = 1000
_WARM_UP_SHARE = 0.1
_NEED_VALIDATION = (
    "eval_steps",
    "early_stopping_patience",
    "metric_for_best_model",
    "load_best_model_at_end",
)


@dataclass(frozen=True)
class Resolved:
    settings: TrainingOptions
    notes: list[str]
    # Those of the notes that depend on whether the workers run as a gang.
    strategy_notes: list[str]
    warnings: list[str]
    # Whether replicas split one process's batches between them.
    interleaved: bool


def check_options(options: TrainingOptions, cluster: Cluster, *, validates: bool) -> None:
    if options.batch_size and options.global_batch_size:
        raise PlanError("Give batch_size, which is per worker, or global_batch_size, not both.")
    for name in _NEED_VALIDATION:
        if getattr(options, name) and not validates:
            raise PlanError(f"{name} needs validation data. Pass validation=0.1, or a table.")
    check_optimizer(options.optimizer)
    if options.warmup_steps and options.lr_scheduler_type == "constant":
        raise PlanError('The constant schedule has no warm-up. Use lr_scheduler_type="constant_with_warmup".')
    if _strategy_needs_gang(options) and options.exchange == "waves":
        name = strategy_for(options.strategy).name
        raise PlanError(f"{name} exchanges at every step, which needs a gang. Use DiLoCo with waves.")
    if options.shards > 1:
        _check_shards(options, cluster)
    if not options.workers:
        return
    _require_even_batches(options, options.workers)
    if only_in_gang(options) and (reason := cluster.why_no_gang(options.workers)):
        remedy = "leave strategy out" if _strategy_needs_gang(options) else 'use exchange="waves"'
        raise PlanError(f"Too few slots: {reason}. Use fewer workers, or {remedy}.")


def _check_shards(options: TrainingOptions, cluster: Cluster) -> None:
    if options.exchange == "waves":
        raise PlanError('Shards must run together, which exchange="waves" rules out. Leave one out.')
    if options.optimizer.HasField("adafactor"):
        raise PlanError("Adafactor needs each matrix whole, so it does not work with shards. Use AdamW.")
    if reason := cluster.why_no_gang((options.workers or 1) * options.shards):
        raise PlanError(
            f"Shards must run together, each in a slot, but {reason}. Use fewer workers or shards, or lora= "
            "to need less memory."
        )


def check_model_changes(plan: Train) -> None:
    options, changes = plan.options, plan.model_options
    if changes.from_scratch and changes.HasField("lora"):
        raise PlanError("LoRA adapts trained weights, and from_scratch has none. Leave one out.")
    if Precision.named(options.precision).bits and not changes.HasField("lora"):
        raise PlanError(
            f'Weights in precision="{options.precision}" cannot be trained. Add lora=sl.LoRA(), which trains '
            "an adapter on top of them."
        )
    if options.shards > 1 and not task_class(kind_of(plan.task)).has_base_model:
        raise PlanError("model_fn builds its module whole, so a CustomTask does not work with shards.")
    if options.shards > 1 and plan.hooks.HasField("optimizer_fn"):
        raise PlanError(
            "optimizer_fn expects whole weights, so it does not work with shards. Use optimizer=."
        )


def only_in_gang(options: TrainingOptions) -> bool:
    return options.exchange == "gang" or options.shards > 1 or _strategy_needs_gang(options)


def _strategy_needs_gang(options: TrainingOptions) -> bool:
    return options.HasField("strategy") and strategy_for(options.strategy).needs_gang


def check_metric_for(options: TrainingOptions, task: TrainableTask[Any] | None) -> None:
    names = task.metric_names() if task else None
    if options.metric_for_best_model and names is not None:
        check_metric(options.metric_for_best_model, ("loss", *names))


def choose_workers(
    options: TrainingOptions, cluster: Cluster, rows: int, has_room: Callable[[int], bool], quota: int
) -> int:
    """`quota` is the most slots that the tenant may hold, or 0."""
    if options.workers:
        return options.workers
    most = min(_MOST_CHOSEN_WORKERS, rows // _ROWS_PER_CHOSEN_WORKER)
    if not cluster.dynamic_allocation:
        most = min(most, cluster.settled_slots(min(most, 2)) // (options.shards or 1))
    elif only_in_gang(options):
        most = 1
    if quota:
        most = min(most, quota // (options.shards or 1))
    per_pass = options.global_batch_size // (options.gradient_accumulation_steps or 1)
    workers = max(
        (count for count in range(1, most + 1) if per_pass % count == 0 and has_room(count)), default=1
    )
    _require_even_batches(options, workers)
    return workers


def gang_is_possible(options: TrainingOptions, cluster: Cluster, workers: int) -> bool:
    return options.exchange != "waves" and cluster.why_no_gang(workers) is None


def resolve(
    options: TrainingOptions,
    workers: int,
    examples: int,
    gang: bool,
    trained_values: int = 0,
    profile: JobProfile = _PLAIN,
) -> Resolved:
    settings = TrainingOptions(workers=workers)
    settings.MergeFrom(options)
    # Rows that share their longest negative would fill the same batch in every epoch, and meet few others.
    _fill(settings, _DEFAULTS | {"group_by_length": not profile.hard_negatives})
    passes = workers * settings.gradient_accumulation_steps
    if settings.global_batch_size:
        settings.batch_size = settings.global_batch_size // passes

    notes = _choose_epochs(settings, profile, examples) + _choose_batch(settings, profile, examples)
    notes += _choose_optimizer(settings, profile)
    settings.global_batch_size = settings.batch_size * passes
    schedule, strategy_notes = Schedule(settings, examples), []
    is_open = not options.HasField("warmup_steps") and options.lr_scheduler_type != "constant"
    # A warm-up begins at a rate of 0, so a job of one step would learn nothing.
    if warms_up := is_open and schedule.total_steps > 1:
        settings.warmup_steps = _WARM_UP_SHARE
    if not settings.HasField("strategy"):
        settings.strategy.CopyFrom(strategy_choice.choose(schedule, gang=gang, trained_values=trained_values))
        strategy_notes.append(strategy_choice.describe(settings))
    # Rounds that the user did not choose are too short to validate each one.
    if not strategy_for(settings.strategy).has_sync_every:
        _fill(settings, {"eval_steps": schedule.steps_per_epoch})
    borrows = profile.shares_negatives and settings.batch_size < ENOUGH_EXAMPLES
    strategy_notes += strategy_choice.complete(schedule, options, profile, borrows=borrows)
    notes += [_note_on_warm_up(settings, options)] * warms_up
    if settings.early_stopping_patience or settings.load_best_model_at_end or settings.metric_for_best_model:
        _fill(settings, {"metric_for_best_model": "loss", "load_best_model_at_end": True})
        _fill(settings, {"greater_is_better": greater_is_better(settings.metric_for_best_model)})

    interleaved = strategy_for(settings.strategy).interleaves_batches or borrows
    warnings = strategy_choice.warnings(options, schedule)
    return Resolved(settings, notes + strategy_notes, strategy_notes, warnings, interleaved)


def _choose_epochs(settings: TrainingOptions, profile: JobProfile, examples: int) -> list[str]:
    if settings.epochs or settings.max_steps:
        _fill(settings, {"epochs": _EPOCHS_BESIDE_MAX_STEPS})
        return []
    settings.epochs, reason = defaults.epochs(profile, examples)
    return [f"Chose {settings.epochs:g} epochs: {reason}."]


def _choose_batch(settings: TrainingOptions, profile: JobProfile, examples: int) -> list[str]:
    if settings.batch_size:
        return []
    alone, reason = defaults.batch(profile, settings, examples)
    settings.batch_size = strategy_choice.workers_batch(settings, examples, alone, profile)
    size, steps = settings.batch_size * settings.workers, Schedule(settings, examples).total_steps
    shared = f" over {settings.workers} workers" if settings.workers > 1 else ""
    return [f"Chose a batch of {size}{shared}, for {steps:,} step(s): {reason}."]


def _note_on_warm_up(settings: TrainingOptions, given: TrainingOptions) -> str:
    share = "a tenth" if settings.warmup_steps == _WARM_UP_SHARE else f"{settings.warmup_steps:.0%}"
    decay = "" if given.lr_scheduler_type else " It then falls to 0, so that the model settles."
    return f"The learning rate rises for {share} of the steps, to spare the starting weights.{decay}"


def _choose_optimizer(settings: TrainingOptions, profile: JobProfile) -> list[str]:
    kind, notes = settings.optimizer.WhichOneof("kind") or "adamw", []
    optimizer = getattr(settings.optimizer, kind)
    # SGD's steps grow with the gradient, of which the weights tell nothing.
    if not optimizer.lr and not profile.own_optimizer and kind != "sgd":
        optimizer.lr, reason = defaults.learning_rate(profile)
        notes = [f"Chose a learning rate of {optimizer.lr:g}: {reason}."]
    _fill(optimizer, optimizer_defaults(kind))
    return notes


def _require_even_batches(options: TrainingOptions, workers: int) -> None:
    passes = workers * (options.gradient_accumulation_steps or 1)
    if options.global_batch_size % passes:
        raise PlanError(
            f"global_batch_size={options.global_batch_size} is not a multiple of workers x "
            f"gradient_accumulation_steps, which is {passes}."
        )


def _fill(message: Message, defaults: dict[str, Any]) -> None:
    given = {field.name for field, _ in message.ListFields()}
    message.MergeFrom(type(message)(**{name: value for name, value in defaults.items() if name not in given}))
