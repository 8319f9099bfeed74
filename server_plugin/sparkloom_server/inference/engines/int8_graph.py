"""A quantized encoder as a graph that OpenVINO runs fast, and in which no row depends on its batch."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from sparkloom_server.inference.engines.int8 import Int8Linear, rounded_weight, scales_of
from sparkloom_server.inference.engines.onednn import linear_layers


@contextmanager
def traceable(model: Any) -> Iterator[None]:
    """Has it take a batch in one pass, and its quantized layers use only operations that OpenVINO knows."""
    forwards, in_passes = {}, vars(model).pop("rounds_activations", False)
    try:
        for layer, weight, bias in linear_layers(model):
            if isinstance(layer.forward, Int8Linear):
                forwards[layer] = layer.forward
                layer.forward = partial(_linear, *rounded_weight(weight, rotates=False), bias)
        yield
    finally:
        model.rounds_activations = in_passes
        for layer, forward in forwards.items():
            layer.forward = forward


def _linear(
    weight: torch.Tensor,
    scales: torch.Tensor,
    sums: torch.Tensor,
    bias: torch.Tensor | None,
    inputs: torch.Tensor,
) -> torch.Tensor:
    """`Int8Linear`'s arithmetic, in the pattern that OpenVINO turns into a product of integers."""
    bias = torch.zeros(len(weight)) if bias is None else bias.float()
    if inputs.dim() != 3 or torch.backends.cpu.get_cpu_capability() == "AVX512":
        rounded, spans, zeros = _rounded(inputs, -1)
        products = functional.linear(rounded, weight.float() * scales[:, None])
        return (zeros * sums.neg() + products) * spans + bias
    # With AVX2 alone, its product of integers is no faster than fp32. Its convolution is over twice as fast.
    rounded, spans, zeros = _rounded(inputs.transpose(1, 2), 1)
    # Dividing by the sums first leaves one chain of operations, which is fused in the convolution's layout.
    sums = torch.where(sums == 0, scales * 1e-3, sums)
    products = functional.conv1d(rounded, weight[..., None].float() * (scales / sums)[:, None, None])
    return ((products - zeros) * sums[:, None] * spans + bias[:, None]).transpose(1, 2)


def _rounded(inputs: torch.Tensor, axis: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    spans, factors, zeros = (each.unsqueeze(axis) for each in scales_of(inputs, axis))
    return torch.fake_quantize_per_tensor_affine(inputs * factors + zeros, 1.0, 0, 0, 255), spans, zeros


def rewrite(graph: Any, config: Any) -> None:
    """Changes what OpenVINO has made of the trace."""
    for node in graph.get_ordered_ops():
        if (kind := node.get_type_name()) in ("ScaledDotProductAttention", "Softmax"):
            summed = _summed_in_order(node, config.hidden_size // config.num_attention_heads)
            node.output(0).replace(summed.output(0))
        elif kind == "Gelu":
            _keep_layout_across(node)
    graph.validate_nodes_and_infer_types()


def _summed_in_order(node: Any, head_size: int) -> Any:
    """The same with a softmax down columns, so that padding only adds zeros to the end of its sums.

    Along a row, the order of a sum depends on the batch's width. Its last bit then does too, which int8's
    rounding makes as large as its error. This also spares compiling fused attention for each new shape.
    """
    from openvino import opset13 as ops

    def transposed(scores: Any) -> Any:
        return ops.transpose(scores, [0, 1, 3, 2])

    if node.get_type_name() == "Softmax":
        return transposed(ops.softmax(transposed(node.input_value(0)), 2))
    queries, keys, values, mask, *_ = node.input_values()
    # In these models it hides the same keys from every query.
    mask = transposed(ops.gather(mask, [0], 2))
    if mask.get_element_type().get_type_name() == "boolean":
        mask = ops.select(mask, np.float32(0), np.finfo(np.float32).min)
    scores = ops.matmul(keys, queries, False, True) * ops.constant(np.float32(head_size**-0.5)) + mask
    return ops.matmul(ops.softmax(scores, 2), values, True, False)


def _keep_layout_across(activation: Any) -> None:
    """Between two convolutions, the widest tensor need not be transposed and back."""
    source = activation.input_value(0).get_node()
    readers = [each.get_node() for each in activation.output(0).get_target_inputs()]
    if [each.get_type_name() for each in (source, *readers)] == ["Transpose"] * 2:
        activation.input(0).replace_source_output(source.input_value(0))
        readers[0].output(0).replace(activation.output(0))
