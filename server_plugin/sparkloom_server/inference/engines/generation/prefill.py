"""Reading prompts into the prefix cache. Only the tokens that it lacks are computed, with no padding."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache as once
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from sparkloom_server.inference.engines.generation import images
from sparkloom_server.inference.engines.generation.attention import additive_mask, logits_with
from sparkloom_server.inference.engines.generation.prefix_cache import PrefixCache, shared_length
from sparkloom_server.models.batching import device_of, to_device, tokens_per_batch, upload
from sparkloom_server.models.pictured import Pictured

# A pass attends in this many blocks. Each token pays for all the keys of its block, visible or not.
_BLOCKS_IN_A_PASS = 8


@dataclass(frozen=True)
class _Span:
    """Tokens of one prompt that are to be computed."""

    ids: Sequence[int]
    # The cells of the prompt, up to the last of those tokens.
    path: np.ndarray
    # Gives those of the whole prompt, if it has images.
    embeddings: Callable[[], torch.Tensor] | None = None

    @property
    def start(self) -> int:
        return len(self.path) - len(self.ids)


def prefill(
    model: Any, cache: PrefixCache, prompts: Sequence[list[int]], keep: Iterable[np.ndarray] = ()
) -> tuple[list[np.ndarray], torch.Tensor]:
    """Each prompt's path, and the logits that follow it. It is quickest if like prompts are neighbours."""
    placed, budget = cache.place(prompts, keep), tokens_per_batch(device_of(model))
    size = budget // _BLOCKS_IN_A_PASS
    spans, computed = [], set[int]()
    for prompt, (path, known) in zip(prompts, placed, strict=True):
        # The last token is computed even if it is known, for its logits.
        first = len(path) if path[-1] in computed else min(known, len(path) - 1)
        computed.update(path[first:].tolist())
        embed = once(partial(images.embeddings, model, prompt)) if isinstance(prompt, Pictured) else None
        starts = range(first, len(path), size)
        spans += [_Span(prompt[at : at + size], path[: at + size], embed) for at in starts]
    ends = [int(path[-1]) for path, _ in placed]
    passes = [_read(model, cache, blocks, set(ends)) for blocks in _passes(_blocks(spans, size), budget)]
    rows = {cell: row for row, cell in enumerate(cell for cells, _ in passes for cell in cells)}
    logits = passes[0][1] if len(passes) == 1 else torch.cat([each for _, each in passes])
    order = upload([rows[cell] for cell in ends], logits.device)
    return [path for path, _ in placed], logits.index_select(0, order)


def _blocks(spans: list[_Span], size: int) -> Iterator[list[_Span]]:
    """Spans that attend together, since they have all but a few keys in common."""
    block, keys = list[_Span](), 0
    for span in spans:
        if block:
            keys += len(span.path) - min(span.start, shared_length(span.path, block[-1].path))
        if keys > size:
            yield block
            block = []
        keys = keys if block else len(span.ids)
        block.append(span)
    yield block


def _passes(blocks: Iterable[list[_Span]], budget: int) -> Iterator[list[list[_Span]]]:
    together, tokens = list[list[_Span]](), 0
    for block in blocks:
        count = sum(len(span.ids) for span in block)
        if tokens + count > budget:
            yield together
            together, tokens = [], 0
        together.append(block)
        tokens += count
    yield together


def _read(
    model: Any, cache: PrefixCache, blocks: list[list[_Span]], ends: set[int]
) -> tuple[list[int], torch.Tensor]:
    """One forward pass. Gives its cells that are among `ends`, and their logits."""
    device, spans = device_of(model), [span for block in blocks for span in block]
    cells = np.concatenate([span.path[span.start :] for span in spans])
    # Never none, which some kernels refuse.
    wanted = [row for row, cell in enumerate(cells.tolist()) if cell in ends] or [0]
    ids = [token for span in spans for token in span.ids]
    written = upload(cells, device)
    views = [[to_device(torch.from_numpy(each), device) for each in _view(cache, block)] for block in blocks]

    def attend(layer: int, queries: torch.Tensor, states: torch.Tensor, scale: float | None) -> torch.Tensor:
        cache.write(layer, written, states[0])
        # The query heads that share a key head count as rows. Were the keys repeated across heads instead,
        # CUDA's kernel would give the last of 65, 129 or 193 queries the mask of the first.
        grouped = queries[0].unflatten(1, (states.shape[3], -1)).permute(2, 1, 0, 3)
        outputs = []
        for part, view in zip(grouped.split([len(mask) for _, mask in views], 2), views, strict=True):
            if view[1].dtype == torch.bool:
                view[1] = additive_mask(view[1], part.dtype)
            keys, values = (each.expand(len(part), -1, -1, -1) for each in cache.read(layer, view[0]))
            output = functional.scaled_dot_product_attention(part, keys, values, view[1], scale=scale)
            outputs.append(output.permute(2, 1, 0, 3))
        return torch.cat(outputs).flatten(1, 2)[None]

    tokens, positions = upload([ids, cache.positions[cells]], device).split(1)
    if min(ids) < 0:
        tokens = torch.cat([_embedded(model, span) for span in spans])[None]
    return cells[wanted].tolist(), logits_with(model, attend, tokens, positions, upload(wanted, device))


def _embedded(model: Any, span: _Span) -> torch.Tensor:
    """An image that the cache holds already is not encoded again."""
    if span.embeddings and min(span.ids) < 0:
        return span.embeddings()[span.start : len(span.path)]
    return model.get_input_embeddings()(upload(span.ids, device_of(model)))


def _view(cache: PrefixCache, block: list[_Span]) -> tuple[np.ndarray, np.ndarray]:
    """The cells that a block attends to, and which of them each of its tokens sees."""
    cells = np.unique(np.concatenate([span.path for span in block]))
    # In the order of the text, so that sums round alike wherever the cells happen to lie.
    cells = cells[np.argsort(cache.positions[cells], kind="stable")]
    positions = cache.positions[cells]
    visible = [
        (span.path.take(positions, mode="clip") == cells)
        & (positions <= np.arange(span.start, len(span.path))[:, None])
        for span in block
    ]
    return cells, np.concatenate(visible)
