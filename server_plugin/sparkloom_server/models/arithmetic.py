"""Computing in 16 bits, also on hardware that has no instructions for them, and in TF32."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from functools import cache
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from sparkloom_server.executor.device import allow_tf32, has_instructions_for
from sparkloom_server.models.nested import map_tensors
from sparkloom_server.models.products import product
from sparkloom_server.torch_versions import Interceptor, find

log = logging.getLogger(__name__)

HALVES = (torch.bfloat16, torch.float16)
_aten = torch.ops.aten
_PRODUCTS = {_aten.mm, _aten.addmm}
_OTHER_HEAVY = {_aten.bmm, _aten.baddbmm, _aten.convolution, _aten.convolution_backward}
# Few enough that a widened block of a weight is still in the CPU's cache when it is multiplied.
_BLOCK_VALUES, _NARROWEST_BLOCK = 1 << 18, 64
_is_widening = ContextVar("is_widening", default=False)


def narrowest_type(module: torch.nn.Module) -> torch.dtype:
    return next((each.dtype for each in module.parameters() if each.dtype in HALVES), torch.float32)


def cast_floats(value: Any, sources: tuple[torch.dtype, ...], dtype: torch.dtype) -> Any:
    """Converts the tensors that have one of the types in `sources`, however they are nested."""
    return map_tensors(lambda each: each.to(dtype) if each.dtype in sources else each, value)


def in_fp32(function: Callable[..., Any], /, *arguments: Any, **named: Any) -> Any:
    """Calls it with any 16-bit tensors widened."""
    arguments, named = cast_floats((arguments, named), HALVES, torch.float32)
    return function(*arguments, **named)


def fast_kernels(device: torch.device, dtype: torch.dtype) -> AbstractContextManager[Any]:
    """Where torch's own 16-bit kernels would take many times as long as fp32, borrows the fp32 ones."""
    if dtype not in HALVES or _is_native(device, dtype) or _is_widening.get():
        return nullcontext()
    return _widening(_Widening(dtype))


@contextmanager
def _widening(mode: AbstractContextManager[Any]) -> Iterator[None]:
    previous = _is_widening.set(True)
    try:
        with mode:
            yield
    finally:
        _is_widening.reset(previous)


@cache
def _is_native(device: torch.device, dtype: torch.dtype) -> bool:
    if not (native := has_instructions_for(device, dtype)):
        log.warning("This %s has no instructions for %s, so it multiplies in fp32.", device.type, dtype)
    return native


def mixed_precision(device: torch.device) -> AbstractContextManager[Any]:
    """bf16 arithmetic for a module that has fp32 weights."""
    # The cache would hold a second copy of every weight until the block ends.
    return torch.autocast(device.type, torch.bfloat16, cache_enabled=False)


@contextmanager
def fp32_arithmetic() -> Iterator[None]:
    """What a module would compute if all its weights were in fp32, without the memory. Not for gradients."""
    with _Fp32Arguments(), _widening(_Fp32() if Interceptor.is_available() else _Fp32Functions()):
        yield


class _Fp32Arguments(TorchFunctionMode):
    """For the functions that refuse mixed types before `_Fp32` sees them."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "").startswith(("conv", "group_norm", "rms_norm", "scaled_dot_product")):
            return in_fp32(func, *args, **(kwargs or {}))
        return func(*args, **(kwargs or {}))


class _Fp32Functions(TorchFunctionMode):
    """Does `_Fp32`'s work more slowly, since it sees only whole functions and widens whole weights."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        writes = (name.endswith("_") and not name.endswith("__")) or "out" in kwargs
        if writes or name in ("__get__", "__set__", "__setitem__"):
            return func(*args, **kwargs)
        if name in ("half", "bfloat16"):
            return args[0].float()

        def wide(value: Any) -> Any:
            return torch.float32 if isinstance(value, torch.dtype) and value in HALVES else value

        return in_fp32(func, *map(wide, args), **{key: wide(value) for key, value in kwargs.items()})


