"""Which GPU a tensor is on. The mark is on its storage, so views share it, and it ends with the memory."""

import threading

import torch

from tests.devices.simulator.driver import driver

HOST = None
_PLAIN = {int, float, bool, str, type(None), torch.dtype, torch.device}


class _Thread(threading.local):
    # Where a tensor lies that no call has been seen to make: on the host, or in a backward pass on its GPU.
    birthplace = HOST


thread = _Thread()


class _Allocation:
    gpu, size = HOST, 0

    def __init__(self, gpu, size):
        if gpu is not HOST:
            driver.allocate(gpu, size)
            self.gpu, self.size = gpu, size

    def __del__(self, allocated=driver.allocated):
        if self.size:
            allocated[self.gpu] -= self.size


_ON_HOST = _Allocation(HOST, 0)


def place_of(tensor):
    """A GPU's number, or HOST."""
    return settle(tensor, thread.birthplace)


def settle(tensor, place):
    """Puts a tensor there unless it has a place already, and gives its place."""
    if (storage := _storage(tensor)) is None:
        return HOST
    if (allocation := getattr(storage, "allocation", None)) is None:
        allocation = storage.allocation = _ON_HOST if place is HOST else _Allocation(place, storage.nbytes())
    return allocation.gpu


def move(tensor, place):
    """For a tensor that autograd made, whose place follows from its owner's."""
    if settle(tensor, place) != place and (storage := _storage(tensor)) is not None:
        storage.allocation = _Allocation(place, storage.nbytes())


def device_at(place):
    return torch.device("cpu") if place is HOST else torch.device("cuda", place)


def place_named(device):
    """Of a `device` argument."""
    return driver.use(device) if isinstance(device, int) or torch.device(device).type == "cuda" else HOST


def tensors_in(value):
    if isinstance(value, torch.Tensor):
        return [value]
    if type(value) in _PLAIN:
        return []
    if isinstance(value, list | tuple):
        # Long lists of numbers are common, and hold no tensors.
        if len(value) > 64 and isinstance(value[0], int | float):
            return []
        return [tensor for part in value for tensor in tensors_in(part)]
    if isinstance(value, slice):
        return tensors_in((value.start, value.stop, value.step))
    return tensors_in(list(value.values())) if isinstance(value, dict) else []


def _storage(tensor):
    with torch._C.DisableTorchFunction():
        if not tensor.is_cpu or tensor.layout != torch.strided:
            return None
        return tensor.untyped_storage()
