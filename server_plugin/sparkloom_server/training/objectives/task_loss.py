"""A loss that only one task uses, and that the task computes itself."""

from __future__ import annotations

from typing import Any

import torch

from sparkloom_server.inference.engines.torch_engine import TorchEngine
from sparkloom_server.models.batching import Batch
from sparkloom_server.training.objectives.base import Objective


class TaskLoss(Objective):
    """Needs the methods `loss` and `weight`."""

    def __init__(self, task: Any) -> None:
        super().__init__(task)
        self.separable = task.separable

    def loss(self, engine: TorchEngine, batch: Batch) -> torch.Tensor:
        return self.task.loss(engine, batch)

    def weight(self, batch: Batch) -> float:
        return self.task.weight(batch)


OBJECTIVE = TaskLoss
