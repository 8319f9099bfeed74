"""The batch, learning-rate scaling and strategy that keep several workers as good as one."""

from __future__ import annotations

import math

from sparkloom_protos.v1.training_pb2 import AllReduce, DiLoCo, FedAvg, Strategy, TrainingOptions
from sparkloom_server.training.schedule import Schedule
from sparkloom_server.training.strategies import strategy_for

_ONE_WORKERS_BATCH = 32
_SMALLEST_BATCH = 4
_LOCAL_STEPS = 8


def fill_batch(settings: TrainingOptions, *, gang: bool, scale_lr: bool) -> None:
    if not settings.batch_size:
        settings.batch_size = max(_SMALLEST_BATCH, _ONE_WORKERS_BATCH // settings.workers)
    if not settings.lr_scaling:
        settings.lr_scaling = "none"


def choose(schedule: Schedule, *, gang: bool) -> Strategy:
    workers = schedule.settings.workers
    if gang:
        return Strategy(allreduce=AllReduce())
    if workers == 1:
        return Strategy(fedavg=FedAvg(sync_every=0, compression="none"))
    momentum = 1 - 1 / math.sqrt(workers)
    return Strategy(
        diloco=DiLoCo(sync_every=_LOCAL_STEPS, outer_lr=1, outer_momentum=momentum, compression="none")
    )


def describe(settings: TrainingOptions) -> str:
    name = strategy_for(settings.strategy).spec.DESCRIPTOR.name
    return f"Chose {name} for {settings.workers} worker(s) with a batch of {settings.batch_size} each."


def warnings(given: TrainingOptions, schedule: Schedule) -> list[str]:
    return []
