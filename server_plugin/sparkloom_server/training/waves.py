"""The waves exchange: each round is ordinary Spark tasks that trade files through the store.

Every round ends in a checkpoint, so a failure loses at most the round that it interrupts.
"""

from __future__ import annotations

import json
from dataclasses import dataclass

import torch

from sparkloom_server.executor.channel import Channel
from sparkloom_server.executor.device import claim_device
from sparkloom_server.inference.evaluation import add_tallies
from sparkloom_server.store.store import StoredFile
from sparkloom_server.training.checkpoints import (
    CheckpointShare,
    get_outer,
    get_tensors,
    get_weights,
    put_tensors,
    restore_model,
    restore_replica,
)
from sparkloom_server.training.compression import packed_bytes, unpack
from sparkloom_server.training.replica import Replica
from sparkloom_server.training.rounds import divergence
from sparkloom_server.training.run import Checkpoint, Run, Work
from sparkloom_server.training.strategies import strategy_for
from sparkloom_server.training.validation import tally_share
from sparkloom_server.training.weights import Slice
from sparkloom_server.training.workbench import trainee_for


@dataclass(frozen=True)
class Contribution:
    work: Work
    # By slice.
    changes: list[StoredFile]
    share: Checkpoint


def train_replica(run: Run, start: Checkpoint, end: int, scratch: str, channel: Channel) -> Contribution:
    store = channel.store
    replica = Replica(run, store, trainee_for(run, store, claim_device(), keep=True), channel.index)
    weights = replica.trainee.weights
    restore_replica(store, start, replica)
    before = weights.vector.clone()
    work = replica.train(start.step, end, channel.report)
    changes = []
    for part in weights.slices:
        packed = replica.packed_change(part, part.of(before))
        work.bytes_exchanged += packed_bytes(packed)
        changes.append(put_tensors(store, scratch, {name: tensor.cpu() for name, tensor in packed.items()}))
    share = CheckpointShare(store, run.folder, end)
    share.put_replica(channel.index, replica.state(resumable=end < run.schedule.total_steps))
    return Contribution(work, changes, share.files)


def average_slice(
    run: Run,
    start: Checkpoint,
    end: int,
    number: int,
    part: Slice,
    changes: list[tuple[StoredFile, float]],
    channel: Channel,
) -> Checkpoint:
    """Reads one replica's change at a time, so its memory does not grow with their number."""
    claim_device()
    store = channel.store
    weights = get_weights(store, start, number)
    mean = torch.zeros_like(weights)
    for file, weight in changes:
        if weight:
            mean += unpack(get_tensors(store, file))[: len(mean)].mul_(weight)
    outer = get_outer(store, start, number, weights.device)
    strategy_for(run.settings.strategy).update(part, weights, mean, outer)
    if not weights.sum().isfinite():
        raise divergence(end)
    share = CheckpointShare(store, run.folder, end)
    share.put_slice(number, weights, outer)
    return share.files


def validate_share(
    run: Run, checkpoint: Checkpoint, parts: int, scratch: str, channel: Channel
) -> StoredFile:
    store = channel.store
    trainee = trainee_for(run, store, claim_device(), keep=True)
    restore_model(store, checkpoint, trainee)
    tally = tally_share(store, run.validation, trainee, channel.index, parts) if run.validation else {}
    return store.put(scratch, json.dumps(tally).encode(), ".json")


def compute_metrics(run: Run, tallies: list[StoredFile], channel: Channel) -> dict[str, str]:
    """On an executor, since tallies can be large and metrics may be the user's code. As text, to keep NaN."""
    claim_device()
    task = run.blueprint.open(channel.store)
    tally = add_tallies(task, (json.loads(channel.store.get(file)) for file in tallies))
    return {name: repr(float(value)) for name, value in task.metrics(tally).items()}
