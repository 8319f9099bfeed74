"""A model made ready for training, in the job's precision, and whole or as one of its shards."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from sparkloom_protos.errors import PlanError
from sparkloom_protos.v1.training_pb2 import TrainingOptions
from sparkloom_server.executor.allocator import release_freed_memory
from sparkloom_server.inference.engines.own_attention import is_checkpointing
from sparkloom_server.inference.engines.torch_engine import TorchEngine
from sparkloom_server.models.arithmetic import HALVES, fp32_arithmetic
from sparkloom_server.models.batch_norm import has_batch_norm
from sparkloom_server.models.paging import page_out
from sparkloom_server.models.precision import Precision
from sparkloom_server.models.products import speed_up_products
from sparkloom_server.tasks.base import TrainableTask
from sparkloom_server.training.adaptation import AdaptedModel, converter
from sparkloom_server.training.objectives import objective_for
from sparkloom_server.training.profile import can_checkpoint, profile_weights
from sparkloom_server.training.state.base import FlatState, ModelState
from sparkloom_server.training.state.sharded import ShardedState

T = TypeVar("T")


class _ValidatingInFp32(TorchEngine):
    """bf16 would round the trained weights, and its noise can be as large as all that a short job gains."""

    def _computing(self) -> Any:
        trains = self.module.training or torch.is_grad_enabled()
        return super()._computing() if trains else fp32_arithmetic()


class _Root(torch.nn.Module):
    """Once sharded, it gathers the weights outside the blocks for all of `work`, which may call the head."""

    def __init__(self, module: torch.nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, work: Callable[[], Any]) -> Any:
        return work()


class TrainingModel(AdaptedModel):
    def __init__(
        self,
        task: TrainableTask[Any],
        options: TrainingOptions,
        device: torch.device,
        shards: dist.ProcessGroup | None = None,
    ) -> None:
        self.precision = precision = Precision.for_training(options.precision, task.stored_type in HALVES)
        dtype = precision.type_to_train(task.stored_type)
        super().__init__(task, options.seed, device, dtype, paged=shards is not None)
        self.use_checkpointing(options)
        frozen = (each for each in self.module.parameters() if not each.requires_grad and each.ndim > 1)
        # If so, it is not quite the model that will be published.
        self.rounds_frozen_weights = precision.mixed and (
            precision.bits > 0 or any(each.dtype != torch.bfloat16 for each in frozen)
        )
        self.state: ModelState
        self._root = _Root(self.module)
        if shards is None:
            self.weights = profile_weights(self.module)
            converter(precision, self.module, device, widen=False)(self.module)
            self.state = FlatState(self.module.to(device))
            # Users' code may do more with a layer than a step does, such as trace it.
            if task.has_base_model and not (precision.mixed or hasattr(task, "unhooked")):
                speed_up_products(self.module)
        else:
            _shard(self._root, shards, device, precision)
            self.state = ShardedState(self.module, shards)
        release_freed_memory()
        # A GPU would take many times as long in fp32. Shards and quantized layers give only 16-bit weights.
        exact = dtype in HALVES and device.type == "cpu" and shards is None and not precision.bits
        self.rough_engine = TorchEngine(self.module, mixed=precision.mixed)
        self.engine = _ValidatingInFp32(self.module, mixed=precision.mixed) if exact else self.rough_engine
        self.objective = objective_for(self.task)
        self.first_counters = {name: counter.clone() for name, counter in self.state.counters().items()}

    def run(self, work: Callable[[], T]) -> T:
        """Whatever uses the module goes through here. All shards must then make the same passes."""
        return self._root(work)

    def has_precision(self, name: str) -> bool:
        return self.precision == Precision.for_training(name, self.task.stored_type in HALVES)

    def use_checkpointing(self, options: TrainingOptions) -> None:
        if options.gradient_checkpointing and not is_checkpointing(self.module):
            if not can_checkpoint(self.module):
                raise PlanError("This model does not support gradient_checkpointing. Leave it out.")
            # Newer releases of transformers call it activation checkpointing.
            newer = getattr(self.module, "activation_checkpointing_enable", None)
            (newer or self.module.gradient_checkpointing_enable)({"use_reentrant": False})
            if self.task.frozen_part(self.module) is not None:
                # Only the reentrant kind needs them, and they would take the backward pass through that part.
                self.module.disable_input_require_grads()

    def save(self, target: Path, base_model: str) -> None:
        # Views of one vector would be taken for tied weights.
        for tensor in () if self.has_adapter else (*self.module.parameters(), *self.module.buffers()):
            tensor.data = tensor.data.clone()
        super().save(target, base_model)


def _shard(root: _Root, group: dist.ProcessGroup, device: torch.device, precision: Precision) -> None:
    """With FSDP2, block by block, from weights still in their files, so that none but this shard's stay."""
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    for name, weight in root.module.named_parameters():
        if not weight.ndim:
            raise PlanError(f"{name} is a single number, which cannot be split. Leave shards out.")
    mesh = DeviceMesh.from_group(group, device.type)
    # Gathered in fp32, each block would leave a bf16 copy behind for the backward pass. BatchNorm's
    # weights must have the type of its statistics.
    narrows = precision.mixed and not has_batch_norm(root)
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32) if narrows else MixedPrecisionPolicy()
    uses = Counter(id(weight) for _, weight in root.named_parameters(remove_duplicate=False))
    blocks = [each for each in _blocks(root) if all(uses[id(weight)] == 1 for weight in each.parameters())]
    convert = converter(precision, root.module, device, widen=True)
    for part in (*blocks, root):
        convert(part)
        whole = [weight.data for weight in part.parameters()]
        fully_shard(part, mesh=mesh, mp_policy=policy, reshard_after_forward=True)
        for tensor in whole:
            page_out(tensor)
    for module in root.modules():
        vars(module)["is_in_shards"] = True


def _blocks(module: torch.nn.Module) -> Iterator[torch.nn.Module]:
    from transformers.modeling_layers import GradientCheckpointingLayer

    for child in module.children():
        yield from [child] if isinstance(child, GradientCheckpointingLayer) else _blocks(child)
