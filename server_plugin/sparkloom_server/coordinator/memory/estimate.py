"""The memory that one task of a job takes at its peak.

benchmarks/large_models.py checks the factors on a CPU, and benchmarks/device_memory.py on a GPU.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from sparkloom_protos.v1.training_pb2 import LoRA, TrainingOptions
from sparkloom_server.coordinator.memory.shape import Shape
from sparkloom_server.inference.engines.token_logits import most_logits
from sparkloom_server.models.batching import TOKENS_PER_BATCH
from sparkloom_server.models.lora import DEFAULT_RANK
from sparkloom_server.models.precision import Precision
from sparkloom_server.training.checkpoints import is_large
from sparkloom_server.training.strategies import strategy_for

# Kernels' scratch space, and freed memory that the allocator keeps.
_OVERHEAD_BYTES = 200 << 20
# Beside the weights, the cache and the activations of a few short texts.
_INFERENCE_FACTOR = 1.05
# 16 x 16 pixels in three colours and fp32, as the processor and as the model hold them.
_PATCH_BYTES = 2 * 16 * 16 * 3 * 4


@dataclass(frozen=True)
class Demand:
    """What decides a job's memory, beside its settings."""

    shape: Shape
    lora: LoRA | None
    # Of the longest example, in all its texts.
    tokens: int
    predicts_tokens: bool
    # Whether a batch can go through the model in parts.
    splits_batches: bool
    # Known once an executor has built the model.
    trained_values: int | None = None
    # All the memory of a worker's GPU, or 0 on a CPU.
    gpu_bytes: int = 0
    # Whether examples have images, and whether the gradient goes through their encoder.
    sees: bool = False
    trains_vision: bool = False


class Estimate:
    def __init__(self, demand: Demand, settings: TrainingOptions) -> None:
        self.demand, self._shape, self._settings = demand, demand.shape, settings
        self.precision = Precision.for_training(settings.precision, demand.shape.stored_in_16_bits)
        self._shards = settings.shards or 1
        self._value_bytes = 2 if self.precision.mixed else 4
        self.trained = self._trained_values()
        self.parts = {
            "frozen weights": self._frozen() // self._shards,
            "trained weights, gradients and optimizer state": self._training_state() // self._shards,
            "activations": self.activations(self.pass_tokens),
            "working space": self._working_space(),
        }
        self.peak = sum(self.parts.values())

    @property
    def batch_tokens(self) -> int:
        """Those that one task has of a batch."""
        sharing = self._shards if self.demand.splits_batches and not self.demand.sees else 1
        return math.ceil(self._settings.batch_size / sharing) * self.demand.tokens

    @property
    def pass_tokens(self) -> int:
        limit, example = self._settings.micro_batch_tokens, self.demand.tokens
        return min(self.batch_tokens, max(limit, example)) if limit else self.batch_tokens

    @property
    def shared_bytes(self) -> int:
        """A frozen base that is used as stored is mapped from its files, once for all of a host's workers."""
        as_stored = self.precision.mixed == self._shape.stored_in_16_bits and not self.precision.bits
        return self.parts["frozen weights"] if as_stored and self._shards == 1 else 0

    @property
    def inference_bytes(self) -> int:
        return int(self._shape.weights * (2 if self._shape.stored_in_16_bits else 4) * _INFERENCE_FACTOR)

    def activations(self, tokens: int) -> int:
        """Of a pass with that many tokens."""
        shape, demand = self._shape, self.demand
        held = tokens * self._kept_of_a_token(shape)
        if demand.sees and shape.vision:
            # As if every token were an image's. A frozen encoder holds one layer's values at a time.
            kept = (
                self._kept_of_a_token(shape.vision)
                if demand.trains_vision
                else self._of_a_layer(shape.vision)
            )
            held += tokens * shape.patches_a_token * (kept + _PATCH_BYTES)
        return held

    def _kept_of_a_token(self, shape: Shape) -> int:
        if self._settings.gradient_checkpointing:
            return shape.layers * shape.width * 4 + 3 * self._of_a_layer(shape)
        return (shape.layers + 2) * self._of_a_layer(shape)

    def _of_a_layer(self, shape: Shape) -> int:
        # Norms keep theirs in fp32. A frozen layer need not keep its input.
        layer = shape.width * (10 + 8 * self._value_bytes) + shape.inner * 2 * self._value_bytes
        layer += max(0, shape.queries - shape.width) * 4 * self._value_bytes + shape.spelled_out * 12
        # Two norms' inputs are counted above. An RMS norm that is trained keeps its scaled input too.
        layer += max(0, shape.normed - 2 * shape.width) * 4 + (0 if self.demand.lora else shape.normed * 4)
        if shape.attention_dropout:
            # With dropout, a CPU has no kernel that does without the matrix of scores.
            layer += shape.heads * self.demand.tokens * 12
        return layer

    def _trained_values(self) -> int:
        demand, shape = self.demand, self._shape
        if demand.trained_values is not None:
            return demand.trained_values
        if demand.lora is None:
            return shape.weights
        targets = list(demand.lora.target_modules)
        sides = 2 * shape.width * (len(targets) or 2)
        if targets == ["all-linear"]:
            sides = 10 * shape.width + 2 * shape.inner
        whole = shape.table * len(demand.lora.modules_to_save)
        return shape.layers * (demand.lora.r or DEFAULT_RANK) * sides + min(whole, shape.outside_layers)

    def _frozen(self) -> int:
        shape, bits = self._shape, self.precision.bits
        frozen = shape.weights if self.demand.lora else max(0, shape.weights - self.trained)
        if not bits:
            return frozen * (2 if self.precision.mixed else 4)
        # A scale of 16 bits for each 64 weights.
        return shape.outside_layers * 2 + int((frozen - shape.outside_layers) * (bits + 0.25) / 8)

    def _training_state(self) -> int:
        settings, strategy = self._settings, strategy_for(self._settings.strategy)
        kind = settings.optimizer.WhichOneof("kind")
        moments = {"sgd": int(settings.optimizer.sgd.momentum > 0), "adafactor": 0}.get(kind or "", 2)
        # The weights, their gradients, and the copy that a small checkpoint is written from.
        copies = (
            2 + moments + strategy.copies + (0 if is_large(self.trained // self._shards) else 1 + moments)
        )
        return self.trained * copies * 4

    def _working_space(self) -> int:
        shape, space, tokens = self._shape, _OVERHEAD_BYTES, self.pass_tokens
        if self.demand.gpu_bytes:
            # Validation fills a GPU however small the batch is, but holds only one layer's values.
            tokens = max(tokens, TOKENS_PER_BATCH["cuda"])
            validation = TOKENS_PER_BATCH["cuda"] * self._of_a_layer(shape)
            space += max(0, validation - self.activations(self.pass_tokens))
        if self.demand.predicts_tokens:
            space += min(most_logits(self.demand.gpu_bytes), tokens * shape.vocabulary) * 12
        if self._shards > 1:
            # What is gathered at a time, and if it is trained its gradient, before and while that is split.
            gathered = shape.outside_layers + 2 * (shape.weights - shape.outside_layers) // (
                shape.layers or 2
            )
            space += gathered * (2 * self._value_bytes + (0 if self.demand.lora else 4))
        elif self._value_bytes == 2 and not self._settings.gradient_checkpointing:
            # The bf16 copies of the trained weights, which the backward pass needs.
            space += 2 * self.trained
        return space
