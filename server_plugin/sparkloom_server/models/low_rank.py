"""An adapter that predicts beside weights which it must leave as they are, since other models share them.

It computes what peft does, in fewer operations. peft would also take longer to load than to answer.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch

_PREFIX, _A, _B = "base_model.model.", ".lora_A.weight", ".lora_B.weight"


class LowRank(torch.nn.Module):
    """A linear layer plus the product of two factors, which stay in fp32 (Hu et al. 2021)."""

    down: torch.Tensor
    up: torch.Tensor

    def __init__(self, base_layer: torch.nn.Module, a: torch.Tensor, b: torch.Tensor) -> None:
        super().__init__()
        self.base_layer = base_layer
        self.register_buffer("down", a.float().T)
        self.register_buffer("up", b.float().T)

    def __getattr__(self, name: str) -> Any:
        """Some models read a layer's weight or sizes themselves."""
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_"):
                raise
            return getattr(super().__getattr__("base_layer"), name)

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return self.base_layer(inputs).add_(inputs.float() @ self.down @ self.up)


def add_adapter(model: Any, config: Mapping[str, Any], tensors: Mapping[str, torch.Tensor]) -> bool:
    """Takes what `save_adapter` wrote, and replaces layers and weights without writing to any.

    Returns False, with the model half changed, if it adapts another kind of layer, such as an embedding.
    """
    from transformers.pytorch_utils import Conv1D

    named = {name.removeprefix(_PREFIX): tensor for name, tensor in tensors.items()}
    every, weights = dict(model.named_modules(remove_duplicate=False)), model.state_dict(keep_vars=True)
    # Of a layer that stands in several places, peft changes only one.
    uses = Counter(every.values())
    layers = {path: layer for path, layer in every.items() if uses[layer] == 1}
    for path in [name.removesuffix(_A) for name in named if name.endswith(_A)]:
        if type(layers.get(path)) not in (torch.nn.Linear, Conv1D):
            return False
        a, b = named.pop(path + _A), named.pop(path + _B)
        model.set_submodule(path, LowRank(layers[path], a.clone(), b * (config["lora_alpha"] / config["r"])))
    # The rest were trained whole, as a head is.
    for name, tensor in named.items():
        path, _, own_name = name.rpartition(".")
        if path not in layers or name not in weights or weights[name].shape != tensor.shape:
            return False
        value = tensor.to(weights[name].dtype, copy=True)
        is_parameter = isinstance(weights[name], torch.nn.Parameter)
        setattr(layers[path], own_name, torch.nn.Parameter(value, False) if is_parameter else value)
    return True
