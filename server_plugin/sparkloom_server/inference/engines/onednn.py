"""Faster linear layers for a model that only predicts on a CPU, in fp32 or int8, with oneDNN's kernels."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from sparkloom_server.models.paging import page_out
from sparkloom_server.torch_versions import find

# A vocabulary's logits for a few tokens take MKL, torch's default, twice as long as oneDNN.
_WIDE_OUTPUTS = 16384
# Smaller layers, such as a classifier's head, cost little and lose most by rounding.
_INT8_SIDE = 256
# Seven bits, since a CPU without VNNI adds two products in 16 bits and would silently saturate.
_LARGEST_WEIGHT = 63
_LARGEST_INPUT, _INPUT_ZERO = 127, 128
# The kernel's last arguments: no bias, no scale or zero for the output, and no activation.
_PLAIN_FLOATS = (None, 1.0, 0, torch.float32, "none", (), "")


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


def quantize_linear_layers(model: torch.nn.Module) -> None:
    for layer, weight, bias in linear_layers(model):
        if min(weight.shape) >= _INT8_SIDE:
            layer.forward = _Int8Linear(weight, bias)


@contextmanager
def traceable(model: torch.nn.Module) -> Iterator[bool]:
    """Has its quantized layers use only operations that other engines know. Yields whether it has any."""
    forwards = {}
    try:
        for layer, weight, bias in linear_layers(model):
            if isinstance(layer.forward, _Int8Linear):
                forwards[layer] = layer.forward
                layer.forward = partial(_traceable_linear, *_rounded(weight), bias)
        yield bool(forwards)
    finally:
        for layer, forward in forwards.items():
            layer.forward = forward


def _traceable_linear(
    weight: torch.Tensor, weight_scales: torch.Tensor, bias: torch.Tensor | None, inputs: torch.Tensor
) -> torch.Tensor:
    """`_Int8Linear`'s arithmetic, in the pattern that OpenVINO turns into a product of integers."""
    scales = _magnitudes(inputs) / _LARGEST_INPUT
    rounded = torch.fake_quantize_per_tensor_affine(inputs * scales.reciprocal(), 1.0, _INPUT_ZERO, 0, 255)
    outputs = torch.nn.functional.linear(rounded, weight.float() * weight_scales) * scales
    return outputs if bias is None else outputs + bias.float()


class _Int8Linear:
    """Weights are scaled by output, and inputs by token, so that no row depends on its neighbours."""

    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None) -> None:
        rounded, scales = _rounded(weight)
        zeros = torch.zeros(len(weight), dtype=torch.int64)
        pack = find("onednn_int8_pack")
        self._kernel = find("onednn_int8_linear") if pack else None
        self._weight = (pack(rounded, None) if self._kernel else rounded, scales[:, 0], zeros)
        self._bias = None if bias is None else bias.float()

    def __call__(self, inputs: torch.Tensor) -> torch.Tensor:
        rows = inputs.reshape(-1, inputs.shape[-1]).float()
        scales = _magnitudes(rows) / _LARGEST_INPUT
        # The half makes the conversion, which truncates, round.
        rounded = (rows / scales).add_(_INPUT_ZERO + 0.5).to(torch.uint8)
        if self._kernel:
            outputs = self._kernel(rounded, 1.0, _INPUT_ZERO, *self._weight, *_PLAIN_FLOATS)
        else:
            weight, weight_scales, _ = self._weight
            outputs = (rounded.float() - _INPUT_ZERO) @ weight.float().T * weight_scales
        if self._bias is None:
            outputs *= scales
        else:
            torch.addcmul(self._bias, outputs, scales, out=outputs)
        return outputs.view(*inputs.shape[:-1], outputs.shape[-1]).to(inputs.dtype)


def _rounded(weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    scales = _magnitudes(weight).float() / _LARGEST_WEIGHT
    rounded = (weight / scales).round_().to(torch.int8).contiguous()
    page_out(weight)
    return rounded, scales


def _magnitudes(rows: torch.Tensor) -> torch.Tensor:
    return torch.maximum(rows.amax(-1, keepdim=True), -rows.amin(-1, keepdim=True)).clamp_min(1e-20)
