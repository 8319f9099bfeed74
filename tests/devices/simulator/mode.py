"""CUDA's rules for each call of torch: which tensors may meet, and where the result lies."""

from contextlib import nullcontext
from functools import cache

import torch
from torch.overrides import TorchFunctionMode

from tests.devices.simulator import syncs
from tests.devices.simulator.driver import driver
from tests.devices.simulator.kernels import STAND_INS
from tests.devices.simulator.placement import HOST, device_at, move, place_named, place_of, settle, tensors_in

_CPU = torch.device("cpu")
# They look only at shapes and types, so they run no kernel and mix any devices.
_METADATA = {"size", "dim", "numel", "nelement", "stride", "element_size", "data_ptr", "untyped_storage"}
_METADATA |= {"is_floating_point", "is_complex", "is_contiguous", "storage_offset", "__len__", "__hash__"}
_METADATA |= {"_has_compatible_shallow_copy_type", "_parse_to", "device", "result_type", "requires_grad_"}
# The first tensor decides, and the others may be anywhere.
_FOLLOW_THE_FIRST = {"expand_as", "view_as", "reshape_as", "backward", "grad", "ctc_loss", "tensor_split"}
_FOLLOW_THE_FIRST |= {"_pack_padded_sequence", "_pad_packed_sequence", "lstm", "gru", "__deepcopy__"}
# Without `device` they make a tensor on the host, even from sizes that lie on a GPU.
_FACTORIES = {"arange", "empty", "zeros", "ones", "full", "linspace", "eye", "rand", "randn", "randint"}
_FROM_DATA = {"tensor", "as_tensor", "asarray", "new_tensor"}
_DRAW = {"rand", "randn", "randint", "randperm", "rand_like", "randn_like", "randint_like", "multinomial"}
_DRAW |= {"bernoulli", "bernoulli_", "normal", "normal_", "uniform_", "exponential_", "random_"}
_DRAW |= {"dropout", "dropout1d", "dropout2d", "scaled_dot_product_attention", "multi_head_attention_forward"}
# What the CPU's kernels say where CUDA's would assert.
_ASSERTS = ("out of range in self", "out of bounds", "probability tensor contains", "between 0 and 1")
_ONLY_ON_CPUS = ("mkldnn", "onednn", "_for_cpu")


