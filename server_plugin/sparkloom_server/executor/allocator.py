"""Telling glibc when to give freed memory back to the system."""

from __future__ import annotations

import ctypes
import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager

libc = ctypes.CDLL(None)
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_frozen_modules = 0


def release_freed_memory() -> None:
    """glibc keeps freed blocks that lie between others, which after a model's load are many."""
    if hasattr(libc, "malloc_trim"):
        libc.malloc_trim(0)


def release_dropped_models() -> None:
    """A model with hooks waits for Python's collector, and torch then keeps what it held on a GPU."""
    if torch := sys.modules.get("torch"):
        gc.collect()
        release_freed_memory()
        if torch.cuda.is_initialized():
            torch.cuda.empty_cache()


def freeze_new_imports() -> None:
    """Spark collects after each task, and walking the imported modules takes longer than a small task.

    Only for a process that holds no model, since a frozen cycle is never freed.
    """
    global _frozen_modules
    if len(sys.modules) > _frozen_modules:
        _frozen_modules = len(sys.modules)
        release_dropped_models()
        gc.freeze()


@contextmanager
def collecting_later() -> Iterator[None]:
    """Loading a model or a tokenizer makes so many objects that Python's collector runs again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def keep_freed_memory() -> None:
    """Or else each layer's outputs would be new pages, which the system has to clear first."""
    # The first is the most that glibc allows.
    _set_thresholds(32 << 20, 256 << 20)


@contextmanager
def freeing_at_once() -> Iterator[None]:
    """glibc would keep the buffers of shards or of paged weights, and seldom find one that it can reuse."""
    _set_thresholds(1 << 20, 2 << 20)
    try:
        yield
    finally:
        keep_freed_memory()


def _set_thresholds(own_mapping: int, trim: int) -> None:
    if hasattr(libc, "mallopt"):
        libc.mallopt(_M_MMAP_THRESHOLD, own_mapping)
        libc.mallopt(_M_TRIM_THRESHOLD, trim)
