"""Dropout on a CPU with masks from NumPy, since torch's own take a tenth of a small model's step."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from sparkloom_server import torch_versions

# A mode is off inside the functions that it sees, but these go on to call dropout. A layer that the backward
# pass computes again must draw the same masks.
_CALLERS = {
    torch.Tensor.backward,
    torch.autograd.backward,
    torch.autograd.grad,
    functional.multi_head_attention_forward,
}


class FastDropout(TorchFunctionMode):
    """Acts only in the thread that enters it. Enter it around both the forward and the backward pass."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is functional.dropout:
            return _dropout(*args, **kwargs)
        if func is functional.scaled_dot_product_attention:
            return _attention(*args, **kwargs)
        if func in _CALLERS:
            with self:
                return torch_versions.find("redispatch")(func, types, args, kwargs)
        return func(*args, **kwargs)


def takes_fast_dropout(model: torch.nn.Module) -> bool:
    """Whether it has dropout. Many of transformers' layers hold only a rate, such as `attention_dropout`."""
    return torch_versions.find("redispatch") is not None and any(
        isinstance(rate, float) and rate > 0
        for layer in model.modules()
        for name, rate in vars(layer).items()
        if "dropout" in name or (name == "p" and isinstance(layer, torch.nn.Dropout))
    )


def _dropout(values: torch.Tensor, p: float, training: bool = True, inplace: bool = False) -> torch.Tensor:
    if not (training and 0 < p < 1 and values.numel()):
        return functional.dropout(values, p, training, inplace)
    # Seeded by torch, so that a resumed step or a recomputed layer draws the same mask.
    seed, count = int(torch.randint(1 << 62, ())), values.numel()
    draws = np.random.SFC64(seed).random_raw((count + 1) // 2).view(np.uint32)[:count]
    kept = torch.from_numpy((draws < round((1 - p) * 2**32)).view(np.uint8)).view(values.shape)
    factors = kept.to(values.dtype).div_(1 - p)
    return values.mul_(factors) if inplace else values * factors


def _attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> torch.Tensor:
    """What torch computes on a CPU once there is dropout: the whole matrix of scores, in fp32."""
    if not dropout_p:
        return functional.scaled_dot_product_attention(query, key, value, attn_mask, 0, is_causal, **options)
    dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else query.dtype
    wide = torch.promote_types(dtype, torch.float32)
    query, key, value = (each.to(dtype).to(wide) for each in (query, key, value))
    if options.get("enable_gqa"):
        key, value = (each.repeat_interleave(query.size(-3) // each.size(-3), -3) for each in (key, value))
    if is_causal:
        attn_mask = torch.ones(query.size(-2), key.size(-2), dtype=torch.bool).tril()
    if attn_mask is not None:
        is_added = attn_mask.is_floating_point()
        attn_mask = attn_mask.to(dtype) if is_added else torch.where(attn_mask, 0.0, -torch.inf)
    root = (options.get("scale") or query.size(-1) ** -0.5) ** 0.5
    with torch.autocast("cpu", enabled=False):
        scores = (query * root) @ (key.mT * root)
        if attn_mask is None:
            weights = scores.softmax(-1)
        elif (blind := attn_mask.isneginf().all(-1, keepdim=True)).any():
            # A query that may see no key, such as padding on the left, gives zeros and not NaN.
            weights = (scores + attn_mask.masked_fill(blind, 0)).softmax(-1) * ~blind
        else:
            weights = scores.add_(attn_mask).softmax(-1)
        return (_dropout(weights, dropout_p) @ value).to(dtype)
