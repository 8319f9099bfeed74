"""From prompts to completions: making the sequences, batching them, and choosing a loop."""

from __future__ import annotations

import secrets
from collections.abc import Iterator
from itertools import compress
from typing import Any

import numpy as np
import torch

from sparkloom_protos.v1.inference_pb2 import InferenceOptions
from sparkloom_server.inference.engines.generation import fixed_batches, next_logits, running_batch
from sparkloom_server.inference.engines.generation.choices import (
    BRANCHES_IN_A_ROUND,
    Spellings,
    choice_probabilities,
)
from sparkloom_server.inference.engines.generation.json_guide import JsonGuides
from sparkloom_server.inference.engines.generation.prefix_cache import PrefixCache, shared_length, token_bytes
from sparkloom_server.inference.engines.generation.sampling import Sampler, Sequence, text_after
from sparkloom_server.inference.engines.token_logits import TokenLogits
from sparkloom_server.models.backend import Completion
from sparkloom_server.models.batching import device_of, digest
from sparkloom_server.models.decoding import DecodingSettings, Prompts, for_causal_model
from sparkloom_server.models.pictured import true_ids
from sparkloom_server.models.positions import forget_frequencies, steady_length

# Sequences written at once, unless their keys and values would pass the second limit.
_SEQUENCES = {"cpu": 64, "cuda": 256}
_CPU_CACHE_BYTES = 2**30


def generate(
    model: Any,
    prefixes: PrefixCache,
    prompts: Prompts,
    options: InferenceOptions,
    tokenizer: Any,
    positions: int,
) -> list[list[Completion]]:
    settings = _settings(model, tokenizer, options)
    guides = None
    if prompts.grammar:
        guides = JsonGuides(tokenizer, prompts.grammar, settings.eos_token_id, prompts.largest)
    by_row = [_sequences(model, settings, ids, options, positions) for ids in prompts.ids]
    sequences = [sequence for row in by_row for sequence in row]
    _write(model, prefixes, sequences, Sampler(settings, tokenizer, guides), options.batch_size)
    ends = [] if prompts.continued or options.eos_token_id else settings.eos_token_id

    def completion(sequence: Sequence) -> Completion:
        text = guides.text(sequence.tokens) if guides else _text(tokenizer, ends, sequence, prompts.continued)
        return {"text": text, "finish_reason": sequence.finish_reason, "token_ids": sequence.tokens}

    return [list(map(completion, row)) for row in by_row]


