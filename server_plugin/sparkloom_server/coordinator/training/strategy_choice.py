"""The batch, learning-rate scaling and strategy that keep several workers as good as one.

What costs accuracy is taking fewer optimizer steps, so workers share one worker's batch unless steps are
plentiful. docs/defaults.md states the rule, and docs/benchmarks.md measures it.
"""

from __future__ import annotations

import math

from sparkloom_protos.v1.training_pb2 import AllReduce, DiLoCo, FedAvg, Strategy, TrainingOptions
from sparkloom_server.coordinator.training.defaults import ENOUGH_STEPS, FULL_BATCH
from sparkloom_server.training.profile import JobProfile
from sparkloom_server.training.schedule import Schedule
from sparkloom_server.training.strategies import strategy_for

_PLENTY_OF_STEPS = 2000
_FEW_ROUNDS = 20
_LOCAL_STEPS = 8
_ROUNDS_PER_GAIN = 25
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
    if workers == 1:
        return Strategy(fedavg=FedAvg(sync_every=0, compression="none"))
    # The mean of K changes is shorter than one worker's path over the same examples, and momentum
    # lengthens it by 1 / (1 - momentum). It also overshoots, which a short job has no time to mend.
    gain = min(workers**0.75, max(1, math.ceil(steps / _LOCAL_STEPS) / _ROUNDS_PER_GAIN))
    momentum = round(1 - 1 / gain, 3)
    return Strategy(
        diloco=DiLoCo(sync_every=_LOCAL_STEPS, outer_lr=1, outer_momentum=momentum, compression="none")
    )


def fit_to_choice(settings: TrainingOptions, given: TrainingOptions, *, borrows_negatives: bool) -> None:
    """Sets what goes with the strategy that `choose` gave, unless the user has."""
    if borrows_negatives and settings.strategy.HasField("diloco") and not given.lr_scaling:
        _make_up_for_few_rounds(settings)
    full_batches = settings.batch_size >= FULL_BATCH and not given.global_batch_size
    if (
        settings.strategy.HasField("allreduce")
        and settings.workers > 1
        and full_batches
        and not given.lr_scaling
    ):
        settings.lr_scaling = "sqrt"
    kind = settings.optimizer.WhichOneof("kind")
    if (
        settings.strategy.diloco.outer_momentum
        and kind in ("adam", "adamw")
        and not getattr(given.optimizer, kind).betas
    ):
        # Momentum inside momentum overshoots.
        getattr(settings.optimizer, kind).betas[0] = 0.0


def _make_up_for_few_rounds(settings: TrainingOptions) -> None:
    """Adam's steps on a K-th of the pairs gain a root of K less, which a short job's momentum leaves open."""
    diloco, workers = settings.strategy.diloco, settings.workers
    gain = 1 / (1 - diloco.outer_momentum)
    if gain < math.sqrt(workers) and not settings.optimizer.HasField("sgd"):
        settings.lr_scaling = "sqrt"
        diloco.outer_momentum = round(1 - 1 / min(gain, workers**0.25), 3)


def describe(settings: TrainingOptions) -> str:
    strategy = strategy_for(settings.strategy)
    if settings.workers == 1:
        return f"Training on one worker, with a batch of {settings.batch_size}."
    interval = f" every {strategy.sync_every} steps" if strategy.sync_every else ""
    scaling = {"sqrt": "the square root of ", "linear": ""}.get(settings.lr_scaling)
    return (
        f"Chose {strategy.name}{interval} for {settings.workers} workers, with a batch of "
        f"{settings.batch_size} each"
        + ("." if scaling is None else f", and lr multiplied by {scaling}{settings.workers}.")
    )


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
    if given.HasField("strategy") and rounds < min(_FEW_ROUNDS, steps):
        found.append(
            f"{strategy.name} will average {settings.workers} workers only {rounds} time(s), "
            "which often gives a worse model than one worker would. Leave strategy out, or try "
            f"sl.DiLoCo(sync_every={max(1, min(_LOCAL_STEPS, steps // _FEW_ROUNDS))})."
        )
    return found
