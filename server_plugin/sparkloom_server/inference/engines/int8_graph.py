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
    spans, factors, zeros = scales_of(inputs)
    rounded = torch.fake_quantize_per_tensor_affine(inputs * factors + zeros, 1.0, 0, 0, 255)
    outputs = (zeros * sums.neg() + functional.linear(rounded, weight.float() * scales[:, None])) * spans
    return outputs if bias is None else outputs + bias.float()


def sum_keys_in_order(graph: Any, config: Any) -> None:
    """Has each softmax run down columns, so that padding only adds zeros to the end of its sums.

    Along a row, the order of a sum depends on the batch's width. Its last bit then does too, which int8's
    rounding makes as large as its error. This also spares compiling fused attention for each new shape.
    """
    from openvino import opset13 as ops

    def transposed(scores: Any) -> Any:
        return ops.transpose(scores, [0, 1, 3, 2])

    scale = ops.constant(np.float32((config.hidden_size // config.num_attention_heads) ** -0.5))
    for node in graph.get_ordered_ops():
        if node.get_type_name() == "Softmax":
            node.output(0).replace(transposed(ops.softmax(transposed(node.input_value(0)), 2)).output(0))
        elif node.get_type_name() == "ScaledDotProductAttention":
            queries, keys, values, mask, *_ = node.input_values()
            # In these models it hides the same keys from every query.
            mask = transposed(ops.gather(mask, [0], 2))
            if mask.get_element_type().get_type_name() == "boolean":
                mask = ops.select(mask, np.float32(0), np.finfo(np.float32).min)
            shares = ops.softmax(ops.matmul(keys, queries, False, True) * scale + mask, 2)
            node.output(0).replace(ops.matmul(shares, values, True, False).output(0))
