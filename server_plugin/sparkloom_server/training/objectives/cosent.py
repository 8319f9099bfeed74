"""Pairs with higher scores must be more alike than the rest of their batch (CoSENT; Su 2022).

Only the order of the scores counts, so they may have any scale.
"""

from __future__ import annotations

import torch
from torch.nn import functional

from sparkloom_server.inference.engines.torch_engine import TorchEngine
from sparkloom_server.models.batching import Batch
from sparkloom_server.training.objectives.base import Objective


class CoSent(Objective):
    """Needs `similarities`, `scale`, and a score for each pair in `labels`."""

    def loss(self, engine: TorchEngine, batch: Batch) -> torch.Tensor:
        alike, scores = self.task.similarities(engine, batch) * self.task.scale, batch["labels"]
        out_of_order = (alike[:, None] - alike)[scores[:, None] < scores]
        return functional.pad(out_of_order, (1, 0)).logsumexp(0) * len(scores)


OBJECTIVE = CoSent
