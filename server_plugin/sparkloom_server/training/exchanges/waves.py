"""The waves exchange: ordinary Spark tasks, as many as there are free slots, that talk through the store.

The tasks of a stage that start together form a group. They share out the replicas and the slices, run
rounds for a bounded time, save a checkpoint and give their slots back. One task is enough, so a wave never
waits for slots that it may not get. A failure loses the rounds since the last committed checkpoint.
"""

from __future__ import annotations

import math
from contextlib import closing
from dataclasses import dataclass
from functools import partial

import torch

from sparkloom_server.executor.allocator import keep_freed_memory
from sparkloom_server.executor.channel import MEMBERS, Channel
from sparkloom_server.executor.device import claim_device
from sparkloom_server.store import codec
from sparkloom_server.training.checkpoints import (
    ReplicaState,
    SpilledState,
    get_outer,
    get_replica_state,
    load_replica,
    restore_weights,
)
from sparkloom_server.training.exchanges.store_group import StoreGroup, TensorRef
from sparkloom_server.training.exchanges.worker import Worker, refuse_second_attempt
from sparkloom_server.training.model import TrainingModel
from sparkloom_server.training.model_cache import keep_model, take_model
from sparkloom_server.training.replica import Replica
from sparkloom_server.training.rounds import EarlyStopping, mean_weights
from sparkloom_server.training.run import Checkpoint, Run, Work
from sparkloom_server.training.state.compression import Packed, packed_bytes, unpack

_CHECKPOINTS_PER_WAVE = 2


def train_in_wave(
    run: Run, start: Checkpoint, early_stopping: EarlyStopping, checkpoint_seconds: float, channel: Channel
) -> None:
    refuse_second_attempt()
    tasks = codec.decode(channel.wait_for(f"{channel.folder}/{MEMBERS}"), list[int])
    if channel.index not in tasks:
        return
    keep_freed_memory()
    model = take_model(run, channel.store, claim_device())
    keep_model(run.folder, run.model_spec, channel.store, model)
    with closing(StoreGroup(channel, tasks)) as group:
        WaveWorker(run, channel, group, model, start).train(
            start.step, early_stopping, checkpoint_seconds, _CHECKPOINTS_PER_WAVE * checkpoint_seconds
        )


@dataclass(frozen=True)
class Contribution:
    """One worker's round."""

    # By replica.
    works: dict[int, Work]
    # By slice, for the slices that others own.
    changes: dict[int, dict[str, TensorRef]]
    # What the changes must be multiplied by to be their part of the weighted sum.
    scale: float


@dataclass(frozen=True)
class Averages:
    """The new weights of the slices that one worker owns."""

    slices: dict[int, TensorRef]


