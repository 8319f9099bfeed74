"""Sequences being written, and how each one's next token is picked, whatever else is in its batch."""

from __future__ import annotations

from array import array
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers

from sparkloom_server.executor.failures import NotFinite
from sparkloom_server.inference.engines.generation.json_guide import JsonGuide, JsonGuides, restrict_all
from sparkloom_server.models.batching import upload
from sparkloom_server.models.decoding import DecodingSettings


@dataclass
class Sequence:
    # What the model reads: a causal model's prompt, or the encoder's input.
    prompt: list[int]
    # What the new tokens follow: that prompt, or the decoder's start token.
    start: list[int]
    # The most new tokens.
    limit: int
    # All its randomness comes from this.
    key: int
    tokens: list[int] = field(default_factory=list)
    finish_reason: str | None = None
    # Only while it is being written, since a parser's state is large.
    guide: JsonGuide | None = None
    _text: array[int] = field(default_factory=lambda: array("q"), repr=False)

    def text(self) -> array[int]:
        """The start and the new tokens. It is kept, since a long list takes long to convert at every step."""
        if not self._text:
            self._text.extend(self.start)
        self._text.extend(self.tokens[len(self._text) - len(self.start) :])
        return self._text


class Sampler:
    def __init__(self, settings: DecodingSettings, tokenizer: Any, guides: JsonGuides | None = None) -> None:
        self.settings = settings
        self.guides = guides
        self.tokenizer = tokenizer
        # The last tokens that `has_stop_string` reads. A token is at least a byte.
        self.tail = 2 + max((len(stop.encode()) for stop in settings.stop_strings), default=0)

    def add(self, sequence: Sequence, token: int) -> None:
        sequence.tokens.append(token)
        if sequence.guide and (reason := sequence.guide.advance(token)):
            sequence.finish_reason = reason
        elif token in self.settings.eos_token_id:
            forced = self.settings.forced_eos_token_id is not None and len(sequence.tokens) == sequence.limit
            sequence.finish_reason = "length" if forced else "stop"
        elif self.has_stop_string(sequence.start[-1:] + sequence.tokens):
            sequence.finish_reason = "stop"
        elif len(sequence.tokens) == sequence.limit:
            sequence.finish_reason = "length"
        if sequence.finish_reason:
            sequence.guide = None

    def has_stop_string(self, tokens: list[int]) -> bool:
        """Looks at the end of the text after the first token, which only shows where spaces belong."""
        if not self.settings.stop_strings:
            return False
        tail = tokens[-self.tail :]
        text = text_after(self.tokenizer, tail[:1], tail[1:], skip_special_tokens=False)
        return any(stop in text for stop in self.settings.stop_strings)

    def pick(self, sequences: list[Sequence], scores: torch.Tensor) -> list[int]:
        finite = scores.amax(-1).isfinite()
        if self.guides:
            guides = [sequence.guide or self.guides.new() for sequence in sequences]
            for sequence, guide in zip(sequences, guides, strict=True):
                sequence.guide = guide
            restrict_all(guides, scores)
        if self.settings.do_sample:
            tokens = self._sample(sequences, scores)
        else:
            # NumPy's is vectorised, and several times as fast as torch's on a CPU.
            tokens = torch.as_tensor((scores.numpy() if scores.is_cpu else scores).argmax(-1))
        # The one copy from the device says both.
        picked = tokens.where(finite, -1).tolist()
        if -1 in picked:
            raise NotFinite
        return picked

    def _sample(self, sequences: list[Sequence], scores: torch.Tensor) -> torch.Tensor:
        settings = self.settings
        tokens = torch.arange(scores.shape[1], device=scores.device).expand_as(scores)
        if settings.top_h:
            # Its checks would fail on the NaN that `pick` reports.
            sound = (scores / settings.temperature).nan_to_num(0, 0)
            kept = transformers.TopHLogitsWarper(settings.top_h)(None, sound).isfinite()
            scores = scores.where(kept, -torch.inf)
        if 0 < settings.top_k < scores.shape[1]:
            # Early, so that the other filters sort a few candidates rather than the vocabulary.
            scores, tokens = scores.topk(settings.top_k)
        scores = scores / settings.temperature
        if settings.top_p < 1:
            scores = transformers.TopPLogitsWarper(settings.top_p)(None, scores)
        if settings.min_p:
            scores = transformers.MinPLogitsWarper(settings.min_p)(None, scores)
        if settings.typical_p < 1:
            scores = transformers.TypicalLogitsWarper(settings.typical_p)(None, scores)
        if 0 < settings.epsilon_cutoff < 1:
            scores = transformers.EpsilonLogitsWarper(settings.epsilon_cutoff)(None, scores)
        if 0 < settings.eta_cutoff < 1:
            eta = transformers.EtaLogitsWarper(settings.eta_cutoff, device=scores.device)
            scores = eta(None, scores.nan_to_num(0, 0)).where(scores.isfinite(), -torch.inf)
        noise = gumbel([(sequence.key, len(sequence.tokens)) for sequence in sequences], tokens)
        return tokens.gather(1, (scores + noise).argmax(-1, keepdim=True))[:, 0]


def text_after(tokenizer: Any, before: list[int], tokens: list[int], *, skip_special_tokens: bool) -> str:
    """Decoded alone, a SentencePiece token would lose the space before it."""
    head, whole = tokenizer.decode([before, before + tokens], skip_special_tokens=skip_special_tokens)
    if whole.startswith(head):
        return whole[len(head) :]
    return tokenizer.decode(tokens, skip_special_tokens=skip_special_tokens)


def gumbel(keys_and_steps: list[tuple[int, int]], tokens: torch.Tensor) -> torch.Tensor:
    """Noise with which the largest score is a sample of the softmax: a function of key, step and token.

    Batching moves logits in their last bits. That changes this pick only if the best two all but tie,
    whereas with one uniform number against cumulative sums it could happen at any token's border.
    """
    keys, steps = upload(keys_and_steps, tokens.device).T
    bits = _mix(_mix(keys + steps * _GOLDEN)[:, None] + tokens * _GOLDEN)
    uniform = (_shift(bits, 41).float() + 0.5) / 2**23
    return -(-uniform.log()).log()


# SplitMix64's constants (Steele, Lea and Flood 2014), as the signed integers that torch has.
_GOLDEN, _FIRST, _SECOND = (n - 2**64 for n in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB))


def _mix(bits: torch.Tensor) -> torch.Tensor:
    bits = (bits ^ _shift(bits, 30)) * _FIRST
    bits = (bits ^ _shift(bits, 27)) * _SECOND
    return bits ^ _shift(bits, 31)


def _shift(bits: torch.Tensor, places: int) -> torch.Tensor:
    return (bits >> places) & ((1 << (64 - places)) - 1)
