"""Computing a vocabulary's logits only for the tokens that need them, and never for very many at once."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from sparkloom_server.inference.engines.own_attention import CAUSAL_TYPES, is_stock
from sparkloom_server.inference.engines.token_tree import as_tree
from sparkloom_server.models.arithmetic import HALVES, narrowest_type
from sparkloom_server.models.batching import IGNORED, Batch
from sparkloom_server.models.engine import TokenScore

_MOST_LOGITS = 16 << 20
_LOGITS_IN_A_PART = 4 << 20
_FEWEST_TOKENS_IN_A_PART = 64
# A logit takes about 12 bytes in training, so this gives them a fortieth of a GPU, which tasks may share.
_GPU_BYTES_A_LOGIT = 512

Finish = Callable[[torch.Tensor], torch.Tensor]


def most_logits(gpu_bytes: int) -> int:
    """Those computed at once on a GPU of that size, or on a CPU for 0. More pass the head twice."""
    return max(_MOST_LOGITS, gpu_bytes // _GPU_BYTES_A_LOGIT)


class TokenLogits:
    """Gives `model(**inputs).logits[wanted]`, and skips the other tokens where the model allows it."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._can_skip: bool | None = None
        # What the model does to its head's output, if that is known.
        self._finish: Finish | None = None
        self._vocabulary = 0

    def __call__(self, inputs: Batch, wanted: torch.Tensor) -> torch.Tensor:
        if not (is_known := self._is_known()):
            self._probe(inputs)
        if is_known or self._can_skip:
            return self._through_head(inputs, lambda states: states[wanted]).float()
        return self._model(**inputs).logits[wanted].float()

    def sum(self, inputs: Batch, targets: torch.Tensor, score: TokenScore) -> torch.Tensor:
        wanted = targets != IGNORED
        # Each use of the mask itself would wait for a GPU, in the backward pass too.
        places = wanted.nonzero(as_tuple=True)
        most = most_logits(_gpu_bytes(targets))
        if not self._is_known() or len(places[0]) * self._model.config.vocab_size > most:
            self._probe(inputs)
        with as_tree(self._model, inputs, wanted) as (tokens, index):
            return self._sum(tokens, places if index is wanted else index, targets[places], score)

    def _is_known(self) -> bool:
        """Whether it skips tokens without a probe, which reads all the weights three times."""
        # Shards have different rows, and must all probe at the same time.
        usual = is_stock(self._model, CAUSAL_TYPES) and not getattr(self._model, "is_in_shards", False)
        head = self._model.get_output_embeddings() if usual else None
        # A probe costs a GPU little, and is best out of the way at once, since it makes the host wait.
        return head is not None and next(head.parameters()).is_cpu

    def _sum(self, inputs: Batch, wanted: Any, targets: torch.Tensor, score: TokenScore) -> torch.Tensor:
        gpu_bytes = _gpu_bytes(targets)
        finish, kept, most = self._finish, [], most_logits(gpu_bytes)
        if finish is None or len(targets) * self._vocabulary <= most:
            return score(self(inputs, wanted), targets)
        head = _SharedHead(self._model.get_output_embeddings(), targets.device)

        def keep(states: torch.Tensor) -> torch.Tensor:
            kept.append(states[wanted])
            return kept[0][-1:]

        def score_part(states: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
            with head.in_use() as layer:
                return score(finish(layer(states)).float(), targets)

        with head.in_use():
            self._through_head(inputs, keep)
        size = max(_FEWEST_TOKENS_IN_A_PART, (most if gpu_bytes else _LOGITS_IN_A_PART) // self._vocabulary)
        parts = zip(kept[0].split(size), targets.split(size), strict=True)
        return torch.stack([checkpoint(score_part, *part, use_reentrant=False) for part in parts]).sum(0)

    def _through_head(self, inputs: Batch, pick: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
        # A hook, since what a model does after its head (a bias, a scale, a cap) must still happen.
        head = self._model.get_output_embeddings()
        with head.register_forward_pre_hook(lambda _, arguments: pick(arguments[0])[None]):
            # Not [0], whose backward pass would copy all the logits.
            return self._model(**inputs).logits.squeeze(0)

    def _probe(self, inputs: Batch) -> None:
        """Tries the shortcuts on a few tokens. Some models never call their head, or reshape its output."""
        if self._can_skip is not None:
            return
        self._can_skip = False
        sample = {
            name: value[:1, :4].repeat(2, 1)
            for name, value in inputs.items()
            # Images are left out, as a few tokens have no room for one.
            if isinstance(value, torch.Tensor) and value.ndim == 2 and name.endswith(("_ids", "_mask"))
        }
        with _evaluating(self._model), suppress(AttributeError, IndexError, RuntimeError, ValueError):
            whole = self._model(**sample).logits
            wanted = torch.ones_like(whole[..., 0], dtype=torch.bool)
            wanted[0, 0] = False
            short = self._through_head(sample, lambda states: states[wanted])
            self._can_skip, self._vocabulary = self._agree(short, whole[wanted]), whole.shape[-1]
            if self._can_skip:
                self._finish = self._find_finish(sample)

    def _find_finish(self, sample: Batch) -> Finish | None:
        """By putting known values, large enough to reach a cap, in place of the head's output."""
        head = self._model.get_output_embeddings()
        ramp = torch.linspace(-100, 100, self._vocabulary, device=sample["input_ids"].device)
        with head.register_forward_hook(lambda _, __, output: ramp.expand_as(output).clone()):
            logits = self._through_head(sample, lambda states: states[0, :1])[0]
        fits = (each for each in _finishes(self._model) if torch.allclose(each(ramp), logits.float()))
        return next(fits, None)

    def _agree(self, short: torch.Tensor, whole: torch.Tensor) -> bool:
        # A GPU may be multiplying in TF32.
        rough = whole.is_cuda or torch.is_autocast_enabled("cpu") or narrowest_type(self._model) in HALVES
        tolerance = 5e-2 if rough else 1e-3
        return short.shape == whole.shape and torch.allclose(short, whole, tolerance, tolerance)


class _SharedHead:
    """A head whose weight is cast once, where autocast would cast it for each part and each second pass."""

    def __init__(self, head: Any, device: torch.device) -> None:
        self._head = head
        # Around a head that it trains, peft keeps the frozen original, which may never run.
        layers = [each for each in head.modules() if type(each) is torch.nn.Linear]
        self._casts = {
            each: each.weight.detach().to(torch.get_autocast_dtype(device.type))
            for each in (layers if torch.is_autocast_enabled(device.type) else ())
            if each.weight.dtype == torch.float32 and "forward" not in vars(each)
            if each is head or each.weight.requires_grad
        }

    @contextmanager
    def in_use(self) -> Iterator[torch.nn.Module]:
        for layer in self._casts:
            vars(layer)["forward"] = partial(self._forward, layer)
        try:
            yield self._head
        finally:
            for layer in self._casts:
                del layer.forward

    def _forward(self, layer: torch.nn.Linear, states: torch.Tensor) -> torch.Tensor:
        return functional.linear(states, _KnownCast.apply(layer.weight, self._casts[layer]), layer.bias)


class _KnownCast(torch.autograd.Function):
    """One for each part, so that their gradients add up in fp32."""

    @staticmethod
    def forward(context: Any, weight: torch.Tensor, narrow: torch.Tensor) -> torch.Tensor:
        return narrow.view_as(narrow)

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradients[0].float(), None


def _gpu_bytes(tensor: torch.Tensor) -> int:
    return torch.cuda.get_device_properties(tensor.device).total_memory if tensor.is_cuda else 0


def _finishes(model: Any) -> Iterator[Finish]:
    config = model.config.get_text_config()
    yield lambda logits: logits
    if cap := getattr(config, "final_logit_softcapping", None):
        yield lambda logits: torch.tanh(logits / cap) * cap
    if scale := getattr(config, "logit_scale", None):
        yield lambda logits: logits * scale
    if divisor := getattr(config, "logits_scaling", None):
        yield lambda logits: logits / divisor
    if hasattr(model, "final_logits_bias"):
        yield lambda logits: logits + model.final_logits_bias[0]


@contextmanager
def _evaluating(model: torch.nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    # Without dropout, which would also use up this step's random numbers.
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, training in modes.items():
            module.training = training
