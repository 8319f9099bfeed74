"""A task of a job's first stage, which builds the model and encodes the data."""

from __future__ import annotations

from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import pyarrow as pa
import torch

from sparkloom_protos.v1.training_pb2 import TrainingOptions
from sparkloom_server.executor.allocator import collecting_later
from sparkloom_server.executor.capacity import Capacity, measure_capacity
from sparkloom_server.executor.channel import Channel
from sparkloom_server.executor.device import claim_device
from sparkloom_server.inference.loaded import with_engine
from sparkloom_server.models.arithmetic import HALVES
from sparkloom_server.models.precision import Precision
from sparkloom_server.store.progress import doing
from sparkloom_server.tasks.base import trainable
from sparkloom_server.tasks.model_spec import ModelSpec
from sparkloom_server.tasks.opening import open_task
from sparkloom_server.training.checkpoints import CheckpointShare
from sparkloom_server.training.data.encoding import EncodedRange, RowsToEncode, encode_blocks
from sparkloom_server.training.data.mining import Miner
from sparkloom_server.training.model import TrainingModel
from sparkloom_server.training.model_cache import build_model, clear_gpu, keep_model
from sparkloom_server.training.paged_model import PagedModel
from sparkloom_server.training.profile import WeightProfile, profile_weights
from sparkloom_server.training.run import Checkpoint
from sparkloom_server.training.state.base import Slice
from sparkloom_server.training.state.sharded import RowsState

_MOST_WIDENED_BYTES = 1 << 30


@dataclass(frozen=True)
class Widening:
    """A small 16-bit model trains faster in fp32 on a CPU that would only imitate bf16."""

    weights: int
    # What the operator says that a slot has, or 0.
    slot_bytes: int

    def choose(self, options: TrainingOptions, stored: torch.dtype, capacity: Capacity) -> Precision:
        imitated = stored in HALVES and not capacity.has_bf16 and not capacity.on_gpu
        asked = Precision.named(options.precision)
        is_free = asked is Precision.AUTO and options.shards <= 1
        return Precision.FP32 if imitated and is_free and self.is_small(capacity) else asked

    def is_small(self, capacity: Capacity) -> bool:
        """Whether a copy in fp32 takes so little of a CPU slot's memory that no plan need count it."""
        room = self.slot_bytes or capacity.memory_bytes // capacity.cores
        return 4 * self.weights <= min(_MOST_WIDENED_BYTES, room // 8)

    def is_ample(self, capacity: Capacity) -> bool:
        """Whether a slot is known to have room for several copies, and need not give memory back early."""
        return self.weights > 0 and not capacity.on_gpu and self.is_small(capacity)


@dataclass
class PreparedShare:
    encoded: list[EncodedRange] = field(default_factory=list)
    # The next three come from the first task only.
    round_zero: Checkpoint = field(default_factory=lambda: Checkpoint(0))
    slices: list[Slice] = field(default_factory=list)
    weights: WeightProfile | None = None
    capacity: Capacity | None = None
    precision: str = ""


def prepare_share(
    job_folder: str,
    model_spec: ModelSpec,
    options: TrainingOptions,
    widening: Widening,
    ranges: list[RowsToEncode],
    builders: int,
    channel: Channel,
) -> PreparedShare:
    """The first `builders` tasks build the model, so that training finds it in their processes."""
    share, device, model = PreparedShare(), claim_device(), None
    share.capacity, task = measure_capacity(), trainable(open_task(model_spec, channel.store))
    options.precision = share.precision = widening.choose(options, task.stored_type, share.capacity)
    if options.shards > 1:
        if channel.index == 0:
            paged = PagedModel(trainable(open_task(model_spec, channel.store)), options.seed).module
            share.slices, share.weights = RowsState(paged, 0, 1).slices, profile_weights(paged)
    elif channel.index < builders:
        with collecting_later() if widening.is_ample(share.capacity) else nullcontext():
            model = build_model(model_spec, options, channel.store, device)
        keep_model(job_folder, model_spec, channel.store, model)
        if channel.index == 0:
            share.round_zero, share.slices = _round_zero(job_folder, model, channel), model.state.slices
            share.weights = model.weights

    @cache
    def engine() -> Any:
        """Of the model as training will start from it. Under shards no slot can train it whole."""
        if options.shards > 1:
            clear_gpu()
            # On a GPU, AUTO would round fp32 to TF32.
            precision = Precision.of_type(task.stored_type)
            return with_engine(trainable(open_task(model_spec, channel.store)), device, precision)[1]
        return (model or build_model(model_spec, options, channel.store, device)).engine

    @torch.no_grad()
    def annotate(examples: pa.Table) -> pa.Table:
        engine().module.eval()
        with doing("scoring the data with the model as it starts"):
            return task.annotate(engine(), examples)

    folder, annotating = f"{job_folder}/examples", annotate if task.annotates else None
    for rows in ranges:
        mine = Miner(task, engine, channel.store, rows) if task.negatives_to_mine else None
        share.encoded.append(encode_blocks(model_spec, rows, folder, channel.store, annotating, mine))
    return share


def _round_zero(job_folder: str, model: TrainingModel, channel: Channel) -> Checkpoint:
    """Holds the new heads, resized embeddings and LoRA factors that all replicas start from."""
    share = CheckpointShare(channel.store, job_folder, 0)
    for number, part in enumerate(model.state.slices):
        share.put_slice(number, model.state.values(part).cpu(), {})
    return share.files
