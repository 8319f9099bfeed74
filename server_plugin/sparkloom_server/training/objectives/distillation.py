"""Matching a teacher's probabilities (Hinton, Vinyals and Dean 2015)."""

from __future__ import annotations

import torch
from torch.nn import functional

from sparkloom_server.inference.engines.torch_engine import TorchEngine
from sparkloom_server.models.batching import Batch
from sparkloom_server.tasks.columns import TEACHER
from sparkloom_server.tasks.heads.kinds import MultiLabel
from sparkloom_server.training.objectives.base import Objective

# Softer than the teacher's own, so that its second and third guesses count too.
TEMPERATURE = 2


class Distillation(Objective):
    """Needs `head_logits`, and the teacher's probability for each example and class."""

    separable = True

    def loss(self, engine: TorchEngine, batch: Batch) -> torch.Tensor:
        logits, taught = self.task.head_logits(engine, batch).float(), batch[TEACHER]
        if isinstance(self.task.head, MultiLabel):
            return (
                functional.binary_cross_entropy_with_logits(logits, taught, reduction="none").mean(-1).sum()
            )
        softened = functional.normalize(taught ** (1 / TEMPERATURE), p=1, dim=-1)
        return (
            functional.kl_div((logits / TEMPERATURE).log_softmax(-1), softened, reduction="sum")
            * TEMPERATURE**2
        )


OBJECTIVE = Distillation
