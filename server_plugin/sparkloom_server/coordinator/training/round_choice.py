"""The length of rounds and the size of their steps, for the strategies whose workers take local steps.

Adam divides a step by the gradient's noise, which is larger in a K-th of the batch, and a weight that only
one worker moves is moved a K-th as far by the mean. So the mean of K workers' changes falls short of one
worker's path over the same examples. Each strategy makes up for that with the same gain: DiLoCo and FedAdam
in their outer step, and FedAvg in the workers' own steps.
"""

from __future__ import annotations

import math
from typing import Any

from sparkloom_protos.v1.training_pb2 import DiLoCo, FedAdam, TrainingOptions
from sparkloom_server.coordinator.training.defaults import FULL_BATCH
from sparkloom_server.training.profile import JobProfile
from sparkloom_server.training.schedule import Schedule
from sparkloom_server.training.strategies import strategy_for

FEWEST_ROUNDS = 20
_LOCAL_STEPS = 8
# The shortfall is K to this power. Too high a gain acts as too high a learning rate, and costs far more.
_EXPONENT, _DENSE_EXPONENT = 0.75, 0.25
# Early on the workers agree, and nothing falls short. A gain then overshoots, which takes time to mend.
_ROUNDS_PER_GAIN = 25
_WARM_UP_STEPS_PER_GAIN = 20
# Workers drift apart with a round's steps, and with the square of what their learning rate is multiplied by.
_MOST_DRIFT = 100
_HIGHEST_LR_FACTOR = 5
# The paper's.
_FEDADAM_BETA_2, _FEDADAM_TAU = 0.99, 1e-3


