"""Running a model as a torch module, for training and for inference."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch

from sparkloom_protos.v1.inference_pb2 import InferenceOptions
from sparkloom_server.inference.engines.first_token import classifier_logits
from sparkloom_server.inference.engines.generation import scheduling
from sparkloom_server.inference.engines.generation.choices import Spellings
from sparkloom_server.inference.engines.generation.for_generate import generate_finite
from sparkloom_server.inference.engines.generation.prefix_cache import PrefixCache
from sparkloom_server.inference.engines.padding import (
    TOKEN_INPUTS,
    in_passes,
    needs_passes,
    output_width,
    passes,
    pooled_logits,
    reads_padding,
)
from sparkloom_server.inference.engines.token_logits import TokenLogits
from sparkloom_server.models.arithmetic import (
    HALVES,
    Tf32,
    cast_floats,
    fast_kernels,
    mixed_precision,
    narrowest_type,
)
from sparkloom_server.models.backend import Completion
from sparkloom_server.models.batching import IGNORED, Batch, device_of
from sparkloom_server.models.decoding import Prompts
from sparkloom_server.models.engine import TokenScore
from sparkloom_server.models.positions import forget_frequencies


def are_tokens(inputs: Batch) -> bool:
    return {"input_ids", "attention_mask"} <= inputs.keys() <= TOKEN_INPUTS


def _of_pass(by_token: torch.Tensor, rows: torch.Tensor, part: Batch) -> torch.Tensor:
    return by_token[rows, : output_width(part)]


class TorchEngine:
    """Tasks give it fp32 and get fp32, whatever the model computes in."""

    def __init__(self, module: Any, *, mixed: bool = False, frozen: bool = False, tf32: bool = False) -> None:
        """If `mixed`, it computes in bf16 with weights in fp32. If `frozen`, the weights never change.

        `tf32` is for an fp32 model that predicts on a GPU.
        """
        self._frozen = frozen
        self.module = module
        self.device = device_of(module)
        self._mixed = mixed
        self._type = torch.bfloat16 if mixed else narrowest_type(module)
        self._token_logits = TokenLogits(module)
        self._tensor_cores = Tf32(module).allowed if tf32 else nullcontext
        self._tenant = ""

    def serve(self, tenant: str) -> None:
        """Forgets another tenant's prompts, which the time of an answer would give away."""
        if tenant != self._tenant:
            self._tenant = tenant
            vars(self).pop("prefixes", None)

    def __call__(self, /, *arguments: Any, **inputs: Any) -> Any:
        if self._type not in HALVES:
            with self._computing():
                return self._forward(arguments, inputs)
        if not self._mixed:
            arguments, inputs = cast_floats((arguments, inputs), (torch.float32,), self._type)
        with self._computing():
            return cast_floats(self._forward(arguments, inputs), HALVES, torch.float32)

    def sequence_logits(self, inputs: Batch) -> torch.Tensor:
        with self._computing():
            return pooled_logits(self.module, inputs, partial(classifier_logits, self.module)).float()

    def token_logits(self, inputs: Batch, wanted: torch.Tensor) -> torch.Tensor:
        if reads_padding(self.module):
            return self(**inputs).logits[wanted].float()
        with self._computing():
            if not needs_passes(self.module, inputs):
                return self._token_logits(inputs, wanted)
            logits, owners = [], []
            for rows, part in passes(self.module, inputs):
                logits.append(self._token_logits(part, chosen := _of_pass(wanted, rows, part)))
                owners.append(rows.repeat_interleave(chosen.sum(1)))
            return torch.cat(logits)[torch.cat(owners).argsort(stable=True)]

    def sum_over_tokens(self, inputs: Batch, targets: torch.Tensor, score: TokenScore) -> torch.Tensor:
        if reads_padding(self.module):
            return score(self.token_logits(inputs, wanted := targets != IGNORED), targets[wanted])
        with self._computing():
            if not needs_passes(self.module, inputs):
                return self._token_logits.sum(inputs, targets, score)
            sums = [
                self._token_logits.sum(part, _of_pass(targets, rows, part), score)
                for rows, part in passes(self.module, inputs)
            ]
            return torch.stack(sums).sum(0)

    def generate(
        self, prompts: Prompts, options: InferenceOptions, tokenizer: Any, positions: int
    ) -> list[list[Completion]]:
        """`positions` is the most tokens that the model can take."""
        with self._computing(), self.prefixes.in_use():
            return scheduling.generate(self.module, self.prefixes, prompts, options, tokenizer, positions)

    def generate_tokens(self, **inputs: Any) -> torch.Tensor:
        with self._computing():
            return generate_finite(
                self.module, **(inputs if self._mixed else cast_floats(inputs, (torch.float32,), self._type))
            )

    def choose(
        self, prompts: list[list[int]], answers: Spellings, tolerance: float | None, batch_size: int
    ) -> np.ndarray:
        """Each choice's probability for each prompt, to within `tolerance`, or else only the likeliest."""
        with self._computing(), self.prefixes.in_use():
            return scheduling.choose(
                self.module, self.prefixes, self._token_logits, prompts, answers, tolerance, batch_size
            )

    @cached_property
    def prefixes(self) -> PrefixCache:
        return PrefixCache(self.module, lasting=self._frozen)

    def _forward(self, arguments: tuple[Any, ...], inputs: Batch) -> Any:
        if not arguments and needs_passes(self.module, inputs):
            return in_passes(self.module, inputs)
        return self.module(*arguments, **inputs)

    @contextmanager
    def _computing(self) -> Iterator[None]:
        forget_frequencies(self.module)
        mixing = mixed_precision(self.device) if self._mixed else nullcontext()
        with mixing, fast_kernels(self.device, self._type), self._tensor_cores():
            yield

    @property
    def vocabulary_size(self) -> int:
        return self.module.get_input_embeddings().weight.shape[0]

    @property
    def decoder_start(self) -> int:
        return scheduling.decoder_start(self.module)

    def decoder_inputs(self, labels: torch.Tensor, pad_token_id: int) -> torch.Tensor:
        if hasattr(self.module, "prepare_decoder_input_ids_from_labels"):
            # mBART starts from a row's last token, and miscounts if the text itself has a pad token.
            unpadded = labels.masked_fill(labels == pad_token_id, pad_token_id + 1)
            first = self.module.prepare_decoder_input_ids_from_labels(labels=unpadded)[:, :1]
        else:
            first = torch.full_like(labels[:, :1], self.decoder_start)
        shifted = torch.cat([first, labels[:, :-1]], 1)
        return shifted.masked_fill(shifted == IGNORED, pad_token_id)
