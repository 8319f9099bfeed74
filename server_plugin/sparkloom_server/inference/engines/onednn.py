"""Faster linear layers for a model that only predicts on a CPU, with oneDNN's kernels."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from sparkloom_server.torch_versions import find

# A vocabulary's logits for a few tokens take MKL, torch's default, twice as long as oneDNN.
_WIDE_OUTPUTS = 16384


def linear_layers(model: torch.nn.Module) -> Iterator[tuple[Any, torch.Tensor, torch.Tensor | None]]:
    """Those that oneDNN can run, each with its weight, one row an output, and its bias.

    Replace a layer's `forward` and leave its weights, which some models read themselves.
    """
    from transformers.pytorch_utils import Conv1D

    if not torch.backends.mkldnn.is_available() or not torch.backends.cpu.get_cpu_capability().startswith(
        "AVX"
    ):
        return
    layer: Any
    for layer in model.modules():
        if type(layer) in (torch.nn.Linear, Conv1D) and layer.weight.is_cpu:
            weight = layer.weight.detach().T if isinstance(layer, Conv1D) else layer.weight.detach()
            yield layer, weight, None if layer.bias is None else layer.bias.detach()


def speed_up_wide_layers(model: torch.nn.Module) -> None:
    for layer, weight, bias in linear_layers(model):
        if len(weight) >= _WIDE_OUTPUTS and weight.dtype == torch.float32 and find("onednn_linear"):
            layer.forward = partial(_wide_linear, weight, bias)


def _wide_linear(weight: torch.Tensor, bias: torch.Tensor | None, inputs: torch.Tensor) -> torch.Tensor:
    return find("onednn_linear")(inputs, weight, bias, "none", [], "")
