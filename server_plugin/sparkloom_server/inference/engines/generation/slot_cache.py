"""The keys and values of the sequences being written. Each has a slot, so that it can come and go.

A long prefix that several share stays in the prefix cache, and they attend to it together, as in Hydragen
(Juravsky et al. 2024). The rest of a prompt is copied into the slot, and new tokens are written in place.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from functools import cache, partial
from itertools import groupby, pairwise, product
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from sparkloom_server.inference.engines.generation.attention import (
    additive_mask,
    logits_with,
    partial_attention,
)
from sparkloom_server.inference.engines.generation.prefix_cache import PrefixCache, shared_length
from sparkloom_server.models.batching import device_of, upload

# Slots grow by this many tokens at a time.
_GROWTH = 32
# Attending to a part on its own costs more than a copy of fewer tokens does.
_SHORTEST_SHARED_PART = 32


def shared_parts(prompts: list[list[int]], fewest: int = 2) -> list[list[int]]:
    """For each of these sorted prompts: 0, and the end of each part that at least `fewest` of them have."""
    borders = [[0] for _ in prompts]
    groups = [list(range(len(prompts)))]
    while groups:
        rows = groups.pop()
        if len(rows) < fewest:
            continue
        end = shared_length(np.array(prompts[rows[0]]), np.array(prompts[rows[-1]]))
        if end - borders[rows[0]][-1] >= _SHORTEST_SHARED_PART:
            for row in rows:
                borders[row].append(end)
        following = [(row, prompts[row][end]) for row in rows if len(prompts[row]) > end]
        groups += [[row for row, _ in alike] for _, alike in groupby(following, lambda each: each[1])]
    return borders


def _as_index(numbers: np.ndarray, device: torch.device) -> torch.Tensor | slice:
    """A slice if they count up by one, since indexing by that copies nothing."""
    in_a_row = (np.diff(numbers) == 1).all()
    return slice(int(numbers[0]), int(numbers[-1]) + 1) if in_a_row else upload(numbers, device)


class _Part:
    """Tokens that several sequences share, and that stay in the prefix cache."""

    def __init__(self, prefixes: PrefixCache, cells: np.ndarray, device: torch.device) -> None:
        self.cells = cells
        index = _as_index(cells, device)
        read = partial(prefixes.read, cells=index)
        # From a layer to its keys and values. Scattered cells are gathered once, and not at each step.
        self.read = read if isinstance(index, slice) else cache(read)


@dataclass
class _Slot:
    parts: list[_Part]
    # The tokens in the slot itself, and in the whole sequence.
    length: int
    position: int


class SlotCache:
    def __init__(self, model: Any, prefixes: PrefixCache, size: int) -> None:
        self._model, self._prefixes, self._size = model, prefixes, size
        self._device = device_of(model)
        self._slots: list[_Slot] = []
        # For each layer: by slot, key or value, head and token. A mask hides what lies past a slot's end.
        self._layers: dict[int, torch.Tensor] = {}

    @property
    def shared_cells(self) -> list[np.ndarray]:
        return [part.cells for part in self._sharers()]

    def admit(self, paths: list[np.ndarray], borders: list[list[int]]) -> None:
        """Gives the next free slots to prompts that are in the prefix cache."""
        places, held = [], {part.cells.tobytes(): part for part in self._sharers()}

        def part_of(cells: np.ndarray) -> _Part:
            if (key := cells.tobytes()) not in held:
                held[key] = _Part(self._prefixes, cells, self._device)
            return held[key]

        for path, ends in zip(paths, borders, strict=True):
            own = path[ends[-1] :]
            places.append(np.stack([np.full(len(own), len(self._slots)), np.arange(len(own)), own]))
            self._slots.append(_Slot([part_of(path[a:b]) for a, b in pairwise(ends)], len(own), len(path)))
        slots, tokens, cells = upload(np.concatenate(places, 1), self._device)
        longest = max(slot.length for slot in self._slots)
        for layer, stored in self._prefixes.layers.items():
            self._with_room(layer, longest, stored)[slots, :, :, tokens] = stored[cells]

    def keep(self, numbers: list[int]) -> None:
        """Slot i gets the sequence that is in slot `numbers[i]`. Only those past the new end may move."""
        self._slots = slots = [self._slots[number] for number in numbers]
        moves = [(to, source) for to, source in enumerate(numbers) if to != source]
        if self._device.type == "cpu":
            # There, slices are several times as fast as indices.
            for (to, source), stored in product(moves, self._layers.values()):
                stored[to, :, :, : slots[to].length] = stored[source, :, :, : slots[to].length]
        elif moves:
            longest = max(slots[to].length for to, _ in moves)
            targets, sources = upload(moves, self._device).T
            for stored in self._layers.values():
                stored[targets, :, :, :longest] = stored[sources, :, :, :longest]

    def step(self, tokens: list[int]) -> torch.Tensor:
        """Adds a token to each sequence, and gives the logits that follow."""
        device, slots = self._device, self._slots
        facts = [(token, slot.position, slot.length) for token, slot in zip(tokens, slots, strict=True)]
        ids, positions, places = upload(facts, device).T
        rows, longest = torch.arange(len(slots), device=device), 1 + max(slot.length for slot in slots)
        visible = (torch.arange(longest, device=device) <= places[:, None])[:, None, None]
        # Only the first layer shows which type the mask must have.
        mask = cache(partial(additive_mask, visible))
        shared = {part: _as_index(np.array(numbers), device) for part, numbers in self._sharers().items()}

        def attend(
            layer: int, queries: torch.Tensor, states: torch.Tensor, scale: float | None
        ) -> torch.Tensor:
            stored = self._with_room(layer, longest, states[:, 0])
            stored[rows, :, :, places] = states[:, 0]
            keys, values = stored[: len(slots), :, :, :longest].unbind(1)
            # The query heads that share a key head count as the tokens of one head.
            grouped = queries[:, 0].unflatten(1, (keys.shape[1], -1))
            if shared:
                own = partial_attention(grouped, keys, values, mask(keys.dtype), scale)
                output = self._with_shared(layer, grouped, *own, shared, scale).to(keys.dtype)
            else:
                output = functional.scaled_dot_product_attention(
                    grouped, keys, values, mask(keys.dtype), scale=scale
                )
            return output.reshape(queries.shape)

        logits = logits_with(self._model, attend, ids[:, None], positions[:, None], 0)
        for slot in slots:
            slot.length += 1
            slot.position += 1
        return logits

    def _with_shared(
        self,
        layer: int,
        queries: torch.Tensor,
        output: torch.Tensor,
        divisor: torch.Tensor,
        shared: dict[_Part, torch.Tensor | slice],
        scale: float | None,
    ) -> torch.Tensor:
        for part, rows in shared.items():
            keys, values = part.read(layer)
            together = queries[rows].transpose(0, 1).flatten(1, 2)
            found, weight = (
                each[0].unflatten(1, (-1, queries.shape[2])).transpose(0, 1)
                for each in partial_attention(together[None], keys[None], values[None], None, scale)
            )
            output[rows] = output[rows].lerp(found, (weight - divisor[rows]).sigmoid()[..., None])
            divisor[rows] = divisor[rows].logaddexp(weight)
        return output

    def _sharers(self) -> dict[_Part, list[int]]:
        """The slots that have each part."""
        numbers = defaultdict(list)
        for number, slot in enumerate(self._slots):
            for part in slot.parts:
                numbers[part].append(number)
        return numbers

    def _with_room(self, layer: int, length: int, like: torch.Tensor) -> torch.Tensor:
        if layer not in self._layers:
            self._layers[layer] = like.new_zeros(self._size, *like.shape[1:3], 0, like.shape[3])
        if length > (present := self._layers[layer].shape[3]):
            more = max(length + _GROWTH, length * 5 // 4) - present
            self._layers[layer] = functional.pad(self._layers[layer], (0, 0, 0, more))
        return self._layers[layer]
