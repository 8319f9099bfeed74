"""A BERT-like classifier reads only its last layer's first token, so that layer need compute no other.

This spares five sixths of one layer, in training and in inference, and gives the same logits and gradients.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.nn import functional

from sparkloom_server.inference.engines.own_attention import is_checkpointing, is_stock
from sparkloom_server.models.batching import Batch


def classifier_logits(model: Any, inputs: Batch) -> torch.Tensor:
    """`model(**inputs).logits`, for inputs padded on the right."""
    config = model.config
    # Checkpointing would run the layer again after we have put it back; remote code may read any token.
    usual = is_stock(model, _SHORTCUTS) and not is_checkpointing(model)
    if not usual or getattr(config, "is_decoder", False):
        return model(**inputs).logits
    stack, forward = _SHORTCUTS[config.model_type]
    last = model.base_model.get_submodule(stack)[-1]
    last.forward = partial(forward, last, inputs["attention_mask"].bool()[:, None, None])
    try:
        return model(**inputs).logits
    finally:
        del last.forward


def _bert_layer(layer: Any, visible: torch.Tensor, states: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
    own, first = layer.attention.self, states[:, :1]
    attended = _attend(own, own.query(first), own.key(states), own.value(states), visible)
    return layer.feed_forward_chunk(layer.attention.output(attended, first))


def _distilbert_layer(
    layer: Any, visible: torch.Tensor, states: torch.Tensor, *_: Any, **__: Any
) -> torch.Tensor:
    own, first = layer.attention, states[:, :1]
    attended = _attend(own, own.q_lin(first), own.k_lin(states), own.v_lin(states), visible)
    mixed = layer.sa_layer_norm(own.out_lin(attended) + first)
    return layer.output_layer_norm(layer.ffn(mixed) + mixed)


def _attend(
    attention: Any, query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, visible: torch.Tensor
) -> torch.Tensor:
    by_head = (
        each.unflatten(-1, (-1, attention.attention_head_size)).transpose(1, 2)
        for each in (query, keys, values)
    )
    dropout = attention.dropout.p if attention.training else 0.0
    attended = functional.scaled_dot_product_attention(*by_head, attn_mask=visible, dropout_p=dropout)  # type: ignore[misc]
    return attended.transpose(1, 2).flatten(2)


_SHORTCUTS: dict[str, tuple[str, Callable[..., torch.Tensor]]] = {
    **dict.fromkeys(
        ("bert", "roberta", "xlm-roberta", "camembert", "electra"), ("encoder.layer", _bert_layer)
    ),
    "distilbert": ("transformer.layer", _distilbert_layer),
}
