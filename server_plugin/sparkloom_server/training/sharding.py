"""Splitting a model over the slots of one replica, with FSDP2."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from sparkloom_protos.errors import PlanError
from sparkloom_server.models.batch_norm import has_batch_norm
from sparkloom_server.models.paging import page_out
from sparkloom_server.training.adaptation import Converter


class Root(torch.nn.Module):
    """Once sharded, it gathers the weights outside the blocks for all of `work`, which may call the head."""

    def __init__(self, module: torch.nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, work: Callable[[], Any]) -> Any:
        return work()


def shard_model(
    root: Root, group: dist.ProcessGroup, device: torch.device, convert: Converter, *, mixed: bool
) -> None:
    """Block by block, from weights that are still in their files, so that none but this shard's stay."""
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    for name, weight in root.module.named_parameters():
        if not weight.ndim:
            raise PlanError(f"{name} is a single number, which cannot be split. Leave shards out.")
    mesh = DeviceMesh.from_group(group, device.type)
    # Gathered in fp32, each block would leave a bf16 copy behind for the backward pass. BatchNorm's
    # weights must have the type of its statistics.
    narrows = mixed and not has_batch_norm(root)
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32) if narrows else MixedPrecisionPolicy()
    uses = Counter(id(weight) for _, weight in root.named_parameters(remove_duplicate=False))
    blocks = [each for each in _blocks(root) if all(uses[id(weight)] == 1 for weight in each.parameters())]
    for part in (*blocks, root):
        convert(part, widen=True)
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
