"""Additions to transformers' `generate`, where it would miss a NaN or work one row at a time."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from sparkloom_server.executor.failures import NotFinite
from sparkloom_server.inference.engines.generation.sampling import gumbel
from sparkloom_server.models.batching import device_of

# The step of transformers' beam search that picks among all the continuations of a prompt's beams.
_PICKS_BEAMS = "_get_top_k_continuations"


def generate_finite(model: Any, **arguments: Any) -> Any:
    """`model.generate`, which would take NaN for the likeliest token. One look at the device tells."""
    watch = _Watch(device_of(model))
    arguments["logits_processor"] = [watch, *(arguments.get("logits_processor") or ())]
    arguments["stopping_criteria"] = [watch.stops, *(arguments.get("stopping_criteria") or ())]
    written = model.generate(**arguments)
    if watch.failed:
        raise NotFinite
    return written


class _Watch:
    def __init__(self, device: torch.device) -> None:
        self.failed = torch.tensor(False, device=device)

    def __call__(self, ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        # Minus infinity is a ban.
        self.failed = self.failed | ~(scores.amax() < torch.inf)
        # On a GPU, sampling from NaN would break the process.
        return scores.masked_fill(self.failed, 0)

    def stops(self, ids: torch.Tensor, scores: Any, **_: Any) -> torch.Tensor:
        return self.failed.expand(len(ids))


def can_draw_beams(model: Any) -> bool:
    return hasattr(model, _PICKS_BEAMS) and not model.is_remote_code()


@contextmanager
def drawing_beams(model: Any, keys: list[int]) -> Iterator[None]:
    """Makes beam search sample by each prompt's key, and not from one generator for the whole batch."""
    usual = getattr(model, _PICKS_BEAMS)
    generators = [torch.Generator().manual_seed(key) for key in keys]

    def draw(scores: torch.Tensor, count: int, step: int) -> torch.Tensor:
        if scores.is_cpu:
            # The very sample that transformers draws for a prompt alone.
            rows = zip(scores.softmax(-1), generators, strict=True)
            return torch.stack([torch.multinomial(row, count, generator=own) for row, own in rows])
        # With this noise, the largest are such a sample too (Kool, van Hoof and Welling 2019).
        noise = gumbel([(key, step) for key in keys], torch.arange(scores.shape[1], device=scores.device))
        return (scores + noise).topk(count).indices

    def pick(*, accumulated_log_probs: torch.Tensor, **rest: Any) -> Any:
        scores = accumulated_log_probs
        drawn = draw(scores, rest["beams_to_keep"], rest["cur_len"] - rest["decoder_prompt_len"])
        only_drawn = torch.full_like(scores, -torch.inf).scatter_(1, drawn, scores.gather(1, drawn))
        return usual(accumulated_log_probs=only_drawn, **{**rest, "do_sample": False})

    setattr(model, _PICKS_BEAMS, pick)
    try:
        yield
    finally:
        delattr(model, _PICKS_BEAMS)


class NoPromptNGrams:
    """`encoder_no_repeat_ngram_size`, for which transformers reads each row back from the device."""

    def __init__(self, size: int, prompts: torch.Tensor, mask: torch.Tensor, forced_at: set[int]) -> None:
        """At the lengths in `forced_at` a token is forced, which no ban overrules."""
        self._size, self._prompts, self._forced_at = size, prompts.masked_fill(mask == 0, -1), forced_at

    def __call__(self, ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        size, length, vocabulary = self._size, ids.shape[1], scores.shape[1]
        if length < size - 1 or self._prompts.shape[1] < size or length in self._forced_at:
            return scores
        # By prompt, beam, n-gram and token.
        ngrams = self._prompts.unfold(1, size, 1)[:, None]
        ends = ids[:, length - size + 1 :].unflatten(0, (len(ngrams), len(ids) // len(ngrams)))[:, :, None]
        following = ngrams[..., -1]
        repeats = (ngrams[..., :-1] == ends).all(-1) & (following >= 0) & (following < vocabulary)
        # One more column takes all that is not banned.
        banned = scores.new_zeros(len(scores), vocabulary + 1, dtype=torch.bool)
        banned.scatter_(1, torch.where(repeats, following, vocabulary).flatten(0, 1), True)
        return scores.masked_fill(banned[:, :-1], -torch.inf)