def usual_sync_every(steps: int) -> int:
    return max(1, min(_LOCAL_STEPS, steps // FEWEST_ROUNDS))


def choose(schedule: Schedule, given: TrainingOptions, profile: JobProfile, *, borrows: bool) -> list[str]:
    """Fills in the schedule's settings, and returns the reasons. If `borrows`, workers borrow negatives."""
    settings = schedule.settings
    strategy, workers = settings.strategy, settings.workers
    spec = strategy_for(strategy).spec
    left_out = [field.name for field in spec.DESCRIPTOR.fields if field not in dict(spec.ListFields())]
    spec.compression = spec.compression or "none"
    if "sync_every" in left_out:
        has_nothing_to_do = workers == 1 and strategy.HasField("fedavg")
        spec.sync_every = 0 if has_nothing_to_do else usual_sync_every(schedule.total_steps)
    like_adam = not (settings.optimizer.HasField("sgd") or profile.own_optimizer)
    may_scale = like_adam and not given.lr_scaling
    # Pairs fall short from the first step on, so the rate makes up for what a short job's gain leaves open.
    few_rounds = _gain(schedule, profile) < math.sqrt(workers) and schedule.round_end(0) <= _LOCAL_STEPS
    if borrows and may_scale and few_rounds and {"outer_lr", "lr_factor"} & set(left_out):
        settings.lr_scaling = "sqrt"

    gain = _gain(schedule, profile)
    if strategy.HasField("diloco"):
        _fit_diloco(strategy.diloco, gain)
    elif strategy.HasField("fedadam"):
        _fit_fedadam(strategy.fedadam, gain, _usual_change(schedule) if like_adam else _FEDADAM_TAU)
    else:
        _fit_fedavg(schedule, given, gain if may_scale else 1)
    return _notes(schedule, left_out) + _move_momentum_outside(settings, given, profile)


def _gain(schedule: Schedule, profile: JobProfile) -> float:
    settings = schedule.settings
    # With one class or pair an example, few workers move each weight. With a loss on each token, all do.
    is_sparse = profile.in_batch_negatives or (profile.classes and not profile.tags_tokens)
    # Full batches leave a K-th of the steps, for which AllReduce too adds a root of K.
    exponent = _EXPONENT if is_sparse or settings.batch_size >= FULL_BATCH else _DENSE_EXPONENT
    shortfall: float = settings.workers**exponent / schedule.lr_scale
    rounds = math.ceil(schedule.total_steps / max(_LOCAL_STEPS, schedule.round_end(0)))
    return max(1, min(shortfall, rounds / _ROUNDS_PER_GAIN))


def _fit_fedavg(schedule: Schedule, given: TrainingOptions, gain: float) -> None:
    settings, spec = schedule.settings, schedule.settings.strategy.fedavg
    has_rounds = given.strategy.fedavg.HasField("sync_every")
    has_warm_up = given.HasField("warmup_steps") or not settings.warmup_steps
    if not spec.lr_factor:
        limits: list[float] = [_HIGHEST_LR_FACTOR]
        limits += [math.sqrt(_MOST_DRIFT / schedule.round_end(0))] * has_rounds
        limits += [schedule.warmup_steps / _WARM_UP_STEPS_PER_GAIN] * has_warm_up
        spec.lr_factor = _rounded(max(1, min(gain, min(limits) / schedule.lr_scale)))
    scale = min(max(1, schedule.lr_scale), _HIGHEST_LR_FACTOR)
    if not has_rounds:
        spec.sync_every = min(spec.sync_every, int(_MOST_DRIFT / scale**2))
    if not has_warm_up:
        # The rate then rises no faster than one worker's. A steeper start can wreck the pretrained weights.
        settings.warmup_steps = _rounded(settings.warmup_steps * scale)


def _fit_diloco(spec: DiLoCo, gain: float) -> None:
    """Momentum lengthens a step by 1 / (1 - momentum)."""
    if not spec.HasField("outer_momentum"):
        spec.outer_lr = spec.outer_lr or 1
        spec.outer_momentum = max(0, round(1 - spec.outer_lr / gain, 3))
    spec.outer_lr = spec.outer_lr or _rounded(min(1, gain * (1 - spec.outer_momentum)))


def _fit_fedadam(spec: FedAdam, gain: float, change: float) -> None:
    """With a tau far below the usual `change`, every round would move as far, whatever the schedule says."""
    if not spec.betas:
        spec.betas.extend([round(1 - 1 / gain, 3), _FEDADAM_BETA_2])
    spec.tau = spec.tau or _rounded(spec.outer_lr / (2 * gain) if spec.outer_lr else change)
    # Adam divides by tau plus the root of the second moment, which starts at tau.
    spec.outer_lr = spec.outer_lr or _rounded(gain * (spec.tau + max(spec.tau, change)))


def _usual_change(schedule: Schedule) -> float:
    """How far a round's mean moves a weight whose gradient is mostly noise."""
    settings = schedule.settings
    lr: float = getattr(settings.optimizer, settings.optimizer.WhichOneof("kind")).lr
    return lr * schedule.lr_scale * math.sqrt(schedule.round_end(0) / settings.workers)


def _move_momentum_outside(
    settings: TrainingOptions, given: TrainingOptions, profile: JobProfile
) -> list[str]:
    kind, strategy = settings.optimizer.WhichOneof("kind"), settings.strategy
    has_outer_momentum = strategy.diloco.outer_momentum or any(strategy.fedadam.betas[:1])
    is_adam = kind in ("adam", "adamw") and not profile.own_optimizer
    if not (has_outer_momentum and is_adam) or getattr(given.optimizer, kind).betas:
        return []
    getattr(settings.optimizer, kind).betas[0] = 0.0
    return ["Chose a first beta of 0 for the workers' Adam: momentum inside momentum overshoots."]


def _notes(schedule: Schedule, left_out: list[str]) -> list[str]:
    workers, spec = schedule.settings.workers, strategy_for(schedule.settings.strategy).spec
    notes = []
    if "sync_every" in left_out and spec.sync_every:
        why = (
            "in longer rounds, the workers would drift apart"
            if workers > 1
            else "the outer step needs rounds"
        )
        notes.append(f"Chose sync_every={spec.sync_every}: {why}.")
    names = [name for name in left_out if name not in ("sync_every", "compression")]
    if names and (workers > 1 or names != ["lr_factor"]):
        values = ", ".join(f"{name}={_shown(getattr(spec, name))}" for name in names)
        why = (
            f"the mean of {workers} workers' changes is shorter than one worker's, and a job can make up "
            "for more of that the more rounds it has"
            if workers > 1
            else "one worker's change needs no lengthening"
        )
        notes.append(f"Chose {values}: {why}.")
    return notes


def _rounded(value: float) -> float:
    return float(f"{value:.2e}")


def _shown(value: Any) -> str:
    return f"{value:g}" if isinstance(value, float) else str(tuple(value))
