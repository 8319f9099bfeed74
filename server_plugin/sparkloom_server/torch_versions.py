"""Every private name of torch that we use, and every public one that some version or platform lacks.

Each is only a faster way. Where one is missing, the same results come by a slower one.
"""

from __future__ import annotations

import inspect
import pkgutil
from collections.abc import Callable
from contextlib import nullcontext
from functools import cache
from typing import Any

import torch

NAMES = {
    "abort_groups": "torch.distributed.distributed_c10d:_abort_process_group",
    "batch_norm": "torch.nn.modules.batchnorm:_BatchNorm",
    "conversion": "torch:ops.aten._to_copy",
    "cpu_attention": "torch:ops.aten._scaled_dot_product_flash_attention_for_cpu",
    "cpu_attention_backward": "torch:ops.aten._scaled_dot_product_flash_attention_for_cpu_backward",
    "cuda_attention": "torch:ops.aten._scaled_dot_product_efficient_attention",
    "dispatch_mode": "torch.utils._python_dispatch:TorchDispatchMode",
    "dynamo": "torch:_dynamo",
    # Not in torch 2.11, on which `make test-gpu` also runs. Dropout then draws torch's own masks.
    "redispatch": "torch.overrides:redispatch_function",
    "sparse_indices": "torch:Tensor._indices",
    # Not on Apple silicon, where torch is built without oneDNN.
    "onednn_has_bf16": "torch:ops.mkldnn._is_mkldnn_bf16_supported",
    "onednn_int8_linear": "torch:ops.onednn.qlinear_pointwise",
    "onednn_int8_pack": "torch:ops.onednn.qlinear_prepack",
    "onednn_linear": "torch:ops.mkldnn._linear_pointwise",
}


@cache
def find(name: str) -> Any:
    """What a key of `NAMES` stands for, or None if this torch lacks it."""
    try:
        return pkgutil.resolve_name(NAMES[name])
    except (AttributeError, ImportError):
        return None


def preload_for_optimizers() -> None:
    """The first optimizer would import this, which takes a second."""
    find("dynamo")


def without_buffer_syncs(parallel: Any) -> dict[str, Any]:
    """For DistributedDataParallel, whose argument has its new name from torch 2.13."""
    is_new = "forward_sync_buffers" in inspect.signature(parallel).parameters
    return {"forward_sync_buffers" if is_new else "broadcast_buffers": False}


def onednn_has_bf16() -> bool | None:
    """Whether oneDNN computes in bf16, if only by imitation. None where it cannot be asked."""
    ask = find("onednn_has_bf16")
    return ask() if ask else None


def is_batch_norm(module: torch.nn.Module) -> bool:
    nn = torch.nn
    lazy = (nn.LazyBatchNorm1d, nn.LazyBatchNorm2d, nn.LazyBatchNorm3d)
    public = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm, *lazy)
    return isinstance(module, find("batch_norm") or public)


def used_rows(sparse: torch.Tensor) -> torch.Tensor:
    """In any order, and perhaps with repeats."""
    indices = find("sparse_indices")
    return (indices(sparse) if indices else sparse.coalesce().indices())[0]


def abort_process_groups() -> None:
    """Leaves them without waiting for the collectives that peers are still in."""
    if abort := find("abort_groups"):
        abort()
    elif world := torch.distributed.group.WORLD:
        world.abort()
        torch.distributed.destroy_process_group()


@cache
def copy_repeated_keys() -> None:
    """transformers repeats a model's only key head, such as a small Gemma's, with a stride of 0.

    In torch 2.13, CUDA's attention then gives the last of 65, 129 or 193 tokens the mask of the first.
    """
    from transformers.integrations import sdpa_attention

    repeat = sdpa_attention.repeat_kv

    def repeat_kv(states: torch.Tensor, times: int) -> torch.Tensor:
        repeated = repeat(states, times)
        return repeated.contiguous() if repeated.is_cuda and not repeated.stride(1) else repeated

    sdpa_attention.repeat_kv = repeat_kv


class Interceptor:
    """While it is entered, torch's operators go through `run`. Where torch has no way to, they just run."""

    def __init__(self) -> None:
        base = find("dispatch_mode")
        self._mode = _mode_class(base)(self.run) if base else nullcontext()

    @staticmethod
    def is_available() -> bool:
        return find("dispatch_mode") is not None

    def run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def __enter__(self) -> None:
        self._mode.__enter__()

    def __exit__(self, *failure: Any) -> None:
        self._mode.__exit__(*failure)


@cache
def _mode_class(base: Any) -> Any:
    class Mode(base):
        def __init__(self, run: Callable[..., Any]) -> None:
            super().__init__()
            self._run = run

        def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            return self._run(func, args, kwargs or {})

    return Mode
