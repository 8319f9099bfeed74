"""fp32 matrix products by oneDNN, on the CPUs where torch's default is slow."""

from __future__ import annotations

from functools import cache, partial
from typing import Any

import torch

from sparkloom_server.torch_versions import find

# oneDNN builds a kernel for each new shape, which a smaller product does not repay.
_FEWEST_WEIGHTS, _FEWEST_ROWS = 1 << 16, 16


@cache
def prefers_onednn() -> bool:
    """torch multiplies with Intel's MKL, which leaves the AVX-512 of an AMD CPU unused."""
    is_amd = "AMD" in torch.cpu.get_capabilities().get("cpu_name", "")
    # With AVX2 alone, tuning a whole model takes oneDNN a tenth longer than MKL.
    has_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return is_amd and has_avx512 and find("onednn_linear") is not None


def product(left: torch.Tensor, right: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """`left @ right + bias`, for matrices in fp32."""
    # oneDNN's operator has no gradient of its own.
    is_recorded = torch.is_grad_enabled() and (left.requires_grad or right.requires_grad)
    if prefers_onednn() and left.is_cpu and len(left) >= _FEWEST_ROWS and left.numel() and not is_recorded:
        # A factor with gaps, such as each row's first token, would get a kernel hundreds of times as slow.
        dense = right if right.T.is_contiguous() else right.contiguous()
        return find("onednn_linear")(left, dense.T, bias, "none", [], "")
    return left @ right if bias is None else torch.addmm(bias, left, right)


def speed_up_products(model: torch.nn.Module) -> None:
    """Has its large fp32 linear layers use `product`, in the backward pass too."""
    from transformers.pytorch_utils import Conv1D

    layer: Any
    for layer in model.modules() if prefers_onednn() else ():
        if type(layer) in (torch.nn.Linear, Conv1D) and "forward" not in vars(layer):
            weight = layer.weight
            if weight.is_cpu and weight.dtype == torch.float32 and weight.numel() >= _FEWEST_WEIGHTS:
                layer.forward = partial(_forward, layer)


def _forward(layer: Any, inputs: torch.Tensor) -> torch.Tensor:
    if inputs.dtype != torch.float32 or torch.is_autocast_enabled("cpu"):
        return type(layer).forward(layer, inputs)
    # Conv1D holds its weight the other way round.
    is_linear = isinstance(layer, torch.nn.Linear)
    outputs = _Linear.apply(inputs.reshape(-1, inputs.shape[-1]), layer.weight, layer.bias, is_linear)
    return outputs.view(*inputs.shape[:-1], outputs.shape[-1])


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, rows: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, by_output: bool
    ) -> torch.Tensor:
        # Only a trained weight's gradient needs the rows, which would otherwise take memory for nothing.
        context.save_for_backward(rows if weight.requires_grad else None, weight)
        context.by_output = by_output
        return product(rows, weight.T if by_output else weight, bias)

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        [gradient], (rows, weight) = gradients, context.saved_tensors
        of_rows, of_weight, of_bias, _ = context.needs_input_grad
        outer, inner = (gradient, rows) if context.by_output else (rows, gradient)
        return (
            product(gradient, weight if context.by_output else weight.T) if of_rows else None,
            product(outer.T, inner) if of_weight else None,
            gradient.sum(0) if of_bias else None,
            None,
        )
