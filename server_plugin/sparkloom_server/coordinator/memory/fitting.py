"""Choosing the micro-batch and gradient checkpointing, and saying what else would make a job fit."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from sparkloom_protos.errors import PlanError
from sparkloom_protos.v1.training_pb2 import LoRA, MemoryPlan, TrainingOptions
from sparkloom_server.coordinator.memory.estimate import Demand, Estimate
from sparkloom_server.coordinator.memory.room import Room
from sparkloom_server.coordinator.tenancy.limits import amount

# On a CPU, a longer pass is no faster, so a 16-bit model's activations get this or a share of its size.
_FRUGAL_BYTES, _FRUGAL_BYTES_PER_WEIGHT = 512 << 20, 0.5
# The estimate may be too low, and other work needs memory too.
_SHARE_TO_FILL = 0.7
# A config may claim any size, and a message's numbers have 64 bits.
_MOST = 1 << 63


@dataclass(frozen=True)
class Fit:
    # With the choices made.
    settings: TrainingOptions
    estimate: Estimate
    available: int | None

    @property
    def fits(self) -> bool:
        return self.available is None or self.estimate.peak <= self.available


def fit(demand: Demand, given: TrainingOptions, room: Room, *, can_checkpoint: bool = True) -> Fit:
    """Neither choice changes a step's gradient, so they also apply to a batch_size that the user gave."""
    settings = copy.deepcopy(given)
    if room.capacity and room.capacity.on_gpu:
        demand = replace(demand, gpu_bytes=room.capacity.memory_bytes)
    estimate = Estimate(demand, settings)
    available = room.for_task(estimate, settings.workers * (settings.shards or 1))
    budget = float("inf")
    if available is not None:
        budget = _SHARE_TO_FILL * (available - estimate.peak + estimate.parts["activations"])
    if estimate.precision.mixed and not (room.capacity and room.capacity.on_gpu):
        budget = min(budget, max(_FRUGAL_BYTES, _FRUGAL_BYTES_PER_WEIGHT * demand.shape.weights))
    if estimate.parts["activations"] <= max(0, budget):
        return Fit(settings, estimate, available)
    splits = demand.splits_batches and not given.HasField("micro_batch_tokens")
    smallest = demand.tokens if splits else estimate.pass_tokens
    if (
        estimate.activations(smallest) > budget
        and can_checkpoint
        and not given.HasField("gradient_checkpointing")
    ):
        settings.gradient_checkpointing = True
        estimate = Estimate(demand, settings)
    if splits and estimate.parts["activations"] > budget:
        settings.micro_batch_tokens = max(demand.tokens, int(budget // estimate.activations(1)))
    return Fit(settings, Estimate(demand, settings), available)


def remedies(demand: Demand, settings: TrainingOptions, room: Room) -> list[str]:
    """Of each kind of change, the mildest with which the job would fit."""
    found = []
    for changes in _changes(demand, settings, room.cluster.slots):
        for words, lora, values in changes:
            changed = copy.deepcopy(settings)
            changed.MergeFrom(TrainingOptions(**values))
            if fit(replace(demand, lora=lora, trained_values=None), changed, room).fits:
                found.append(words)
                break
    return found


def refusal(chosen: Fit, cures: list[str]) -> PlanError:
    estimate = chosen.estimate
    advice = f"It would fit with {', or with '.join(cures)}." if cures else "Choose a smaller model."
    return PlanError(
        f"Training this model of {estimate.demand.shape.weights / 1e6:,.0f} million weights takes about "
        f"{amount(estimate.peak)} in each slot, and a slot has {amount(chosen.available or 0)}. {advice} "
        "dry_run=True shows the plan."
    )


def describe(chosen: Fit, cures: list[str]) -> MemoryPlan:
    estimate, settings = chosen.estimate, chosen.settings
    return MemoryPlan(
        peak_bytes=min(estimate.peak, _MOST),
        available_bytes=chosen.available,
        parts={name: min(size, _MOST) for name, size in estimate.parts.items()},
        weights=min(estimate.demand.shape.weights, _MOST),
        trained_weights=min(estimate.trained, _MOST),
        precision=estimate.precision,
        workers=settings.workers,
        shards=settings.shards or 1,
        batch_size=settings.batch_size,
        example_tokens=estimate.demand.tokens,
        micro_batch_tokens=settings.micro_batch_tokens,
        gradient_checkpointing=settings.gradient_checkpointing,
        remedies=cures,
        inference_bytes=min(estimate.inference_bytes, _MOST),
    )


def _changes(
    demand: Demand, settings: TrainingOptions, slots: int
) -> Iterator[Sequence[tuple[str, LoRA | None, dict[str, Any]]]]:
    own, shards = demand.lora, settings.shards or 1
    fewer = range(min(settings.workers, slots + 1) - 1, 0, -1)
    yield [(f"workers={count}", own, {"workers": count}) for count in fewer]
    yield [("gradient_checkpointing=True", own, {"gradient_checkpointing": True})]
    smaller = (settings.batch_size >> halvings for halvings in range(1, settings.batch_size.bit_length()))
    yield [(f"batch_size={size}", own, {"batch_size": size}) for size in smaller]
    adapter = [] if own else [("lora=sl.LoRA()", LoRA(), dict[str, Any]())]
    prefix = "" if own else "lora=sl.LoRA() and "
    names = ("bf16", "int8", "int4")
    yield adapter + [(f'{prefix}precision="{name}"', own or LoRA(), {"precision": name}) for name in names]
    more = range(shards + 1, slots // settings.workers + 1)
    yield [(f"shards={count}", own, {"shards": count}) for count in more]
