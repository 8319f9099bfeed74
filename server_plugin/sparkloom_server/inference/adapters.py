"""When a model shares its base with others, and what an adapter keeps while they are used."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import torch

from sparkloom_server.executor import model_cache
from sparkloom_server.inference.engines.generation import prefix_cache
from sparkloom_server.inference.engines.openvino_engine import MODEL_TYPES, OpenVinoEngine
from sparkloom_server.inference.engines.torch_engine import TorchEngine
from sparkloom_server.models.precision import Precision
from sparkloom_server.models.sharing import CHANGE_THEIR_WEIGHTS, Sharing
from sparkloom_server.store.cache import cached_version, weights_among
from sparkloom_server.store.store import Store, are_public
from sparkloom_server.tasks.base import InferenceTask
from sparkloom_server.tasks.model_spec import ModelSpec

# So many adapters can take turns and keep their prompts, the idle ones within this share of a prefix cache.
_FEW, _IDLE_SHARE = 4, 0.25


@dataclass
class Held:
    task: InferenceTask[Any]
    engine: TorchEngine
    # The rest is of an adapter that shares its base, or that would if there were a second.
    base: Hashable = None
    is_merged: bool = False
    # How many of the base's other adapters have been used since its last use, and between its last two.
    age: int = _FEW
    gap: int = _FEW


def sharing_for(
    task: InferenceTask[Any], spec: ModelSpec, store: Store, tenant: str, device: Any, precision: Precision
) -> Sharing | None:
    """None if the model needs weights of its own. Quantized ones lie in its modules."""
    weights, changes = weights_among(spec.files), task.folder.config.get("model_type") in CHANGE_THEIR_WEIGHTS
    if not weights or changes or spec.has_user_code or precision.bits:
        return None
    who = None if are_public(weights) else tenant
    base = (who, cached_version(store, weights), device, precision.dtype or task.stored_type)
    return Sharing(base, tenant, {name: file.sha256 for name, file in spec.files.items()})


def hold_adapter(
    key: Hashable,
    task: InferenceTask[Any],
    sharing: Sharing,
    precision: Precision,
    load: Callable[[], tuple[InferenceTask[Any], TorchEngine]],
) -> Held:
    """In fp32 an adapter is a little faster merged, which it is for as long as its base has no other."""
    others = {other: held.is_merged for other, held in model_cache.on_base(sharing.base).items()}
    model_cache.drop([other for other, is_merged in others.items() if is_merged])
    merges = not others and (precision.dtype or task.stored_type) == torch.float32
    task.folder.sharing = None if merges else sharing

    def hold() -> Held:
        return Held(*load(), sharing.base if merges or sharing.is_light else None, merges)

    return model_cache.get_or_load(key, hold, sharing.base)


def take_turn(held: Held) -> None:
    """Has its base's other adapters give up what is many times as large as they, and unlikely to be used."""
    if not held.age:
        return
    held.gap, held.age = held.age, 0
    room = _IDLE_SHARE * prefix_cache.most_bytes()
    others = [each for each in model_cache.on_base(held.base).values() if each is not held]
    for age, other in enumerate(reversed(others), 1):
        if prefixes := vars(other.engine).get("prefixes"):
            size = sum(each.nbytes for each in prefixes.layers.values())
            if max(age, other.gap) < _FEW and size <= room:
                room -= size
            else:
                del other.engine.prefixes
        if age >= _FEW and (sharing := other.task.folder.sharing):
            sharing.let_go()
        # A conversion is a whole model. It goes, with the work that counts towards one, when that would.
        if other.age < model_cache.most() <= age:
            _forget_conversion(other)
        other.age = age


def _forget_conversion(held: Held) -> None:
    if isinstance(held.engine, OpenVinoEngine) and held.task.folder.config["model_type"] in MODEL_TYPES:
        held.engine = OpenVinoEngine(held.engine.module)
