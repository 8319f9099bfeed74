"""The check that a stored model behaves as the trained one did."""

from __future__ import annotations

import math
from contextlib import nullcontext
from functools import partial
from itertools import chain
from typing import Any

import pyarrow as pa
import torch
from torch.utils._pytree import tree_leaves

from sparkloom_protos.errors import TrainingError
from sparkloom_server.inference.engines.torch_engine import TorchEngine
from sparkloom_server.models.arithmetic import HALVES, fast_kernels, narrowest_type
from sparkloom_server.models.batching import to_device
from sparkloom_server.models.paging import Paging
from sparkloom_server.tasks.base import TrainableTask
from sparkloom_server.training.adaptation import seed_torch

# Merging an adapter rounds differently from running it beside the base weights.
_TOLERANCE = 2e-3
_16_BIT_TOLERANCE = 0.1
_NOT_SETTINGS = {"_from_model_config", "transformers_version"}


class Behaviour:
    """What a model gives for a few examples. Small, so that two models need not be in memory at once."""

    def __init__(self, task: TrainableTask[Any], module: Any, examples: pa.Table) -> None:
        engine = TorchEngine(module.eval())
        self._outputs: list[torch.Tensor] = []
        self._are_logits = task.generates_text
        # A module may draw random numbers even in evaluation.
        seed_torch(engine.device, 0)
        tensors = chain(module.named_parameters(remove_duplicate=False), module.named_buffers())
        paging = Paging() if task.folder.paged else nullcontext()
        # Entered first, so that paging sees whole weights and not the blocks that these cut them into.
        kernels = fast_kernels(engine.device, narrowest := narrowest_type(module))
        with torch.no_grad(), kernels, paging, module.register_forward_hook(self._record):
            tally = task.tally(engine, to_device(task.collate(examples, training=False), engine.device))
            self._sums = {name: tensor.detach().sum().item() for name, tensor in tensors}
        self._tolerance = _16_BIT_TOLERANCE if narrowest in HALVES else _TOLERANCE
        self.is_finite = math.isfinite(tally.get("loss", 0)) and not any(
            each.isnan().any() for each in self._outputs
        )
        generation = getattr(module, "generation_config", None)
        self._generation = generation.to_diff_dict() if generation and task.generates_text else {}

    def require_same(self, stored: Behaviour) -> None:
        if cause := self._difference(stored):
            raise TrainingError(
                f"The saved model does not behave as the trained one, so it was not published: {cause}. "
                "The job's checkpoint is kept."
            )

    def _record(self, _module: torch.nn.Module, _inputs: Any, output: Any) -> None:
        tensors = (each for each in tree_leaves(output) if isinstance(each, torch.Tensor))
        self._outputs += [each.detach().to("cpu", torch.float32, copy=True) for each in tensors]

    def _difference(self, stored: Behaviour) -> str:
        for name in (self._generation.keys() | stored._generation.keys()) - _NOT_SETTINGS:
            if self._generation.get(name) != stored._generation.get(name):
                return f"its generation setting {name} was not saved"
        close = partial(_close, self._tolerance, self._are_logits)
        if len(self._outputs) == len(stored._outputs) and all(map(close, self._outputs, stored._outputs)):
            return ""
        for name, total in self._sums.items():
            if not math.isclose(total, stored._sums.get(name, total), rel_tol=1e-6):
                return f"{name} has other values once loaded. Make it a parameter or a persistent buffer"
        return (
            "its outputs differ. A module must keep all that it learns or draws at random in parameters or "
            "persistent buffers, and an adapter must be one that can be merged"
        )


def _close(tolerance: float, are_logits: bool, trained: torch.Tensor, stored: torch.Tensor) -> bool:
    if trained.shape != stored.shape:
        return False
    # Masks make some outputs infinite.
    trained, stored = (each.nan_to_num(0, 0, 0) for each in (trained, stored))
    difference = trained - stored
    if are_logits:
        # Much of the noise of 16 bits moves all of a token's logits alike, which changes no probability.
        difference -= difference.mean(-1, keepdim=True)
    return bool(difference.norm() <= tolerance * trained.norm() + 1e-5)
