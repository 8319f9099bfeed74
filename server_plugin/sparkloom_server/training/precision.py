"""The type that each weight has in training."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from sparkloom_protos.v1.training_pb2 import TrainingOptions
from sparkloom_server.executor.capacity import Capacity
from sparkloom_server.models.arithmetic import HALVES
from sparkloom_server.models.paging import page_out
from sparkloom_server.models.precision import Precision
from sparkloom_server.models.quantized import QuantizedLinear, quantize_layers

_MOST_WIDENED_BYTES = 1 << 30


class Converter(Protocol):
    def __call__(self, part: torch.nn.Module, *, widen: bool) -> None:
        """Puts a part of the model on the device. Its trained weights become fp32 only if `widen`."""


def converter(precision: Precision, model: Any, device: torch.device) -> Converter:
    spared = _kept_in_16_bits(model) if precision.bits else set()

    def convert(part: torch.nn.Module, *, widen: bool) -> None:
        if precision.bits:
            quantize_layers(part, precision.bits, spared, device)
        for module in part.modules():
            if precision.mixed and hasattr(module, "cast_input_dtype_enabled"):
                # peft would copy an adapter's input to fp32, only for autocast to copy it back.
                module.cast_input_dtype_enabled = False  # type: ignore[assignment]
            for weight in module.parameters(recurse=False):
                # What is sharded already has another class.
                if type(weight) is torch.nn.Parameter:
                    _convert(weight, device, _type_of(precision, weight, module, widen))
            for name, buffer in module.named_buffers(recurse=False):
                saved = buffer.is_floating_point() and name in module.state_dict(keep_vars=True)
                _convert(buffer, device, torch.float32 if saved else buffer.dtype)

    return convert


def _type_of(precision: Precision, weight: torch.Tensor, owner: torch.nn.Module, widen: bool) -> torch.dtype:
    if weight.requires_grad:
        return torch.float32 if widen else weight.dtype
    if not precision.mixed or not weight.is_floating_point() or isinstance(owner, QuantizedLinear):
        return weight.dtype
    # On a CPU, a norm with 16-bit weights refuses the fp32 that a trained layer may hand it.
    return torch.bfloat16 if weight.ndim > 1 else torch.float32


@dataclass(frozen=True)
class Widening:
    """A small 16-bit model trains faster in fp32 on a CPU that would only imitate bf16."""

    weights: int
    # What the operator says that a slot has, or 0.
    slot_bytes: int

    def choose(self, options: TrainingOptions, stored: torch.dtype, capacity: Capacity) -> Precision:
        imitated = stored in HALVES and not capacity.has_bf16 and not capacity.on_gpu
        room = self.slot_bytes or capacity.memory_bytes // capacity.cores
        is_small = 4 * self.weights <= min(_MOST_WIDENED_BYTES, room // 8)
        asked = Precision.named(options.precision)
        is_free = asked is Precision.AUTO and options.shards <= 1
        return Precision.FP32 if imitated and is_small and is_free else asked


def _convert(tensor: torch.Tensor, device: torch.device, dtype: torch.dtype) -> None:
    old, tensor.data = tensor.data, tensor.data.to(device, dtype)
    page_out(old)


def _kept_in_16_bits(model: Any) -> set[int]:
    """The ids of tied weights, of adapters and of the head, whose rounding would cost most."""
    named = list(model.named_parameters(remove_duplicate=False))
    uses, head = Counter(id(weight) for _, weight in named), model.get_output_embeddings()
    kept = [weight for name, weight in named if uses[id(weight)] > 1 or ".lora_" in name]
    return set(map(id, [*kept, *(head.parameters() if head else ())]))
