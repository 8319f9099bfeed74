"""What a process keeps on a GPU between tasks, and gives back when another needs the room.

A process says in a notice which GPU it holds memory on, and a thread of it waits for requests. It alone
knows whether it is idle, so a busy process is never harmed.
"""

from __future__ import annotations

import logging
import os
import sys
import threading
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

from sparkloom_server.executor.allocator import release_dropped_models
from sparkloom_server.executor.gpus import Gpu
from sparkloom_server.executor.memory import ran_out_of_memory
from sparkloom_server.executor.notices import Notices, at_the_board
from sparkloom_server.executor.room_requests import answer_requests, ask_for_room

log = logging.getLogger(__name__)

T = TypeVar("T")


@dataclass(frozen=True)
class Holding:
    gpu: str
    # The ids of a runner's models, which any task can use.
    models: tuple[str, ...] = ()


holdings = Notices(Holding)
# Each is called when kept models have been dropped.
after_dropping: list[Callable[[], None]] = []
_caches: list[dict[Any, Any]] = []
# Held by a task while it uses the GPU, and by the thread while it releases.
_turn = threading.Lock()
_is_occupied = False
_gpu: Gpu | None = None
_posted: Holding | None = None
_ends_when_asked = False


def releasable_cache() -> dict[Any, Any]:
    """For models that are only kept so that they need not be loaded again."""
    _caches.append({})
    return _caches[-1]


def keeps_models() -> bool:
    return any(_caches)


def latest_gpu() -> Gpu | None:
    return _gpu


def end_when_asked() -> None:
    """For a process that is cheap to replace. Nothing but its end frees its CUDA context."""
    global _ends_when_asked
    _ends_when_asked = True


def occupy(gpu: Gpu) -> None:
    """Until `vacate`, this process is busy."""
    global _gpu, _is_occupied
    if not _is_occupied:
        _turn.acquire()
        _is_occupied = True
    if _gpu and gpu != _gpu:
        _release()
    _gpu = gpu
    if _posted is None:
        offer_models(())


def offer_models(models: tuple[str, ...]) -> None:
    global _posted
    if _gpu and _posted != (holding := Holding(_gpu.name, models)):
        _posted = holding
        try:
            answer_requests(_give_way)
            with at_the_board():
                holdings.post(holding)
        except OSError as error:
            log.warning("Other processes cannot ask this one for its GPU's memory: %s", error)


def vacate() -> None:
    global _is_occupied
    if not _is_occupied:
        return
    try:
        # A GPU that has failed raises.
        with suppress(RuntimeError):
            release_dropped_models()
        if _gpu and not _ends_when_asked and not sys.modules["torch"].cuda.memory_reserved(_gpu.index):
            _withdraw()
    finally:
        _is_occupied = False
        _turn.release()


def make_room(*, patience_seconds: float, keeping: Hashable = None) -> bool:
    """Frees what is kept on this task's GPU, here and in idle processes. Says whether there was anything.

    A process that is still busy after `patience_seconds` keeps what it has.
    """
    if not (_is_occupied and _gpu):
        return False
    dropped = _drop(keeping)
    release_dropped_models()
    try:
        with at_the_board():
            pids = [pid for pid, each in holdings.of_others().items() if each.gpu == _gpu.name]
    except OSError:
        return dropped
    return ask_for_room(pids, _gpu.name, patience_seconds) or dropped


def with_room(compute: Callable[[], T], keeping: Callable[[], Hashable] = lambda: None) -> T:
    """If the GPU is full, computes once more without what is only kept there."""
    try:
        return compute()
    except Exception as error:
        if not (ran_out_of_memory(error) and make_room(patience_seconds=0.2, keeping=keeping())):
            raise
    # Only now is the traceback gone, with the tensors that it held.
    release_dropped_models()
    return compute()


def _give_way(name: str, patience_seconds: float) -> bool:
    if not _turn.acquire(timeout=patience_seconds):
        return False
    try:
        if _ends_when_asked:
            os._exit(0)
        if _posted and _posted.gpu == name:
            _release()
        return True
    finally:
        _turn.release()


def _release() -> None:
    _drop()
    _withdraw()
    cuda = sys.modules["torch"].cuda
    with suppress(RuntimeError):
        if _gpu and cuda.is_initialized():
            # A new thread starts on the first GPU, and would make a context there.
            cuda.set_device(_gpu.index)
        release_dropped_models()


def _drop(keeping: Hashable = None) -> bool:
    dropped = [(each, key) for each in _caches for key in each if key != keeping]
    for each, key in dropped:
        del each[key]
    for tell in after_dropping:
        tell()
    return bool(dropped)


def _withdraw() -> None:
    global _posted
    _posted = None
    holdings.withdraw()
