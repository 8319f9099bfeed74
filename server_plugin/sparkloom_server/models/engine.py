"""What a task may ask of whatever runs its model. The engines are in inference/engines."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
import torch

from sparkloom_protos.v1.inference_pb2 import InferenceOptions
from sparkloom_server.models.batching import Batch
from sparkloom_server.models.decoding import Completion, Prompts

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

    def generate(
        self, prompts: Prompts, options: InferenceOptions, tokenizer: Any, positions: int
    ) -> list[list[Completion]]:
        """Each prompt's completions. `positions` is the most tokens that the model can take."""

    def generate_tokens(self, **inputs: Any) -> torch.Tensor:
        """transformers' own `generate`, for a model that does not start from text."""

    def choose(
        self, prompts: list[list[int]], answers: list[tuple[int, ...]], tolerance: float, batch_size: int
    ) -> np.ndarray:
        """For each prompt, each answer's probability among the answers, to within `tolerance`."""

    @property
    def vocabulary_size(self) -> int: ...

    @property
    def decoder_start(self) -> int:
        """The token that an encoder-decoder's decoder reads first."""

    def decoder_inputs(self, labels: torch.Tensor, pad_token_id: int) -> torch.Tensor:
        """The tokens that an encoder-decoder's decoder reads while it predicts `labels`."""
