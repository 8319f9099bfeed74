"""From one step's batches to the gradient that the optimizer steps along."""

from __future__ import annotations

import math
from contextlib import nullcontext
from functools import partial

import torch

from sparkloom_server.models.arithmetic import mixed_precision
from sparkloom_server.models.batching import Batch, to_device
from sparkloom_server.training.model import TrainingModel


class Gradients(torch.nn.Module):
    """Those of the mean loss over one replica's own batches."""

    # If so, no later task can use the model.
    leaves_hooks = False
    for_users_optimizer = False

    def __init__(self, model: TrainingModel, bf16: bool) -> None:
        super().__init__()
        # As a submodule, so that DistributedDataParallel finds its parameters.
        self.module = model.module
        self.model = model
        self.bf16 = bf16
        # Time spent waiting for other replicas, which is not compute.
        self.waited_seconds = 0.0

    def forward(self, batch: Batch) -> torch.Tensor:
        device = self.model.device
        with mixed_precision(device) if self.bf16 else nullcontext():
            loss = partial(self.model.objective.loss, self.model.engine, to_device(batch, device))
            return self.model.run(loss)

    def backward(self, batches: list[Batch], weight: float) -> tuple[float, bool]:
        """The summed loss, and whether there is a gradient to step along."""
        if not weight:
            return 0.0, False
        total = torch.zeros((), device=self.model.device)
        for batch in batches:
            loss = self(batch)
            (loss / weight).backward()
            total += loss.detach()
        return total.item(), True

    def take_sent_bytes(self) -> int:
        """Those of the gradients sent to other replicas since the last call."""
        return 0

    def clip(self, limit: float) -> float:
        """Returns their norm before clipping."""
        return self.model.state.clip_gradients(limit)

    def close(self) -> None:
        """Lets other replicas know that this one will take no more steps."""

    def diverged(self, loss: float, gradient_norm: float) -> bool:
        return not math.isfinite(loss + gradient_norm)
