"""Keeping NaN and infinity from passing for answers, as they would through an argmax or a threshold."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import torch

from sparkloom_server.executor.failures import NotFinite
from sparkloom_server.models.engine import Engine
from sparkloom_server.models.nested import leaves

_COMPUTING = {"sequence_logits", "token_logits", "sum_over_tokens", "generate", "choose"}


class CheckedEngine:
    """Computes again in a wider type what overflows in fp16. Raises NotFinite if that is no cure."""

    def __init__(self, engine: Any, load_wider: Callable[[], Engine]) -> None:
        self._engine = engine
        self._load_wider = load_wider

    def __getattr__(self, name: str) -> Any:
        if name not in _COMPUTING:
            return getattr(self._engine, name)
        return lambda *given, **named: self._finite(lambda engine: getattr(engine, name)(*given, **named))

    def __call__(self, /, *arguments: Any, **inputs: Any) -> Any:
        return self._finite(lambda engine: engine(*arguments, **inputs))

    def generate_tokens(self, **inputs: Any) -> torch.Tensor:
        return self._finite(partial(_generate_tokens, inputs))

    def _finite(self, compute: Callable[[Any], Any]) -> Any:
        with suppress(NotFinite):
            return _require_finite(compute(self._engine))
        if not self._is_fp16:
            raise NotFinite
        return _require_finite(compute(self._load_wider()))

    @cached_property
    def _is_fp16(self) -> bool:
        return any(each.dtype == torch.float16 for each in self._engine.module.parameters())


def _generate_tokens(inputs: dict[str, Any], engine: Any) -> torch.Tensor:
    with engine.module.register_forward_hook(lambda _module, _inputs, output: _require_finite(output)):
        return engine.generate_tokens(**inputs)


def _require_finite(output: Any) -> Any:
    """Minus infinity is how a model masks a logit."""
    for leaf in leaves(output):
        is_float = isinstance(leaf, torch.Tensor) and leaf.is_floating_point() and leaf.numel()
        if is_float and not leaf.max() < torch.inf:
            raise NotFinite
    return output


def is_finite(values: pa.Array) -> bool:
    """Of every number, however deep in arrays, maps and structs."""
    kind = values.type
    if pa.types.is_floating(kind):
        return pc.all(pc.is_finite(values), min_count=0).as_py()
    if pa.types.is_struct(kind):
        return all(map(is_finite, values.flatten()))
    if pa.types.is_map(kind):
        return is_finite(values.items)
    return not pa.types.is_nested(kind) or is_finite(values.flatten())