class WaveWorker(Worker):
    exchange = "waves"
    _group: StoreGroup

    def __init__(
        self, run: Run, channel: Channel, group: StoreGroup, model: TrainingModel, start: Checkpoint
    ) -> None:
        super().__init__(run, channel, group, model)
        self._start = start
        self._indices = range(group.rank, run.settings.workers, group.size)
        restore_weights(channel.store, start, model.state)
        # The weights at the round's start.
        self._anchor = self._state.snapshot()
        self._outer = {number: get_outer(channel.store, start, number, model.device) for number in self._own}
        # Several replicas take turns, and wait on disk, so that memory does not grow with their number.
        self._spilled: dict[int, SpilledState] = {}
        self._only = self._load_replica(group.rank) if len(self._indices) == 1 else None

    def _train_and_average(self, start: int, end: int) -> list[Work]:
        group = self._group
        works, changes, scale = (
            self._train(self._only, start, end) if self._only else self._train_in_turns(start, end)
        )
        foreign = [number for number in changes if number not in self._own]
        references = group.each(
            lambda number: {name: group.send(each) for name, each in changes.pop(number).items()}, foreign
        )
        contributions = group.gather(Contribution(works, dict(zip(foreign, references, strict=True)), scale))
        by_replica = {
            index: work for contribution in contributions for index, work in contribution.works.items()
        }
        everyone = [work for _, work in sorted(by_replica.items())]
        total = sum(work.weight for work in everyone) if any(mean_weights(everyone)) else math.inf
        factors = [contribution.scale / total for contribution in contributions]
        group.each(
            lambda number: self._average(number, changes.pop(number), contributions, factors), self._own
        )
        self._share_averages()
        return everyone

    def _replica_states(self, *, resumable: bool) -> dict[int, ReplicaState]:
        return {self._only.index: self._only.state(resumable=resumable)} if self._only else {**self._spilled}

    def _train(
        self, replica: Replica, start: int, end: int
    ) -> tuple[dict[int, Work], dict[int, Packed], float]:
        work = replica.train(start, end, self._channel.report)
        changes = {
            number: replica.packed_change(part, part.of(self._anchor))
            for number, part in enumerate(self._state.slices)
        }
        work.bytes_exchanged = sum(map(packed_bytes, changes.values()))
        return {replica.index: work}, changes, work.weight

    def _train_in_turns(self, start: int, end: int) -> tuple[dict[int, Work], dict[int, Packed], float]:
        works, weighted_sum = {}, torch.zeros_like(self._anchor)
        for turn, index in enumerate(self._indices):
            works[index] = self._take_turn(turn, start, end, weighted_sum)
        # A round's compute is that of its slowest slot.
        seconds = sum(work.compute_seconds for work in works.values())
        for work in works.values():
            work.compute_seconds = seconds
        changes = {
            number: {"values": part.of(weighted_sum)} for number, part in enumerate(self._state.slices)
        }
        return works, changes, 1.0

    def _take_turn(self, turn: int, start: int, end: int, weighted_sum: torch.Tensor) -> Work:
        self._state.load(self._anchor)
        replica = self._load_replica(self._indices[turn])
        work = replica.train(start, end, partial(self._report_turn, start, turn * (end - start)))
        for part in self._state.slices:
            packed, target = replica.packed_change(part, part.of(self._anchor)), part.of(weighted_sum)
            work.bytes_exchanged += packed_bytes(packed)
            target.add_(unpack(packed)[: len(target)], alpha=work.weight)
        self._spilled[replica.index] = SpilledState(
            replica.state(resumable=end < self._run.schedule.total_steps)
        )
        return work

    def _report_turn(self, start: int, earlier_steps: int, step: int, loss: float | None) -> None:
        self._channel.report(start + (earlier_steps + step - start) // len(self._indices), loss)

    def _load_replica(self, index: int) -> Replica:
        store, spilled = self._channel.store, self._spilled.get(index)
        replica = Replica(self._run, store, self._model, index)
        load_replica(replica, spilled.load() if spilled else get_replica_state(store, self._start, index))
        return replica

    def _average(
        self, number: int, mine: Packed, contributions: list[Contribution], factors: list[float]
    ) -> None:
        """Reads one worker's change at a time, so its memory does not grow with their number."""
        part = self._own[number]
        anchor = part.of(self._anchor)
        mean = unpack(mine)[: len(anchor)].mul_(factors[self._group.rank])
        for contribution, factor in zip(contributions, factors, strict=True):
            if factor and number in contribution.changes:
                packed = {
                    name: self._group.fetch(reference)
                    for name, reference in contribution.changes[number].items()
                }
                mean += unpack(packed)[: len(anchor)].to(anchor.device).mul_(factor)
        self._strategy.update(part, anchor, mean, self._outer[number])

    def _share_averages(self) -> None:
        group, slices = self._group, self._state.slices
        if group.size > 1:
            mine = group.each(lambda part: group.send(part.of(self._anchor)), self._own.values())
            averages = group.gather(Averages(dict(zip(self._own, mine, strict=True))))
            theirs = [
                each for worker in averages for each in worker.slices.items() if each[0] not in self._own
            ]
            group.each(lambda each: group.fetch(each[1], slices[each[0]].of(self._anchor)), theirs)
        self._state.load(self._anchor)
