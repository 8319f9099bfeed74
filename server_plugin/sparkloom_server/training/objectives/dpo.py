"""Direct preference optimization (Rafailov et al. 2023)."""

from __future__ import annotations

import torch
from torch.nn import functional

from sparkloom_server.inference.engines.torch_engine import TorchEngine
from sparkloom_server.models.batching import Batch
from sparkloom_server.training.objectives.base import Objective


class Dpo(Objective):
    """Needs `margins` and `beta`, and in `reference` the margins of the model that the job started from."""

    separable = True

    def loss(self, engine: TorchEngine, batch: Batch) -> torch.Tensor:
        gained = self.task.margins(engine, batch) - batch["reference"]
        return -functional.logsigmoid(self.task.beta * gained).sum()


OBJECTIVE = Dpo
