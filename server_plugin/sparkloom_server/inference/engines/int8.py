"""Linear layers in int8, for a model that only predicts on a CPU.

Weights are scaled by output and inputs by token, so there is no calibration, and no row changes another.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial, reduce
from typing import Any

import torch
from torch.nn import functional

from sparkloom_server.inference.engines.onednn import linear_layers
from sparkloom_server.models.paging import page_out
from sparkloom_server.torch_versions import find

# Smaller layers, such as a classifier's head, cost little and lose most by rounding.
_NARROWEST = 256
_LARGEST, _INPUT_ZERO = 127, 128
# The kernel's last arguments: no bias, no scale or zero for the output, and no activation.
_PLAIN_FLOATS = (None, 1.0, 0, torch.float32, "none", (), "")
# A larger block spreads an outlier further, but rotating it costs more than that is worth.
_ROTATED_BLOCK = 32
# Up to this many weights, the other layers compute in fp32. In so small a model, imitating 16 bits on a CPU
# that lacks them would cost most of what int8 gains.
_MOST_WIDENED = 1 << 28
_ROWS_ROUNDED_AT_ONCE = 512


def quantize_linear_layers(model: Any) -> None:
    if not any(min(weight.shape) >= _NARROWEST for _, weight, _ in linear_layers(model)):
        return
    # A decoder's activations have a few values that are far larger than the rest.
    rotates = any(getattr(each, "is_causal", False) for each in model.modules())
    if type(model).__module__.startswith(("transformers.models.", "peft.")):
        rotates |= model.can_generate()
        # `padding` then gives each length a pass of its own, which generation could not afford.
        model.rounds_activations = not model.can_generate()
        if sum(each.numel() for each in model.parameters()) <= _MOST_WIDENED:
            model.float()
    for layer, weight, bias in linear_layers(model):
        if min(weight.shape) >= _NARROWEST:
            layer.forward = _Int8Linear(weight, bias, rotates and not weight.shape[1] % _ROTATED_BLOCK)


def is_quantized(model: torch.nn.Module) -> bool:
    return any(isinstance(each.forward, _Int8Linear) for each in model.modules())


@contextmanager
def traceable(model: Any) -> Iterator[None]:
    """Has a quantized encoder take a batch in one pass, and use only operations that other engines know."""
    forwards, in_passes = {}, vars(model).pop("rounds_activations", False)
    try:
        for layer, weight, bias in linear_layers(model):
            if isinstance(layer.forward, _Int8Linear):
                forwards[layer] = layer.forward
                layer.forward = partial(_traceable_linear, *_rounded(weight, rotates=False), bias)
        yield
    finally:
        model.rounds_activations = in_passes
        for layer, forward in forwards.items():
            layer.forward = forward


def _traceable_linear(
    weight: torch.Tensor, weight_scales: torch.Tensor, bias: torch.Tensor | None, inputs: torch.Tensor
) -> torch.Tensor:
    """`_Int8Linear`'s arithmetic, in the pattern that OpenVINO turns into a product of integers."""
    peaks = _peaks(inputs)
    scaled = inputs * (_LARGEST / peaks)[..., None]
    rounded = torch.fake_quantize_per_tensor_affine(scaled, 1.0, _INPUT_ZERO, 0, 255)
    outputs = functional.linear(rounded, weight.float() * weight_scales[:, None]) * peaks[..., None]
    return outputs if bias is None else outputs + bias.float()


class _Int8Linear:
    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None, rotates: bool) -> None:
        rounded, scales = _rounded(weight, rotates)
        zeros = torch.zeros(len(weight), dtype=torch.int64)
        pack = find("onednn_int8_pack")
        self._kernel = find("onednn_int8_linear") if pack else None
        self._weight = (pack(rounded, None) if self._kernel else rounded, scales, zeros)
        self._bias = None if bias is None else bias.float()
        self._rotates = rotates

    def __call__(self, inputs: torch.Tensor) -> torch.Tensor:
        rows = inputs.reshape(-1, inputs.shape[-1]).float()
        if self._rotates:
            rows = _rotated(rows)
        peaks = _peaks(rows)[:, None]
        # The half makes the conversion, which truncates, round. By way of int16 it is three times as fast.
        rounded = (rows * (_LARGEST / peaks)).add_(_INPUT_ZERO + 0.5).short().byte()
        if self._kernel:
            outputs = self._kernel(rounded, 1.0, _INPUT_ZERO, *self._weight, *_PLAIN_FLOATS)
        else:
            weight, weight_scales, _ = self._weight
            outputs = (rounded.float() - _INPUT_ZERO) @ weight.float().T * weight_scales
        if self._bias is None:
            outputs *= peaks
        else:
            torch.addcmul(self._bias, outputs, peaks, out=outputs)
        return outputs.view(*inputs.shape[:-1], outputs.shape[-1]).to(inputs.dtype)


def _rounded(weight: torch.Tensor, rotates: bool) -> tuple[torch.Tensor, torch.Tensor]:
    """The integers, and for each output what turns a sum of their products into a share of a token's peak."""
    integers, scales = torch.empty(weight.shape, dtype=torch.int8), torch.empty(len(weight))
    for start in range(0, len(weight), _ROWS_ROUNDED_AT_ONCE):
        part = slice(start, start + _ROWS_ROUNDED_AT_ONCE)
        rows = _rotated(weight[part].float()) if rotates else weight[part].float()
        # A CPU without VNNI adds the products of each two neighbours in 16 bits, and silently saturates. It
        # cannot if their sum is in range too, which costs less than the usual cure of seven bits.
        steps = torch.maximum(_peaks(rows), _peaks(rows[:, :-1:2] + rows[:, 1::2])) / _LARGEST
        integers[part], scales[part] = (rows / steps[:, None]).round_(), steps / _LARGEST
    page_out(weight)
    return integers, scales


def _peaks(rows: torch.Tensor) -> torch.Tensor:
    return torch.maximum(rows.amax(-1), -rows.amin(-1)).clamp_min(1e-20)


def _rotated(rows: torch.Tensor) -> torch.Tensor:
    """Spreads each outlier over its block, as in QuaRot. Done to both factors, it keeps their product."""
    return (rows.reshape(-1, _ROTATED_BLOCK) @ _hadamard()).view(rows.shape)


@cache
def _hadamard() -> torch.Tensor:
    smallest = torch.tensor([[1.0, 1.0], [1.0, -1.0]])
    return reduce(torch.kron, [smallest] * (_ROTATED_BLOCK.bit_length() - 1)) / _ROTATED_BLOCK**0.5
