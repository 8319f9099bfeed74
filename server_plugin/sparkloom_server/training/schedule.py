"""Which step belongs to which epoch and round, and its learning rate: all from the step alone."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cached_property

import torch

from sparkloom_protos.v1.training_pb2 import TrainingOptions
from sparkloom_server.training.strategies import strategy_for


class Schedule:
    def __init__(self, settings: TrainingOptions, examples: int) -> None:
        self.settings = settings
        examples_per_step = settings.batch_size * settings.gradient_accumulation_steps * settings.workers
        self.steps_per_epoch = math.ceil(examples / examples_per_step)
        self.total_steps = settings.max_steps or math.ceil(round(settings.epochs * self.steps_per_epoch, 9))

    def round_end(self, start: int) -> int:
        """The number of steps done when the round that begins after `start` steps has ended."""
        periods = strategy_for(self.settings.strategy).round_periods(self.settings, self.steps_per_epoch)
        return min(self.total_steps, *((start // period + 1) * period for period in periods))

    def validates(self, start: int, end: int) -> bool:
        return end == self.total_steps or _passes_multiple(start, end, self.settings.eval_steps or 1)

    def must_save(self, start: int, end: int) -> bool:
        return self.settings.save_steps > 0 and _passes_multiple(start, end, self.settings.save_steps)

    @property
    def lr_scale(self) -> float:
        """What the optimizer's learning rate is multiplied by, at the top of the schedule."""
        workers = self.settings.workers
        scale = {"none": 1, "linear": workers, "sqrt": math.sqrt(workers)}[self.settings.lr_scaling]
        return scale * (self.settings.strategy.fedavg.lr_factor or 1)

    @property
    def warmup_steps(self) -> int:
        warmup = self.settings.warmup_steps
        return math.ceil(warmup * self.total_steps if warmup < 1 else warmup)

    def lr_factor(self, step: int) -> float:
        return self.lr_scale * self._shape(step)

    @cached_property
    def _shape(self) -> Callable[[int], float]:
        from transformers.optimization import get_scheduler

        stand_in = torch.optim.SGD([torch.zeros(1)])
        return get_scheduler(
            self.settings.lr_scheduler_type, stand_in, self.warmup_steps, self.total_steps
        ).lr_lambdas[0]


def _passes_multiple(start: int, end: int, period: int) -> bool:
    return end // period > start // period