class CudaRules(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = getattr(func, "__name__", ""), dict(kwargs or {})
        if name in _METADATA:
            return func(*args, **kwargs)
        return _SPECIAL.get(name, _compute)(func, name, args, kwargs)


def _compute(func, name, args, kwargs):
    kwargs.pop("pin_memory", None)
    tensors = tensors_in((*args, *kwargs.values()))
    if kwargs.get("device") is not None or name in _FACTORIES:
        place = _take_device(kwargs)
        for tensor in tensors if name in _FACTORIES else ():
            syncs.copied(8, place_of(tensor), HOST, False)
        # So that none of them passes for a result.
        list(map(place_of, tensors))
    elif name in _FOLLOW_THE_FIRST:
        place, *_ = [*map(place_of, tensors), HOST]
    else:
        place = _common_place(name, tensors)
    if (generator := kwargs.get("generator")) is not None and (generator.device == _CPU) != (place is HOST):
        raise RuntimeError(f"Expected a '{device_at(place).type}' device type for generator, in {name}")
    return _run(place, func, name, args, kwargs)


def _run(place, func, name, args, kwargs):
    if place is HOST:
        result = func(*args, **kwargs)
    else:
        driver.require_health()
        if _is_only_on_cpus(getattr(func, "__module__", ""), name):
            raise NotImplementedError(f"Could not run '{name}' with arguments from the 'CUDA' backend.")
        syncs.called(name, args, kwargs)
        try:
            with driver.drawing_on(place) if name in _DRAW else nullcontext():
                result = STAND_INS.get(name.removesuffix(".default"), func)(*args, **kwargs)
        except (IndexError, RuntimeError) as error:
            # The host checks an index that is a plain number.
            by_host = name in ("__getitem__", "__setitem__") and not syncs.gathering(_parts(args[1]))
            if not by_host and any(text in str(error) for text in _ASSERTS):
                raise driver.fail() from error
            raise
    for tensor in tensors_in(result):
        settle(tensor, place)
    return result


@cache
def _is_only_on_cpus(module, name):
    return any(mark in f"{module}.{name}" for mark in _ONLY_ON_CPUS)


def _common_place(name, tensors):
    places = list(map(place_of, tensors)) or [HOST]
    if places.count(places[0]) == len(places):
        return places[0]
    found = set(places) - {HOST}
    if any(at is HOST and _must_move(name, each) for at, each in zip(places, tensors, strict=True)):
        found.add(HOST)
    if name.endswith("_") and not name.endswith("__"):
        found.add(places[0])
    if len(found) > 1:
        first, second, *_ = map(device_at, found)
        raise RuntimeError(
            f"Expected all tensors to be on the same device, but found {first} and {second}, in {name}"
        )
    return found.pop()


def _must_move(name, tensor):
    """A number may come from the host. So may the empty weight that WavLM's attention never reads."""
    return tensor.dim() and tensor.is_cpu and (tensor.numel() or name != "multi_head_attention_forward")


def _take_device(kwargs):
    place = place_named(_CPU if kwargs.get("device") is None else kwargs["device"])
    if place is not HOST:
        kwargs["device"] = _CPU
    return place


def _get(func, _, args, kwargs):
    attribute, place = getattr(func.__self__, "__name__", ""), place_of(args[0])
    if place is not HOST and attribute in ("device", "is_cuda", "is_cpu"):
        return {"device": device_at(place), "is_cuda": True, "is_cpu": False}[attribute]
    value = func(*args, **kwargs)
    if attribute == "grad" and value is not None:
        move(value, place)
    return value


def _set(func, _, args, kwargs):
    if getattr(func.__self__, "__name__", "") == "grad":
        _common_place("grad_", tensors_in(args))
    return func(*args, **kwargs)


def _to(func, name, args, kwargs):
    tensor, *rest = args
    if not isinstance(tensor, torch.Tensor):
        return func(*args, **kwargs)
    copy, source = kwargs.pop("copy", False), place_of(tensor)
    if name in ("cpu", "cuda"):
        named = rest[0] if rest else kwargs.pop("device", None)
        rest = [name if named is None else named]
    if rest and isinstance(rest[0], torch.Tensor) and not rest[0].is_meta:
        rest = [device_at(place_of(rest[0])), rest[0].dtype, *rest[1:]]
    if rest and type(rest[0]) is int:
        rest[0] = device_at(rest[0])
    if type(kwargs.get("device")) is int:
        kwargs["device"] = device_at(kwargs["device"])
    device, dtype, non_blocking, layout = torch._C._nn._parse_to(*rest, **kwargs)
    target = source if device is None else place_named(device)
    syncs.copied(tensor.nbytes, source, target, non_blocking)
    options = {
        "device": device if target is HOST else _CPU,
        "dtype": dtype,
        "copy": copy or target != source,
        "memory_format": layout or torch.preserve_format,
    }
    if source is not HOST:
        driver.require_health()
    changes = options["copy"] or dtype not in (None, tensor.dtype)
    return _run(target, torch.Tensor.to, "to", [tensor], options) if changes else tensor.to(**options)


def _from_data(func, name, args, kwargs):
    kwargs.pop("pin_memory", None)
    data = args[-1] if name == "new_tensor" or len(args) == 1 else kwargs.get("data", args[:1])
    source = place_of(data) if isinstance(data, torch.Tensor) else HOST
    usual = place_of(args[0]) if name == "new_tensor" else source
    place = usual if kwargs.get("device") is None else _take_device(kwargs)
    for element in [] if isinstance(data, torch.Tensor) else tensors_in(data):
        syncs.copied(8, place_of(element), HOST, False)
    result = func(*args, **kwargs)
    if place != source:
        syncs.copied(result.nbytes, source, place, False)
        # It may share its memory with the data.
        result = result.clone() if name in ("as_tensor", "asarray") else result
    settle(result, place)
    return result


def _copy(func, name, args, kwargs):
    non_blocking = args[2] if len(args) > 2 else kwargs.get("non_blocking")
    places = [HOST]
    for target, source in zip(tensors_in(args[0]), tensors_in(args[1]), strict=False):
        places += [place_of(source), place_of(target)]
        syncs.copied(source.nbytes, *places[-2:], non_blocking)
    return _run(next((at for at in places if at is not HOST), HOST), func, name, args, kwargs)


def _index(func, name, args, kwargs):
    tensor, parts, values = args[0], _parts(args[1]), args[2:]
    place, gathers = place_of(tensor), syncs.gathering(parts)
    for index in tensors_in(gathers):
        if place_of(index) not in (HOST, place) and index.dim():
            raise RuntimeError("indices should be either on cpu or on the same device as the indexed tensor")
    if gathers:
        _common_place(name, tensors_in([tensor, *values]))
    if place is not HOST:
        syncs.indexed(tensor, parts, *values)
    else:
        for each in tensors_in([parts, values]):
            syncs.copied(each.nbytes, place_of(each), HOST, False)
    return _run(place, func, name, args, kwargs)


def _parts(index):
    return index if isinstance(index, tuple) else (index,)


def _numpy(func, _, args, kwargs):
    if (place := place_of(args[0])) is HOST:
        return func(*args, **kwargs)
    if not kwargs.get("force"):
        raise TypeError(f"can't convert {device_at(place)} device type tensor to numpy. Use Tensor.cpu().")
    syncs.sync(args[0].nbytes)
    return func(*args, **kwargs).copy()


def _pin(func, _, args, kwargs):
    if place_of(args[0]) is not HOST:
        raise RuntimeError("cannot pin a tensor that is on a GPU: only dense CPU tensors can be pinned")
    # Pinned memory belongs to a context, which a thread that has chosen no GPU makes on the first.
    driver.use()
    settle(pinned := args[0].clone(), HOST)
    return pinned


def _get_device(func, _, args, kwargs):
    return -1 if (place := place_of(args[0])) is HOST else place


_SPECIAL = {
    "__get__": _get,
    "__set__": _set,
    "get_device": _get_device,
    "pin_memory": _pin,
    **dict.fromkeys(("to", "cpu", "cuda", "type_as"), _to),
    **dict.fromkeys(_FROM_DATA, _from_data),
    **dict.fromkeys(("copy_", "_foreach_copy_"), _copy),
    **dict.fromkeys(("__getitem__", "__setitem__"), _index),
    **dict.fromkeys(("numpy", "__array__"), _numpy),
}