class _Fp32(Interceptor):
    """Widens what each operation reads, and lets none make a 16-bit tensor."""

    def run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        operation = func.overloadpacket
        if _is_composite(func) or operation in (_aten.to, _aten.type_as):
            with self:
                return func.decompose(*args, **kwargs)
        if func.is_view or operation.__name__.endswith("_") or "out" in kwargs:
            return func(*args, **kwargs)
        if operation is _aten.embedding:
            return func(*args, **kwargs).float()
        if operation in _PRODUCTS and not kwargs and args[-1].dtype in HALVES:
            return _product(args[-2].float(), args[-1], *args[:-2])
        if kwargs.get("dtype") in HALVES:
            kwargs = {**kwargs, "dtype": torch.float32}
        return in_fp32(func, *args, **kwargs)


class _Widening(Interceptor):
    """Does heavy operations in fp32, and rounds their results. The weights stay in 16 bits."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self._dtype = dtype
        self._heavy = {*_PRODUCTS, *_OTHER_HEAVY, find("cpu_attention"), find("cpu_attention_backward")}

    def run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        dtype, operation = self._dtype, func.overloadpacket
        # In inference mode, an operation such as `linear` arrives whole.
        if _is_composite(func):
            with self:
                return func.decompose(*args, **kwargs)
        if operation not in self._heavy or "out" in kwargs or args[0].dtype != dtype:
            return func(*args, **kwargs)
        if operation in _PRODUCTS and not kwargs:
            return _product(*args[-2:], *args[:-2])
        wide_args, wide_kwargs = cast_floats((args, kwargs), (dtype,), torch.float32)
        result = func(*wide_args, **wide_kwargs)
        if operation is find("cpu_attention"):
            # Its second result is in fp32 for any input.
            return result[0].to(dtype), result[1]
        return cast_floats(result, (torch.float32,), dtype)


@cache
def _is_composite(func: Any) -> bool:
    whole = (_aten.linear, _aten.matmul, _aten.einsum, _aten.conv1d, _aten.conv2d)
    return func.overloadpacket in (*whole, _aten.scaled_dot_product_attention)


def _product(left: torch.Tensor, right: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    wide, result = left.float(), left.new_empty(len(left), right.shape[1])
    # With many rows, the multiplication outweighs the copy and wants large blocks.
    width = max(_NARROWEST_BLOCK, _BLOCK_VALUES // max(1, len(right)), min(4 * len(left), 1024))
    for start in range(0, right.shape[1], width):
        columns = slice(start, start + width)
        block = product(wide, right[:, columns].float())
        result[:, columns] = block if bias is None else block.add_(bias.expand_as(result)[:, columns])
    return result


class Tf32:
    """Multiplies fp32 on a GPU's tensor cores, which round the factors to 11 significant bits.

    torch's switches hold for the whole process, which computes for one caller at a time.
    """

    def __init__(self, module: torch.nn.Module) -> None:
        # A user's own module may multiply raw features, such as dates, so it gets torch's defaults.
        self._products = type(module).__module__.startswith(("transformers", "peft"))
        self._rotaries = [each for each in module.modules() if "rotary" in type(each).__name__.lower()]

    @contextmanager
    def allowed(self) -> Iterator[None]:
        with ExitStack() as undoing:
            undoing.callback(_forbid)
            # Older transformers gets their angles by a product, which would round positions past 2,048.
            for rotary in self._rotaries:
                undoing.enter_context(rotary.register_forward_pre_hook(_forbid))
                undoing.enter_context(rotary.register_forward_hook(self._allow, always_call=True))
            self._allow()
            yield

    def _allow(self, *_: object) -> None:
        allow_tf32(products=self._products, convolutions=True)


def _forbid(*_: object) -> None:
    allow_tf32(products=False, convolutions=False)
