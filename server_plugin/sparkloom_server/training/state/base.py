"""What the training loop, the exchanges and checkpoints may know of a model's state."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch

from sparkloom_protos.errors import PlanError
from sparkloom_server.models.paging import page_out
from sparkloom_server.training.state.compression import GROUP

# 16 MB: what one averaging task holds a few of, however large the model or the gang.
SLICE_VALUES = 4 << 20
_SMALLEST_SLICE = 1 << 16
_FEWEST_SLICES = 8


@dataclass(frozen=True)
class Slice:
    start: int
    stop: int
    # Buffers, such as BatchNorm's variances, get the plain mean: momentum could make one negative.
    is_buffer: bool

    def of(self, vector: torch.Tensor) -> torch.Tensor:
        return vector[self.start : self.stop]


class ModelState(ABC):
    """The trained parameters and the float buffers, as a sequence of fp32 values cut into slices."""

    slices: list[Slice]
    # Which part of a replica this is, and of how many.
    shard, shards = 0, 1
    # What an optimizer changes.
    parameters: list[torch.Tensor]

    def __init__(self, model: torch.nn.Module) -> None:
        self._model = model
        # A buffer that holds an infinity is a constant mask, whose change would be NaN.
        self._buffers = {
            name: buffer
            for name, buffer in saved_buffers(model).items()
            if buffer.is_floating_point() and buffer.isfinite().all()
        }

    @abstractmethod
    def values(self, part: Slice) -> torch.Tensor:
        """Perhaps a view. After changing it, call `put`."""

    def put(self, part: Slice, values: torch.Tensor) -> None:
        self.values(part).copy_(values)

    def file_number(self, number: int) -> int:
        """That of this shard's part of a slice or of a replica, in a checkpoint."""
        return number * self.shards + self.shard

    def counters(self) -> dict[str, torch.Tensor]:
        """The integer buffers, which each replica keeps for itself."""
        return {
            name: each for name, each in saved_buffers(self._model).items() if not each.is_floating_point()
        }

    def collect_moved(self) -> None:
        """Takes back the tensors that a module has moved or replaced rather than changed in place."""
        for name, view in self._buffers.items():
            current = self._model.get_buffer(name)
            if current is not view:
                view.copy_(current)
                owner, _, leaf = name.rpartition(".")
                setattr(self._model.get_submodule(owner), leaf, view)

    def _cut(self) -> list[Slice]:
        boundary = sum(each.numel() for each in self.parameters)
        end = boundary + sum(each.numel() for each in self._buffers.values())
        return cut_into_slices(0, boundary, False) + cut_into_slices(boundary, end, True)

    def clip_gradients(self, limit: float) -> float:
        """Returns their norm before clipping."""
        gradients = [parameter.grad for parameter in self.parameters if parameter.grad is not None]
        norm = self._whole_norm(torch.nn.utils.get_total_norm(gradients, foreach=True))
        if (value := norm.item()) > limit:
            torch.nn.utils.clip_grads_with_norm_(self.parameters, limit, norm, foreach=True)
        return value

    def is_finite(self) -> bool:
        sums = torch.stack([self.values(part).sum().isfinite() for part in self.slices])
        return not self._whole_norm((~sums).sum().float())

    def _whole_norm(self, norm: torch.Tensor) -> torch.Tensor:
        """Over all shards, from this one's."""
        return norm

    def snapshot(self) -> torch.Tensor:
        """A copy of every value, which `Slice.of` indexes."""
        return torch.cat([self.values(part) for part in self.slices])

    def load(self, snapshot: torch.Tensor) -> None:
        for part in self.slices:
            self.put(part, part.of(snapshot))


class FlatState(ModelState):
    """Of a whole model. It makes the trained parameters and the float buffers views of one fp32 vector."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__(model)
        self.parameters = trained_parameters(model)
        self.slices = self._cut()
        tensors = self.parameters + list(self._buffers.values())
        sizes = [each.numel() for each in tensors]
        self._vector = torch.empty(sum(sizes), dtype=torch.float32, device=tensors[0].device)
        pieces = zip(tensors, self._vector.split(sizes), strict=True)
        self._views = [(tensor, piece.view(tensor.shape)) for tensor, piece in pieces]
        for tensor, view in self._views:
            view.copy_(tensor.data)
            page_out(tensor.data)
            tensor.data = view

    def values(self, part: Slice) -> torch.Tensor:
        return part.of(self._vector)

    def collect_moved(self) -> None:
        # On CUDA, a recurrent layer's flatten_parameters moves its weights to memory of its own.
        for tensor, view in self._views:
            if tensor.data_ptr() != view.data_ptr():
                tensor.data = view.copy_(tensor.data)
        super().collect_moved()


def trained_parameters(model: torch.nn.Module) -> list[torch.Tensor]:
    """A tied weight is among them once."""
    parameters: list[torch.Tensor] = [each for each in model.parameters() if each.requires_grad]
    if not parameters:
        raise PlanError("Every parameter is frozen, so there is nothing to train. Freeze fewer.")
    return parameters


def saved_buffers(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    saved = {id(tensor) for tensor in model.state_dict(keep_vars=True).values()}
    return {name: buffer for name, buffer in model.named_buffers() if id(buffer) in saved}


def cut_into_slices(start: int, stop: int, is_buffer: bool) -> list[Slice]:
    # A small model still gets several slices, for tasks to share. Each is whole groups for compression.
    size = min(
        SLICE_VALUES, max(_SMALLEST_SLICE, math.ceil((stop - start) / (_FEWEST_SLICES * GROUP)) * GROUP)
    )
    return [Slice(at, min(at + size, stop), is_buffer) for at in range(start, stop, size)]
