"""The base model with a job's changes: its head, its adapter, its frozen weights and their types."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import numpy as np
import torch

from sparkloom_protos.errors import PlanError, suggest
from sparkloom_server.models.lora import attach_adapter, include_in_adapter, save_adapter
from sparkloom_server.models.model_folder import ADAPTER_FOLDER
from sparkloom_server.models.paging import page_out
from sparkloom_server.models.precision import Loading, Precision
from sparkloom_server.models.quantized import QuantizedLinear, quantize_layers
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
        if (frozen := task.frozen_part(self.module)) is not None:
            frozen.requires_grad_(False)
        if task.folder.options.HasField("lora"):
            self._adapted = attach_adapter(
                self.module, task.folder.options.lora, task.auto_class, task.folder.new_parameters, frozen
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

    def without_adapter(self) -> AbstractContextManager[Any] | None:
        """Makes it the model that training started from. None if more than an adapter has changed."""
        if self._adapted is None or self._layers_with_moved_buffers():
            return None
        return self._adapted.disable_adapter()

    def _layers_with_moved_buffers(self) -> set[str]:
        """Such as BatchNorm, whose statistics follow the data even while its weights are frozen."""
        return {
            name.rpartition(".")[0]
            for name, first in self._first_buffers.items()
            if (self.module.get_buffer(name).cpu() != first).any()
        }


def merge_in_fp32(model: torch.nn.Module) -> bool:
    """Widens the layers that its adapter changes, and merges it. False if one of them has a tied weight."""
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils import ModulesToSaveWrapper

    uses = Counter(id(weight) for _, weight in model.named_parameters(remove_duplicate=False))
    changed = [each for each in model.modules() if isinstance(each, BaseTunerLayer | ModulesToSaveWrapper)]
    if any(uses[id(weight)] > 1 for layer in changed for weight in layer.parameters()):
        return False
    for layer in changed:
        if isinstance(layer, BaseTunerLayer):
            layer.get_base_layer().float()
            layer.merge()
    return True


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


def converter(
    precision: Precision, model: Any, device: torch.device, *, widen: bool
) -> Callable[[torch.nn.Module], None]:
    """What puts a part of the model on the device. Its trained weights become fp32 only if `widen`."""
    spared = _kept_in_16_bits(model) if precision.bits else set()

    def convert(part: torch.nn.Module) -> None:
        if precision.bits:
            quantize_layers(part, precision.bits, spared, device)
        for module in part.modules():
            if precision.mixed and hasattr(module, "cast_input_dtype_enabled"):
                # peft would copy an adapter's input to fp32, only for autocast to copy it back.
                module.cast_input_dtype_enabled = False  # type: ignore[assignment]
            for weight in module.parameters(recurse=False):
                # What is sharded already has another class.
                if type(weight) is torch.nn.Parameter:
                    _convert(weight, device, _type_of(precision, weight, module, widen))
            for name, buffer in module.named_buffers(recurse=False):
                saved = buffer.is_floating_point() and name in module.state_dict(keep_vars=True)
                _convert(buffer, device, torch.float32 if saved else buffer.dtype)

    return convert


def _type_of(precision: Precision, weight: torch.Tensor, owner: torch.nn.Module, widen: bool) -> torch.dtype:
    if weight.requires_grad:
        return torch.float32 if widen else weight.dtype
    if not precision.mixed or not weight.is_floating_point() or isinstance(owner, QuantizedLinear):
        return weight.dtype
    # On a CPU, a norm with 16-bit weights refuses the fp32 that a trained layer may hand it.
    return torch.bfloat16 if weight.ndim > 1 else torch.float32


def _convert(tensor: torch.Tensor, device: torch.device, dtype: torch.dtype) -> None:
    old, tensor.data = tensor.data, tensor.data.to(device, dtype)
    page_out(old)


def _kept_in_16_bits(model: Any) -> set[int]:
    """The ids of tied weights, of adapters and of the head, whose rounding would cost most."""
    named = list(model.named_parameters(remove_duplicate=False))
    uses, head = Counter(id(weight) for _, weight in named), model.get_output_embeddings()
    kept = [weight for name, weight in named if uses[id(weight)] > 1 or ".lora_" in name]
    return set(map(id, [*kept, *(head.parameters() if head else ())]))
