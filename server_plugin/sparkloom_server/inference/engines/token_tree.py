"""A causal model's batch as a tree of tokens, which has no padding and holds a shared prefix once.

Only attention needs rows. All other layers see the tree's tokens as one sequence, and give the same loss and
gradients as for the padded batch.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch.nn import functional

from sparkloom_server.inference.engines.own_attention import (
    CAUSAL_TYPES,
    attending,
    has_plain_attention,
    is_checkpointing,
    is_stock,
)
from sparkloom_server.models.batching import Batch

# Up to this length, the backward pass of attention takes several times as long in bf16 as in fp32.
_SHORT_ROW = 128


@contextmanager
def as_tree(model: Any, inputs: Batch, wanted: torch.Tensor) -> Iterator[tuple[Batch, Any]]:
    """Gives the inputs to call the model with, and the index of the `wanted` tokens in its output."""
    if not _fits(model, inputs, wanted):
        yield inputs, wanted
        return
    tree = _Tree(inputs["input_ids"], inputs["attention_mask"].bool())
    with attending(model, tree.attend):
        yield tree.inputs, (0, tree.places[wanted])


def _fits(model: Any, inputs: Batch, wanted: torch.Tensor) -> bool:
    if inputs.keys() - {"use_cache"} != {"input_ids", "attention_mask"} or not wanted.is_cpu:
        return False
    # Checkpointing would run a layer again after we have put its attention back.
    if not is_stock(model, CAUSAL_TYPES) or is_checkpointing(model):
        return False
    real = inputs["attention_mask"].bool()
    padded_on_right = real.equal(real.cummin(1).values)
    return bool(padded_on_right and real.any() and real[wanted].all() and has_plain_attention(model))


class _Tree:
    def __init__(self, ids: torch.Tensor, real: torch.Tensor) -> None:
        # Once sorted, a row shares its longest prefix with the row above it.
        rows, row_numbers = ids.masked_fill(~real, -1).unique(dim=0, return_inverse=True)
        self._is_new = rows >= 0
        self._is_new[1:] &= (rows[1:] != rows[:-1]).cummax(1).values
        numbers = self._is_new.flatten().cumsum(0).view_as(rows) - 1
        # Any other cell takes the last new token above it. No real token attends to a cell of padding.
        self._cells = (numbers * self._is_new).cummax(0).values
        self.places = self._cells[row_numbers]
        positions = self._is_new.nonzero()[None, :, 1]
        self.inputs = {"input_ids": rows[self._is_new][None], "position_ids": positions, "use_cache": False}

    def attend(
        self,
        _module: Any,
        queries: torch.Tensor,
        keys: torch.Tensor,
        values: torch.Tensor,
        _mask: None,
        *,
        scaling: float | None = None,
        dropout: float = 0.0,
        **_: Any,
    ) -> torch.Tensor:
        with torch.autocast("cpu", enabled=False) if self._cells.shape[1] <= _SHORT_ROW else nullcontext():
            attended = functional.scaled_dot_product_attention(
                self._in_rows(queries),
                self._in_rows(keys),
                self._in_rows(values),
                dropout_p=dropout,
                is_causal=True,
                scale=scaling,
                enable_gqa=True,
            )
        by_cell = attended.transpose(1, 2).flatten(0, 1)
        return by_cell.index_select(0, self._is_new.flatten().nonzero()[:, 0])[None].to(values.dtype)

    def _in_rows(self, states: torch.Tensor) -> torch.Tensor:
        # In fp32, since the backward pass sums a shared token's gradients here.
        by_token = states.squeeze(0).transpose(0, 1).float()
        return by_token.index_select(0, self._cells.flatten()).unflatten(0, self._cells.shape).transpose(1, 2)
