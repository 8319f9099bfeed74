"""Penalties and bans, as transformers' logits processors have them, for sequences of unequal lengths.

The host knows every token, so it finds the scores to change. The device changes a whole batch's at once.
"""

from __future__ import annotations

import numpy as np
import torch
from numpy.typing import ArrayLike

from sparkloom_server.inference.engines.generation.sampling import Sequence
from sparkloom_server.models.batching import upload
from sparkloom_server.models.decoding import DecodingSettings


def constrain(settings: DecodingSettings, sequences: list[Sequence], scores: torch.Tensor) -> torch.Tensor:
    """In transformers' order, and in place if it can."""
    scores = scores.contiguous()
    if settings.repetition_penalty != 1 or settings.no_repeat_ngram_size:
        _discourage_repeats(settings, sequences, scores)
    written, started, limit = np.array([(len(s.tokens), len(s.start), s.limit) for s in sequences]).T
    too_short = np.flatnonzero(written < (settings.min_new_tokens or settings.min_length - started))
    _fill(scores, too_short[:, None], settings.eos_token_id, -torch.inf)
    for forced, due in (
        (settings.forced_bos_token_id, started + written == 1),
        (settings.forced_eos_token_id, written == limit - 1),
    ):
        if forced is not None and len(rows := np.flatnonzero(due)):
            scores.index_fill_(0, upload(rows, scores.device), -torch.inf)
            _fill(scores, rows[:, None], forced, 0)
    if suppressed := [token for token in settings.suppress_tokens if 0 <= token < scores.shape[1]]:
        scores.index_fill_(1, upload(suppressed, scores.device), -torch.inf)
    return scores


def _discourage_repeats(settings: DecodingSettings, sequences: list[Sequence], scores: torch.Tensor) -> None:
    texts = [sequence.text() for sequence in sequences]
    lengths = np.array([len(text) for text in texts])
    tokens, rows = np.frombuffer(b"".join(texts), np.int64), np.arange(len(texts)).repeat(lengths)
    if (penalty := settings.repetition_penalty) != 1:
        places = _places(scores, rows, tokens)
        seen = scores.view(-1).gather(0, places)
        scores.view(-1).scatter_(0, places, torch.where(seen < 0, seen * penalty, seen / penalty))
    if size := settings.no_repeat_ngram_size:
        # A token is banned if it has followed the size - 1 tokens with which its text now ends.
        ends = lengths.cumsum()
        banned = np.flatnonzero(np.arange(len(tokens)) >= (ends - lengths + size - 1)[rows])
        for back in range(1, min(size, lengths.max())):
            banned = banned[tokens[banned - back] == tokens[ends[rows[banned]] - back]]
        _fill(scores, rows[banned], tokens[banned], -torch.inf)


def _fill(scores: torch.Tensor, rows: np.ndarray, tokens: ArrayLike, value: float) -> None:
    if len(rows):
        scores.view(-1).index_fill_(0, _places(scores, rows, tokens), value)


def _places(scores: torch.Tensor, rows: np.ndarray, tokens: ArrayLike) -> torch.Tensor:
    """Where these tokens' scores lie in the flat tensor. One that has no score would land in another row."""
    rows, tokens = np.broadcast_arrays(rows, np.asarray(tokens, np.int64))
    scored = (tokens >= 0) & (tokens < scores.shape[1])
    return upload((rows * scores.shape[1] + tokens)[scored], scores.device)
