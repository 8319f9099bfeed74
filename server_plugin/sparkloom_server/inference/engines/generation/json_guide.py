"""Constrained decoding: llguidance says which tokens keep an answer within its JSON Schema."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import numpy as np
import torch

from sparkloom_protos.errors import PlanError


class JsonGuide:
    """Follows one answer."""

    def __init__(self, matcher: Any) -> None:
        self._matcher = matcher

    def restrict(self, scores: torch.Tensor) -> None:
        """Bans tokens in place. A model may have more, or fewer, than its tokenizer."""
        allowed = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8)[: len(scores)]
        scores[len(allowed) :] = -torch.inf
        scores[: len(allowed)].masked_fill_(torch.from_numpy(allowed == 0).to(scores.device), -torch.inf)

    def advance(self, token: int) -> str | None:
        """The finish reason, if the answer ends with this token."""
        if not self._matcher.consume_token(token) or self._matcher.is_error():
            return "error"
        return "stop" if self._matcher.is_stopped() else None


class JsonGuides:
    def __init__(self, tokenizer: Any, grammar: str, end_tokens: list[int]) -> None:
        from llguidance import LLMatcher

        self._ends = tuple(token for token in end_tokens if token < len(tokenizer))
        self._vocabulary = _vocabulary(tokenizer, self._ends)
        self._start = LLMatcher(self._vocabulary, grammar, log_level=0)
        if not self._start.deep_copy().compute_logit_bias().strip(b"\0") or self._start.is_error():
            raise PlanError(f"This model's tokenizer cannot write the schema. {self._start.get_error()}")

    def new(self) -> JsonGuide:
        return JsonGuide(self._start.deep_copy())

    def text(self, tokens: list[int]) -> str:
        """The very text that was checked. A tokenizer's own decoding may tidy its spaces."""
        return self._vocabulary.decode_str([token for token in tokens if token not in self._ends])


@lru_cache(maxsize=2)
def _vocabulary(tokenizer: Any, end_tokens: tuple[int, ...]) -> Any:
    from llguidance import hf

    try:
        return hf.from_tokenizer(tokenizer, eos_token=list(end_tokens) or None)
    except ValueError as error:
        raise PlanError(
            "schema needs a tokenizer that can write any text byte by byte, as those of GPT-2 and Llama "
            f"can. This model's cannot ({error})."
        ) from None
