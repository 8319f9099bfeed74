"""transformers' own `generate`, for beam search and for models that the running batch does not fit."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from itertools import groupby
from typing import Any

import torch

from sparkloom_server.inference.engines.generation.sampling import Sampler, Sequence
from sparkloom_server.models.batching import device_of, id_lists, pad, padding_mask

# Ways of sampling in a model's generation config that only transformers implements.
_OTHER_SAMPLING = {"top_h", "epsilon_cutoff", "eta_cutoff", "watermarking_config"}
# In transformers 5.27, their cached state gives wrong tokens in a batch of several rows.
_MIXES_ROWS = {"rwkv"}


def write(model: Any, sequences: list[Sequence], sampler: Sampler, pad_token_id: int, rows: int) -> None:
    """With beams, `sequences` holds each prompt's sequences one after another."""
    settings = sampler.settings
    per_prompt = settings.num_return_sequences if settings.num_beams > 1 else 1
    # Such sampling draws on torch's global generator, so a prompt repeats its sample only when alone.
    alone = settings.do_sample and (settings.num_beams > 1 or bool(_OTHER_SAMPLING & settings.others.keys()))
    size = 1 if alone or model.config.model_type in _MIXES_ROWS else max(1, rows // settings.num_beams)
    device = device_of(model)
    for batch in _batches(model, sequences, sampler, size * per_prompt):
        prompts, left = id_lists([d.prompt for d in batch[::per_prompt]]), not model.config.is_encoder_decoder
        width = max(len(sequence.start) for sequence in batch)
        arguments = {
            **settings.for_generate(),
            "input_ids": pad(prompts, pad_token_id, left=left).to(device),
            "attention_mask": padding_mask(prompts, left=left).to(device),
            "pad_token_id": pad_token_id,
            "max_new_tokens": batch[0].limit,
            "max_length": None,
            "num_return_sequences": per_prompt,
            "return_dict_in_generate": False,
            "do_sample": False,
            "stop_strings": None,
            "stopping_criteria": [_StopStrings(sampler, width)] if settings.stop_strings else None,
        }
        if alone:
            arguments.update(settings.for_sampling())
        elif settings.do_sample or sampler.guides:
            picks = _OurPicks(sampler, batch)
            arguments.update(logits_processor=[picks], stopping_criteria=[picks.finished])
        with torch.random.fork_rng([device] if device.type == "cuda" else [], enabled=alone):
            if alone:
                torch.manual_seed(batch[0].key)
            written = model.generate(**arguments)[:, width:].tolist()
        for sequence, tokens in zip(batch, written, strict=True):
            for token in tokens:
                if not sequence.finish_reason:
                    sampler.add(sequence, token)
            sequence.finish_reason = sequence.finish_reason or "length"


def _batches(model: Any, sequences: list[Sequence], sampler: Sampler, size: int) -> Iterator[list[Sequence]]:
    settings = sampler.settings
    # These rules would count padding on the left as part of the text.
    counts_padding = (
        settings.no_repeat_ngram_size or settings.min_length or settings.forced_bos_token_id is not None
    ) or settings.others

    def shape(sequence: Sequence) -> tuple[int, int]:
        return sequence.limit, len(sequence.start) if counts_padding or not _takes_padding(model) else 0

    for _, group in groupby(sequences, shape):
        alike = list(group)
        yield from (alike[start : start + size] for start in range(0, len(alike), size))


def _takes_padding(model: Any) -> bool:
    """Whether padding on the left leaves a prompt's positions as they are."""
    return "position_ids" in inspect.signature(model.forward).parameters


class _OurPicks:
    """Makes greedy decoding take the token that the running batch would pick."""

    def __init__(self, sampler: Sampler, sequences: list[Sequence]) -> None:
        self._sampler, self._sequences = sampler, sequences

    def __call__(self, ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        rows = [row for row, sequence in enumerate(self._sequences) if not sequence.finish_reason]
        running = [self._sequences[row] for row in rows]
        picked = self._sampler.pick(running, scores[rows]) if rows else []
        for sequence, token in zip(running, picked, strict=True):
            self._sampler.add(sequence, token)
        forced = torch.zeros_like(scores)
        forced[rows, picked] = 1
        return forced

    def finished(self, ids: torch.Tensor, scores: Any, **_: Any) -> torch.Tensor:
        return torch.tensor([bool(each.finish_reason) for each in self._sequences], device=ids.device)


class _StopStrings:
    """Unlike transformers' own, needs no table of the whole vocabulary, which takes seconds to build."""

    def __init__(self, sampler: Sampler, width: int) -> None:
        self._sampler, self._width = sampler, width

    def __call__(self, ids: torch.Tensor, scores: Any, **_: Any) -> torch.Tensor:
        stopped = [self._sampler.has_stop_string(row) for row in ids[:, self._width - 1 :].tolist()]
        return torch.tensor(stopped, device=ids.device)
