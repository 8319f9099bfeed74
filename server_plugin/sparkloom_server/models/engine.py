"""What a task may ask of a model whose weights are here, in tensors. The engines are in inference/engines."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol

import torch

from sparkloom_server.models.batching import Batch

# From logits and targets, with a row a token, to sums. It may be given the tokens in several parts.
TokenScore = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


class Engine(Protocol):
    # Where input tensors must be.
    device: torch.device

    def __call__(self, *arguments: Any, **inputs: Any) -> Any:
        """The model's whole output, as transformers or the user's module gives it."""

    def sequence_logits(self, inputs: Batch) -> torch.Tensor:
        """`self(**inputs).logits` of a sequence classifier, for inputs that are padded on the right."""

    def token_logits(self, inputs: Batch, wanted: torch.Tensor) -> torch.Tensor:
        """`self(**inputs).logits[wanted]` of a language model, in fp32."""

    def sum_over_tokens(self, inputs: Batch, targets: torch.Tensor, score: TokenScore) -> torch.Tensor:
        """`score` of those logits and their targets, wherever a target is not IGNORED."""

    def generate_tokens(self, **inputs: Any) -> torch.Tensor:
        """transformers' own `generate`, for a model that does not start from text."""

    @property
    def vocabulary_size(self) -> int: ...

    @property
    def decoder_start(self) -> int:
        """The token that an encoder-decoder's decoder reads first."""

    def decoder_inputs(self, labels: torch.Tensor, pad_token_id: int) -> torch.Tensor:
        """The tokens that an encoder-decoder's decoder reads while it predicts `labels`."""
