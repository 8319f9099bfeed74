"""Linear layers in int8, for a model that only predicts on a CPU.

Weights are scaled by output and inputs by token, so there is no calibration, and no row changes another.
"""

from __future__ import annotations

from functools import cache, reduce
from typing import Any

import torch

from sparkloom_server.inference.engines.onednn import linear_layers
from sparkloom_server.models.paging import page_out
from sparkloom_server.torch_versions import find

# Smaller layers, such as a classifier's head, cost little and lose most by rounding.
_NARROWEST = 256
# Inputs run from 0 to 255, and one step goes to making 0.0 a whole number.
_LARGEST_WEIGHT, _INPUT_STEPS = 127, 254
# The kernel's last arguments: no bias, no scale or zero for the output, and no activation.
_PLAIN_FLOATS = (None, 1.0, 0, torch.float32, "none", (), "")
# A larger block spreads an outlier further, but rotating it costs more than that is worth.
_ROTATED_BLOCK = 32
# Up to this many weights, the other layers compute in fp32. In so small a model, imitating 16 bits on a CPU
# that lacks them would cost most of what int8 gains.
_MOST_WIDENED = 1 << 28
_ROWS_ROUNDED_AT_ONCE = 512
_TINY = 1e-20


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
            layer.forward = Int8Linear(weight, bias, rotates and not weight.shape[1] % _ROTATED_BLOCK)


def is_quantized(model: torch.nn.Module) -> bool:
    return any(isinstance(each.forward, Int8Linear) for each in model.modules())


class Int8Linear:
    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None, rotates: bool) -> None:
        rounded, scales, self._sums = rounded_weight(weight, rotates)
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
        spans, factors, zeros = scales_of(rows)
        # The half makes the conversion, which truncates, round. By way of int16 it is three times as fast.
        rounded = (rows * factors).add_(zeros + 0.5).short().byte()
        if self._kernel:
            outputs = self._kernel(rounded, 1.0, 0, *self._weight, *_PLAIN_FLOATS)
        else:
            weight, weight_scales, _ = self._weight
            outputs = (rounded.double() @ weight.double().T).float() * weight_scales
        outputs.addcmul_(zeros, self._sums, value=-1)
        if self._bias is None:
            outputs *= spans
        else:
            torch.addcmul(self._bias, outputs, spans, out=outputs)
        return outputs.view(*inputs.shape[:-1], outputs.shape[-1]).to(inputs.dtype)


def scales_of(inputs: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """For each token: the span of its values, the factor that makes them integers, and the integer for 0.0.

    The span is not centred on zero, since GELU's outputs and most outliers lie on one side of it.
    """
    lowest = inputs.amin(-1)
    spans = (inputs.amax(-1) - lowest).clamp_min(_TINY)
    factors = _INPUT_STEPS / spans
    # OpenVINO would compute these one by one if they had their last axis already.
    return spans[..., None], factors[..., None], (-lowest * factors).ceil()[..., None]


def rounded_weight(weight: torch.Tensor, rotates: bool) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The integers, and for each output their scale and their scaled sum. Scales count in a token's spans."""
    integers = torch.empty(weight.shape, dtype=torch.int8)
    scales, sums = torch.empty(len(weight)), torch.empty(len(weight))
    for start in range(0, len(weight), _ROWS_ROUNDED_AT_ONCE):
        part = slice(start, start + _ROWS_ROUNDED_AT_ONCE)
        rows = _rotated(weight[part].float()) if rotates else weight[part].float()
        # A CPU without VNNI adds the products of each two neighbours in 16 bits, and silently saturates. It
        # cannot if their sum is in range too, which costs less than the usual cure of seven bits.
        largest = torch.maximum(rows.abs().amax(1), (rows[:, :-1:2] + rows[:, 1::2]).abs().amax(1))
        steps = largest.clamp_min(_TINY) / _LARGEST_WEIGHT
        integers[part] = rounded = (rows / steps[:, None]).round_()
        scales[part] = steps / _INPUT_STEPS
        sums[part] = rounded.sum(1) * scales[part]
    page_out(weight)
    return integers, scales, sums


def _rotated(rows: torch.Tensor) -> torch.Tensor:
    """Spreads each outlier over its block, as in QuaRot. Done to both factors, it keeps their product."""
    return (rows.reshape(-1, _ROTATED_BLOCK) @ _hadamard()).view(rows.shape)


@cache
def _hadamard() -> torch.Tensor:
    smallest = torch.tensor([[1.0, 1.0], [1.0, -1.0]])
    return reduce(torch.kron, [smallest] * (_ROTATED_BLOCK.bit_length() - 1)) / _ROTATED_BLOCK**0.5
