"""The batch, learning-rate scaling and strategy that keep several workers as good as one.

What costs accuracy is taking fewer optimizer steps, so workers share one worker's batch unless steps are
plentiful. docs/defaults.md states the rule, and docs/benchmarks.md measures it.
"""

from __future__ import annotations

import math

from sparkloom_protos.v1.training_pb2 import AllReduce, DiLoCo, FedAvg, Strategy, TrainingOptions
from sparkloom_server.coordinator.training import round_choice
from sparkloom_server.coordinator.training.defaults import ENOUGH_STEPS, FULL_BATCH
from sparkloom_server.training.profile import JobProfile
from sparkloom_server.training.schedule import Schedule
from sparkloom_server.training.strategies import strategy_for

_PLENTY_OF_STEPS = 2000
# Past a gigabyte of gradients, sending them at every step outweighs the step on most networks.
_LARGE_MODEL_VALUES = 250_000_000


def workers_batch(settings: TrainingOptions, examples: int, alone: int, profile: JobProfile) -> int:
    """`alone` is the batch that a single worker would get."""
    passes = settings.workers * settings.gradient_accumulation_steps
    if not settings.max_steps and settings.epochs * examples / (FULL_BATCH * passes) >= _PLENTY_OF_STEPS:
        return FULL_BATCH
    if profile.in_batch_negatives:
        # No pair may have fewer negatives than on one worker.
        return math.ceil(alone / settings.workers) if profile.shares_negatives else alone
    return max(1, alone // settings.workers)


def choose(schedule: Schedule, *, gang: bool, trained_values: int = 0) -> Strategy:
    workers, steps = schedule.settings.workers, schedule.total_steps
    if gang and (workers == 1 or trained_values < _LARGE_MODEL_VALUES or steps < _PLENTY_OF_STEPS):
        return Strategy(allreduce=AllReduce())
    return Strategy(fedavg=FedAvg()) if workers == 1 else Strategy(diloco=DiLoCo())


def complete(schedule: Schedule, given: TrainingOptions, profile: JobProfile, *, borrows: bool) -> list[str]:
    """Sets what goes with the strategy, whoever named it, unless the user has. Returns the reasons."""
    settings = schedule.settings
    if settings.strategy.HasField("allreduce"):
        full_batches = settings.batch_size >= FULL_BATCH and not given.global_batch_size
        if settings.workers > 1 and full_batches and not given.lr_scaling:
            settings.lr_scaling = "sqrt"
        notes, why = [], "a larger global batch leaves fewer steps, with less noise"
    else:
        notes = round_choice.choose(schedule, given, profile, borrows=borrows)
        why = "each worker has few pairs, and the job has few rounds"
    if settings.lr_scaling == "sqrt" and not given.lr_scaling:
        notes.append(f"Chose to multiply the learning rate by the square root of {settings.workers}: {why}.")
    return notes


def describe(settings: TrainingOptions) -> str:
    if settings.workers == 1:
        return f"Training on one worker, with a batch of {settings.batch_size}."
    name = strategy_for(settings.strategy).name
    return f"Chose {name} for {settings.workers} workers, with a batch of {settings.batch_size} each."


def warnings(given: TrainingOptions, schedule: Schedule) -> list[str]:
    settings, steps = schedule.settings, schedule.total_steps
    if settings.workers == 1:
        return []
    found = []
    shared_batch = max(1, FULL_BATCH // settings.workers)
    large_batch = settings.global_batch_size >= 2 * max(FULL_BATCH, settings.workers)
    asked_for = given.batch_size or given.global_batch_size or given.gradient_accumulation_steps
    if large_batch and asked_for and steps < ENOUGH_STEPS and not given.max_steps:
        found.append(
            f"A global batch of {settings.global_batch_size} leaves only {steps} optimizer step(s), which "
            f"often gives a worse model than one worker would. Try batch_size={shared_batch}, or more epochs."
        )
    strategy = strategy_for(settings.strategy)
    rounds = strategy.averagings(steps, schedule.steps_per_epoch)
    if rounds < min(round_choice.FEWEST_ROUNDS, steps):
        found.append(
            f"{strategy.name} will average {settings.workers} workers only {rounds} time(s), "
            "which often gives a worse model than one worker would. Leave sync_every out, or try "
            f"sync_every={round_choice.usual_sync_every(steps)}."
        )
    return found
