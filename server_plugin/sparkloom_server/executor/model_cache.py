"""Loaded models, kept between the tasks that one process runs."""

from __future__ import annotations

import os
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from sparkloom_server.executor import gpu_memory
from sparkloom_server.executor.allocator import release_dropped_models, release_freed_memory

T = TypeVar("T")

_MOST_WITH_ADAPTERS = 128
_loaded: dict[Hashable, Any] = gpu_memory.releasable_cache()
_latest: Hashable = None
_most_models = 2
_is_full: Callable[[], bool] = bool


def limit(most_models: int, is_full: Callable[[], bool]) -> None:
    global _most_models, _is_full
    _most_models, _is_full = most_models, is_full


def most() -> int:
    """The adapters that share a base count as one model."""
    return int(os.environ.get("SPARKLOOM_MODELS_PER_WORKER", _most_models))


def get(key: Hashable) -> Any:
    global _latest
    _latest = key
    if key in _loaded:
        _loaded[key] = _loaded.pop(key)
    return _loaded.get(key)


def get_or_load(key: Hashable, load: Callable[[], T], base: Hashable = None) -> T:
    """Room is made before loading, so the limit bounds the peak too.

    An adapter names its `base` here, and once it is loaded in an attribute of that name.
    """
    if get(key) is None:
        _make_room(base)
        _loaded[key] = load()
        release_freed_memory()
    return _loaded[key]


def on_base(base: Hashable) -> dict[Hashable, Any]:
    """Its adapters, from the one that was used longest ago."""
    return {key: model for key, model in _loaded.items() if _base_of(key) == base}


def drop(keys: list[Hashable]) -> None:
    for key in keys:
        del _loaded[key]
    if keys:
        release_dropped_models()


def _base_of(key: Hashable) -> Hashable:
    return getattr(_loaded[key], "base", None) or key


def _make_room(base: Hashable) -> None:
    by_base: dict[Hashable, list[Hashable]] = {}
    for key in _loaded:
        by_base[_base_of(key)] = [*by_base.pop(_base_of(key), []), key]
    # One adapter stays, or its base would be dropped only to be loaded again.
    staying = by_base.pop(base, [])[-1:]
    for keys in list(by_base.values())[: max(0, len(by_base) + 1 - most())]:
        drop(keys)
    for key in [each for each in _loaded if each not in staying]:
        if len(_loaded) < max(most(), _MOST_WITH_ADAPTERS) and not _is_full():
            return
        drop([key])


def loaded_keys() -> list[Any]:
    return list(_loaded)


def with_room(compute: Callable[[], T]) -> T:
    """If the GPU is full, computes once more, beside no idle model but the one last asked for."""
    return gpu_memory.with_room(compute, lambda: _latest)
