"""The keys and values of prompts, held once however many prompts begin alike.

A trie of tokens that forgets the least recently used, as in RadixAttention (Zheng et al. 2024).
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

_ROOT = -1
_FEWEST_NEW_CELLS = 256


def most_bytes() -> int:
    return int(float(os.environ.get("SPARKLOOM_PREFIX_CACHE_MB", "256")) * 1e6)


def token_bytes(model: Any) -> int:
    """Of one token's keys and values, in all layers."""
    config = model.config.get_text_config(decoder=True)
    # Some models, such as Gemma 4, state these sizes only for each layer.
    config = config.per_layer_config[0] if getattr(config, "is_heterogeneous", False) else config
    heads = getattr(config, "num_attention_heads", None) or 1
    head_size = getattr(config, "head_dim", None) or getattr(config, "hidden_size", 1024) // heads
    width = head_size * (getattr(config, "num_key_value_heads", None) or heads)
    return 2 * getattr(config, "num_hidden_layers", 32) * width * model.dtype.itemsize


def shared_length(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    different = np.flatnonzero(first[:length] != second[:length])
    return int(different[0]) if len(different) else length


class PrefixCache:
    """Each token has a *cell*, its row in every layer's tensor. A prompt's *path* lists its tokens' cells."""

    def __init__(self, model: Any, *, lasting: bool) -> None:
        """Only for a model whose weights never change may it last from one call to the next."""
        self._most_cells = most_bytes() // token_bytes(model)
        self._lasting = lasting
        self._clear()

    def _clear(self) -> None:
        # From a cell and the token that follows it to that token's cell, and back.
        self._cells: dict[tuple[int, int], int] = {}
        self._edges: dict[int, tuple[int, int]] = {}
        self._free: list[int] = []
        self._clock = 0
        self._used_at = np.zeros(0, np.int64)
        self.positions = np.zeros(0, np.int64)
        # For each layer: by cell, key or value, and head.
        self.layers: dict[int, torch.Tensor] = {}

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """After a failure, cells may be listed that were never written."""
        keep = False
        try:
            yield
            keep = self._lasting and len(self.positions) <= self._most_cells
        finally:
            if not keep:
                self._clear()

    def place(self, prompts: Sequence[list[int]], keep: Iterable[np.ndarray]) -> list[tuple[np.ndarray, int]]:
        """Each prompt's path, and how many of its cells are already written or in an earlier prompt's path.

        The cells of these prompts and of `keep` stay, even if the cache must pass its bound for that.
        """
        self._clock += 1
        common = self._follow([], prompts[0][: shared_length(np.array(min(prompts)), np.array(max(prompts)))])
        paths = [self._follow(common.copy(), prompt) for prompt in prompts]
        used = [*common, *(cell for path in paths for cell in path[len(common) :])]
        for cells in (*keep, np.array(used, np.int64)):
            self._used_at[cells] = self._clock
        placed = []
        for prompt, path in zip(prompts, paths, strict=True):
            known = len(self._follow(path, prompt))
            for token in prompt[known:]:
                path.append(self._add((path[-1] if path else _ROOT, token), len(path)))
            placed.append((np.array(path), known))
        return placed

    def write(self, layer: int, cells: torch.Tensor, states: torch.Tensor) -> None:
        old = self.layers.get(layer, states[:0])
        if len(old) < len(self.positions):
            # A tensor made in inference mode could never be written outside it.
            with torch.inference_mode(False):
                self.layers[layer] = states.new_empty(len(self.positions), *states.shape[1:])
            self.layers[layer][: len(old)] = old
        self.layers[layer].index_copy_(0, cells, states)

    def read(self, layer: int, cells: torch.Tensor | slice) -> tuple[torch.Tensor, ...]:
        """Keys and values, each by head and cell. Those of a slice are no copies."""
        stored = self.layers[layer]
        states = stored[cells] if isinstance(cells, slice) else stored.index_select(0, cells)
        return states.permute(1, 2, 0, 3).unbind()

    def _follow(self, path: list[int], prompt: Sequence[int]) -> list[int]:
        cell: int | None = path[-1] if path else _ROOT
        for token in prompt[len(path) :]:
            if (cell := self._cells.get((cell, token))) is None:  # type: ignore[arg-type]
                break
            path.append(cell)
        return path

    def _add(self, edge: tuple[int, int], position: int) -> int:
        if not self._free and len(self.positions) >= self._most_cells:
            self._evict()
        if not self._free:
            self._grow()
        cell = self._cells[edge] = self._free.pop()
        self._edges[cell], self._used_at[cell], self.positions[cell] = edge, self._clock, position
        return cell

    def _evict(self) -> None:
        # A token is used whenever a later one of its prompt is, so in this order none outlives its prefix.
        oldest = np.lexsort((-self.positions, self._used_at))[: 1 + len(self.positions) // 8]
        self._free = oldest[self._used_at[oldest] < self._clock].tolist()
        for cell in self._free:
            del self._cells[self._edges.pop(cell)]

    def _grow(self) -> None:
        size = len(self.positions)
        more = max(_FEWEST_NEW_CELLS, size // 2)
        more = min(more, self._most_cells - size) if size < self._most_cells else more
        self._used_at, self.positions = (np.pad(each, (0, more)) for each in (self._used_at, self.positions))
        self._free = list(reversed(range(size, size + more)))