def choose(
    model: Any,
    prefixes: PrefixCache,
    token_logits: TokenLogits,
    prompts: list[list[int]],
    answers: Spellings,
    tolerance: float | None,
    batch_size: int,
) -> np.ndarray:
    fast = not model.config.is_encoder_decoder and running_batch.fits(model, DecodingSettings())
    room = steady_length(model.config) - max(map(len, answers)) + 1
    shares = np.array([fast and len(prompt) <= room for prompt in prompts], bool)
    found = np.zeros((len(prompts), max(answers.values()) + 1))
    if sharing := list(compress(prompts, shares)):
        reader = next_logits.through_prefix_cache(model, prefixes)
        rows = batch_size or _sequences_at_once(model, sharing, sum(map(len, answers)) // 4)
        found[shares] = choice_probabilities(reader, sharing, answers, tolerance, rows)
    if others := list(compress(prompts, ~shares)):
        start = decoder_start(model) if model.config.is_encoder_decoder else None
        longest, places = max(map(len, answers)), np.flatnonzero(~shares)
        size = batch_size or _prompts_at_once(model, others, longest, min(len(answers), BRANCHES_IN_A_ROUND))
        for batch, reader in next_logits.in_batches(model, token_logits, start, others, longest, size):
            asked = [others[row] for row in batch]
            found[places[batch]] = choice_probabilities(reader, asked, answers, tolerance, size)
    return found


def decoder_start(model: Any) -> int:
    """The token that an encoder-decoder's decoder reads first."""
    generation = model.generation_config
    return next(
        token
        for token in (generation.decoder_start_token_id, generation.bos_token_id, model.config.pad_token_id)
        if token is not None
    )


def _settings(model: Any, tokenizer: Any, options: InferenceOptions) -> DecodingSettings:
    of_model = model.generation_config.to_diff_dict()
    if of_model.get("eos_token_id") is None:
        of_model["eos_token_id"] = tokenizer.eos_token_id
    if not model.config.is_encoder_decoder:
        of_model = for_causal_model(of_model)
    return DecodingSettings.resolve(options, of_model)


def _sequences(
    model: Any,
    settings: DecodingSettings,
    prompt: list[int],
    options: InferenceOptions,
    context: int,
) -> list[Sequence]:
    start = [decoder_start(model)] if model.config.is_encoder_decoder else true_ids(prompt)
    limit = min(settings.new_tokens(len(start)), context - len(start))
    seed = options.seed if options.HasField("seed") else secrets.randbits(63)
    keys = (digest([seed, number, *prompt]) for number in range(settings.num_return_sequences))
    return [Sequence(prompt, start, limit, key) for key in keys]


def _write(
    model: Any, prefixes: PrefixCache, sequences: list[Sequence], sampler: Sampler, batch_size: int
) -> None:
    settings, pad_token_id = sampler.settings, sampler.tokenizer.pad_token_id
    for fast, group in _groups(model, sequences, settings):
        forget_frequencies(model)
        prompts, limit = [each.prompt for each in group], max(each.limit for each in group)
        shares = fast and not model.config.is_encoder_decoder
        rows = batch_size * settings.num_beams or _sequences_at_once(model, prompts, limit, shares=shares)
        if not fast:
            fixed_batches.write(model, group, sampler, pad_token_id, rows)
        elif model.config.is_encoder_decoder:
            for start in range(0, len(group), rows):
                running_batch.write_encoder_decoder(model, group[start : start + rows], sampler, pad_token_id)
        else:
            running_batch.write_causal(model, prefixes, group, sampler, rows)


def _groups(
    model: Any, sequences: list[Sequence], settings: DecodingSettings
) -> Iterator[tuple[bool, list[Sequence]]]:
    """Each says whether the running batch can write it, which gives all its tokens the same frequencies."""
    longest = steady_length(model.config) if running_batch.fits(model, settings) else 0
    for fast in (True, False):
        if alike := [each for each in sequences if (len(each.start) + each.limit - 1 <= longest) == fast]:
            yield from ((fast, group) for group in _of_similar_length(alike))


def _of_similar_length(sequences: list[Sequence]) -> Iterator[list[Sequence]]:
    """Attention costs each sequence as much as the longest one in its batch."""
    group: list[Sequence] = []
    for sequence in sorted(sequences, key=lambda sequence: -len(sequence.prompt)):
        if group and len(sequence.prompt) < len(group[0].prompt) // 2 - 32:
            yield group
            group = []
        group.append(sequence)
    yield group


def _sequences_at_once(model: Any, prompts: list[list[int]], new_tokens: int, *, shares: bool = True) -> int:
    common = shared_length(np.array(min(prompts)), np.array(max(prompts))) if shares else 0
    return _as_many_as_fit(model, (max(map(len, prompts)) - common + max(1, new_tokens)) * token_bytes(model))


def _prompts_at_once(model: Any, prompts: list[list[int]], longest_answer: int, branches: int) -> int:
    """For choices without the prefix cache. Each branch has a copy of its prompt, and its own logits."""
    if device_of(model).type == "cpu":
        # One prompt's branches keep it busy, and need no padding.
        return 1
    states = (max(map(len, prompts)) + longest_answer) * token_bytes(model)
    logits = longest_answer * model.get_input_embeddings().weight.shape[0] * torch.float32.itemsize
    return _as_many_as_fit(model, (2 + branches) * states + branches * logits)


def _as_many_as_fit(model: Any, bytes_of_each: int) -> int:
    device = device_of(model)
    budget = torch.cuda.mem_get_info(device)[0] // 3 if device.type == "cuda" else _CPU_CACHE_BYTES
    return max(1, min(_SEQUENCES.get(device.type, _SEQUENCES["cpu"]), budget // bytes_of_each))


def _text(tokenizer: Any, turn_ends: list[int], sequence: Sequence, continued: bool) -> str:
    before = sequence.start[-4:] if continued else []
    # The tokenizer may not know the token that ends a chat's turn as a special one.
    written = [token for token in sequence.tokens if token not in turn_ends]
    return text_after(tokenizer, before, written, skip_special_tokens=True)
