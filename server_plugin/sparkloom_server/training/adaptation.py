"""The base model with a job's changes: its head, its adapter and its frozen weights."""

from __future__ import annotations

from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import numpy as np
import torch

from sparkloom_protos.errors import PlanError, suggest
from sparkloom_server.models.lora import attach_adapter, include_in_adapter, save_adapter
from sparkloom_server.models.model_folder import ADAPTER_FOLDER
from sparkloom_server.models.precision import Loading
from sparkloom_server.tasks.base import TrainableTask
from sparkloom_server.training.state.base import saved_buffers


class AdaptedModel:
    """Every process builds the same one from the same seed."""

    def __init__(
        self, task: TrainableTask[Any], seed: int, device: torch.device, dtype: torch.dtype, *, paged: bool
    ) -> None:
        self.task = task = task.with_loading(Loading(dtype, paged, merges=True))
        self.device = device
        seed_torch(device, seed)
        self.module: Any = task.load_model(for_training=True)
        self._adapted = None
        if task.folder.has_adapter:
            # Merging an adapter leaves every weight frozen.
            self.module.requires_grad_(True)
        if task.folder.options.HasField("lora"):
            self._adapted = attach_adapter(
                self.module, task.folder.options.lora, task.auto_class, task.folder.new_parameters
            )
            self._first_buffers = {name: each.clone() for name, each in saved_buffers(self.module).items()}
        for pattern in task.folder.options.freeze:
            _freeze(self.module, pattern)

    @property
    def has_adapter(self) -> bool:
        return self._adapted is not None

    def save(self, target: Path, base_model: str) -> None:
        """With LoRA, writes the adapter and no base weights."""
        self.task.save_processor(target)
        if self._adapted is not None:
            self.module.config.architectures = [type(self.module).__name__]
            self.module.config.save_pretrained(target)
            if self.module.can_generate():
                self.module.generation_config.save_pretrained(target)
            include_in_adapter(self._adapted, self._layers_with_moved_buffers())
            save_adapter(self._adapted, target / ADAPTER_FOLDER, base_model)
            return
        self.task.save_model(self.module, target)

    def _layers_with_moved_buffers(self) -> set[str]:
        """Such as BatchNorm, whose statistics follow the data even while its weights are frozen."""
        return {
            name.rpartition(".")[0]
            for name, first in self._first_buffers.items()
            if (self.module.get_buffer(name).cpu() != first).any()
        }


def seed_torch(device: torch.device, *keys: int) -> None:
    seed = int(np.random.SeedSequence(keys).generate_state(1)[0])
    # torch.manual_seed would also queue a call for every other kind of device, at every step.
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)


def _freeze(model: torch.nn.Module, pattern: str) -> None:
    parameters = dict(model.named_parameters(remove_duplicate=False))
    matching = [
        name for name in parameters if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")
    ]
    if not matching:
        raise PlanError(f"freeze={pattern!r} matches no parameter. {suggest(pattern, parameters)}")
    for name in matching:
        parameters[name].requires_grad_(False)
