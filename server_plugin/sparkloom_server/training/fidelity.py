"""Comparing a stored model with the trained one, on the scale of what training changed."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pyarrow as pa
import torch

from sparkloom_protos.errors import TrainingError
from sparkloom_server.evaluation.tallies import tally_examples
from sparkloom_server.inference.engines.torch_engine import TorchEngine
from sparkloom_server.models.arithmetic import fast_kernels, fp32_arithmetic, narrowest_type
from sparkloom_server.models.batching import Batch
from sparkloom_server.models.engine import TokenScore
from sparkloom_server.models.nested import leaves
from sparkloom_server.models.paging import Paging
from sparkloom_server.tasks.base import TrainableTask
from sparkloom_server.training.adaptation import seed_torch

# Of the outputs: what sums in another order, as after merging an adapter, can change in fp32.
_FP32_NOISE = 1e-4
# Of what training changed: how much may be undone, and how large all differences may be, noise included.
_MOST_LOST, _MOST_DIFFERENT = 0.02, 0.2
_LOGITS_OF_A_TOKEN, _VALUES_OF_AN_OUTPUT = 256, 1 << 16
_NOT_SETTINGS = {"_from_model_config", "transformers_version"}


@dataclass(frozen=True)
class Sample:
    training: pa.Table
    held_out: pa.Table | None = None


class Behaviour:
    """What a model gives for a few examples. Small, so that two models need not be in memory at once."""

    def __init__(self, task: TrainableTask[Any], module: Any, sample: Sample, *, exact: bool) -> None:
        """If `exact`, it computes in fp32 whatever the weights' types. Otherwise it does as a prediction."""
        engine = _Recording(module.eval(), task.generates_text)
        # A module may draw random numbers even in evaluation.
        seed_torch(engine.device, 0)
        # Entered first, so that paging sees whole weights and not the blocks that these cut them into.
        narrowest = narrowest_type(module)
        widens = exact and narrowest != torch.float32
        kernels = fp32_arithmetic() if widens else fast_kernels(engine.device, narrowest)
        with kernels, Paging() if task.folder.loading.paged else nullcontext():
            loss = tally_examples(task, engine, sample.training).get("loss", 0)
            self.is_finite = math.isfinite(loss) and not any(each.isnan().any() for each in engine.outputs)
            held_out = tally_examples(task, engine, sample.held_out) if sample.held_out else {}
        self.held_out_loss = task.metrics(held_out).get("loss", 0) if held_out else 0
        # Masks make some outputs infinite. A task that reaches past the engine shows only its loss.
        self.outputs = torch.cat(engine.outputs or [torch.tensor([loss])]).double().nan_to_num(0, 0, 0)
        self.noise = _FP32_NOISE * self.outputs.norm().item() + 1e-6
        self.buffers = {name: each.double().sum().item() for name, each in module.named_buffers()}
        generation = getattr(module, "generation_config", None)
        self.generation = generation.to_diff_dict() if generation and task.generates_text else {}

    def matches(self, other: Behaviour) -> bool:
        same_shape = other.outputs.shape == self.outputs.shape
        return same_shape and bool((other.outputs - self.outputs).norm() <= self.noise)


class Learning:
    """What a job changed in a model's behaviour."""

    def __init__(self, trained: Behaviour, untrained: Callable[[], Behaviour]) -> None:
        """`untrained` is called only once some model differs from the trained one."""
        self._trained, self._make_untrained = trained, untrained

    def lost_by(self, other: Behaviour) -> str:
        """A clause that says what the other model does not keep. Empty if it keeps what was learned."""
        trained = self._trained
        for name in (trained.generation.keys() | other.generation.keys()) - _NOT_SETTINGS:
            if trained.generation.get(name) != other.generation.get(name):
                return f"its generation setting {name} was not saved"
        if not other.is_finite:
            return "its outputs are not finite"
        if other.outputs.shape != trained.outputs.shape:
            return "its outputs differ in shape"
        if trained.matches(other):
            return ""
        error, untrained = other.outputs - trained.outputs, self._untrained
        # A module may choose what to compute by its own outputs.
        start = untrained.outputs if untrained.outputs.shape == error.shape else torch.zeros_like(error)
        change = trained.outputs - start
        if error.norm() >= change.norm():
            return "its outputs differ by more than training changed them"
        if (lost := -(error @ change / (change @ change)).item()) > _MOST_LOST:
            return f"its outputs differ, and lack {lost:.0%} of what training changed"
        if (different := (error.norm() / change.norm()).item()) > _MOST_DIFFERENT:
            return f"its outputs differ by {different:.0%} of what training changed"
        return ""

    def lost_by_rounding(self, narrow: Behaviour) -> str:
        """As `lost_by`. A model may change much and gain little, so this also looks at the gain."""
        if cause := self.lost_by(narrow):
            return cause
        gain = abs(self._untrained.held_out_loss - self._trained.held_out_loss)
        if 0 < _MOST_LOST * gain < (worse := narrow.held_out_loss - self._trained.held_out_loss):
            return f"its validation loss is higher by {worse / gain:.0%} of what training changed"
        return ""

    def is_kept_exactly_by(self, other: Behaviour) -> bool:
        return self._trained.matches(other) and not self.lost_by(other)

    def starting_from(self, untrained: Behaviour) -> Learning:
        """The same change, made to another model."""
        trained = copy.copy(self._trained)
        if trained.outputs.shape == untrained.outputs.shape == self._untrained.outputs.shape:
            trained.outputs = untrained.outputs + trained.outputs - self._untrained.outputs
        return Learning(trained, lambda: untrained)

    def require_kept_by(self, stored: Behaviour, load_again: Callable[[], Behaviour]) -> None:
        if not (cause := self.lost_by(stored)):
            # What a module draws at random may come close in one load, and be far off in the next.
            if self._trained.matches(stored) or stored.matches(load_again()):
                return
            cause = "its outputs differ from one load to the next"
        if cause.startswith("its outputs differ"):
            cause = self._unsaved_buffer(stored) or (
                f"{cause}. A module must keep all that it learns or draws at random in parameters or "
                "persistent buffers, and an adapter must be one that can be merged"
            )
        raise TrainingError(
            f"The saved model does not behave as the trained one, so it was not published: {cause}. "
            "The job's checkpoint is kept."
        )

    @cached_property
    def _untrained(self) -> Behaviour:
        return self._make_untrained()

    def _unsaved_buffer(self, stored: Behaviour) -> str:
        for name, total in self._trained.buffers.items():
            if not math.isclose(total, stored.buffers.get(name, total), rel_tol=1e-6):
                return f"{name} has other values once loaded. Make it a parameter or a persistent buffer"
        return ""


class _Recording(TorchEngine):
    """Keeps a bounded part of each output that a task asks for."""

    def __init__(self, module: Any, gives_token_logits: bool) -> None:
        super().__init__(module)
        self.outputs: list[torch.Tensor] = []
        self._gives_token_logits = gives_token_logits

    def __call__(self, /, *arguments: Any, **inputs: Any) -> Any:
        return self._keep(super().__call__(*arguments, **inputs), self._gives_token_logits)

    def sequence_logits(self, inputs: Batch) -> torch.Tensor:
        return self._keep(super().sequence_logits(inputs), False)

    def token_logits(self, inputs: Batch, wanted: torch.Tensor) -> torch.Tensor:
        return self._keep(super().token_logits(inputs, wanted), True)

    def sum_over_tokens(self, inputs: Batch, targets: torch.Tensor, score: TokenScore) -> torch.Tensor:
        return super().sum_over_tokens(
            inputs, targets, lambda logits, wanted: score(self._keep(logits, True), wanted)
        )

    def _keep(self, output: Any, of_tokens: bool) -> Any:
        for values in leaves(output):
            if isinstance(values, torch.Tensor) and values.numel():
                if of_tokens and values.ndim > 1:
                    values = values[..., :: math.ceil(values.shape[-1] / _LOGITS_OF_A_TOKEN)].float()
                    # Much of the noise of 16 bits moves a token's logits alike, which changes no probability.
                    values = values - values.nan_to_num(0, 0, 0).mean(-1, keepdim=True)
                # An odd step does not fall on the same few features of every token.
                kept = values.detach().flatten()[:: math.ceil(values.numel() / _VALUES_OF_AN_OUTPUT) | 1]
                self.outputs.append(kept.to("cpu", torch.float32, copy=True))
        return output
