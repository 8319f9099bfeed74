"""The waves exchange: ordinary Spark tasks, as many as there are free slots, that trade through the store.

The tasks of a stage that start together are its crew. They share out the replicas and the slices, run
rounds for a bounded time, save a checkpoint and give their slots back. One task is enough, so a wave never
waits for slots that it may not get. A failure loses the rounds since the last committed checkpoint.
"""

from __future__ import annotations

import math
from contextlib import closing
from dataclasses import dataclass
from functools import partial

import torch

from sparkloom_server.executor.channel import CREW, Channel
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
from sparkloom_server.training.compression import Packed, packed_bytes, unpack
from sparkloom_server.training.crew import Crew, Parcel
from sparkloom_server.training.member import Member, refuse_second_attempt
from sparkloom_server.training.replica import Replica
from sparkloom_server.training.rounds import Standing, mean_weights
from sparkloom_server.training.run import Checkpoint, Run, Work
from sparkloom_server.training.trainee import Trainee
from sparkloom_server.training.workbench import trainee_for

_CHECKPOINTS_PER_WAVE = 2


def train_in_wave(
    run: Run, start: Checkpoint, standing: Standing, checkpoint_seconds: float, channel: Channel
) -> None:
    refuse_second_attempt()
    tasks = codec.decode(channel.wait_for(f"{channel.folder}/{CREW}"), list[int])
    if channel.index not in tasks:
        return
    trainee = trainee_for(run, channel.store, claim_device(), keep=True)
    with closing(Crew(channel, tasks)) as crew:
        CrewMember(run, channel, crew, trainee, start).train(
            start.step, standing, checkpoint_seconds, _CHECKPOINTS_PER_WAVE * checkpoint_seconds
        )


@dataclass(frozen=True)
class Offer:
    """One member's round."""

    # By replica.
    works: dict[int, Work]
    # By slice, for the slices that others own.
    changes: dict[int, dict[str, Parcel]]
    # What the changes must be multiplied by to be their part of the weighted sum.
    scale: float


@dataclass(frozen=True)
class Averages:
    """The new weights of the slices that one member owns."""

    slices: dict[int, Parcel]


class CrewMember(Member):
    exchange = "waves"

    def __init__(self, run: Run, channel: Channel, crew: Crew, trainee: Trainee, start: Checkpoint) -> None:
        super().__init__(run, channel, crew, trainee)
        self._crew = crew
        self._start = start
        self._indices = range(crew.rank, run.settings.workers, crew.size)
        restore_weights(channel.store, start, trainee)
        # The weights at the round's start.
        self._anchor = self._weights.vector.clone()
        self._outer = {
            number: get_outer(channel.store, start, number, trainee.device) for number in self._own
        }
        # Several replicas take turns, and wait on disk, so that memory does not grow with their number.
        self._spilled: dict[int, SpilledState] = {}
        self._only = self._wake(crew.rank) if len(self._indices) == 1 else None

    def _train_and_average(self, start: int, end: int) -> list[Work]:
        crew = self._crew
        works, changes, scale = (
            self._train(self._only, start, end) if self._only else self._train_in_turns(start, end)
        )
        foreign = [number for number in changes if number not in self._own]
        parcels = crew.each(
            lambda number: {name: crew.send(each) for name, each in changes.pop(number).items()}, foreign
        )
        offers = crew.gather(Offer(works, dict(zip(foreign, parcels, strict=True)), scale))
        by_replica = {index: work for offer in offers for index, work in offer.works.items()}
        everyone = [work for _, work in sorted(by_replica.items())]
        total = sum(work.weight for work in everyone) if any(mean_weights(everyone)) else math.inf
        factors = [offer.scale / total for offer in offers]
        crew.each(lambda number: self._average(number, changes.pop(number), offers, factors), self._own)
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
            for number, part in enumerate(self._weights.slices)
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
            number: {"values": part.of(weighted_sum)} for number, part in enumerate(self._weights.slices)
        }
        return works, changes, 1.0

    def _take_turn(self, turn: int, start: int, end: int, weighted_sum: torch.Tensor) -> Work:
        self._weights.vector.copy_(self._anchor)
        replica = self._wake(self._indices[turn])
        work = replica.train(start, end, partial(self._report_turn, start, turn * (end - start)))
        for part in self._weights.slices:
            packed, target = replica.packed_change(part, part.of(self._anchor)), part.of(weighted_sum)
            work.bytes_exchanged += packed_bytes(packed)
            target.add_(unpack(packed)[: len(target)], alpha=work.weight)
        self._spilled[replica.index] = SpilledState(
            replica.state(resumable=end < self._run.schedule.total_steps)
        )
        return work

    def _report_turn(self, start: int, earlier_steps: int, step: int, loss: float | None) -> None:
        self._channel.report(start + (earlier_steps + step - start) // len(self._indices), loss)

    def _wake(self, index: int) -> Replica:
        store, spilled = self._channel.store, self._spilled.get(index)
        replica = Replica(self._run, store, self._trainee, index)
        load_replica(replica, spilled.load() if spilled else get_replica_state(store, self._start, index))
        return replica

    def _average(self, number: int, mine: Packed, offers: list[Offer], factors: list[float]) -> None:
        """Reads one member's change at a time, so its memory does not grow with their number."""
        part = self._own[number]
        anchor = part.of(self._anchor)
        mean = unpack(mine)[: len(anchor)].mul_(factors[self._crew.rank])
        for offer, factor in zip(offers, factors, strict=True):
            if factor and number in offer.changes:
                packed = {name: self._crew.fetch(parcel) for name, parcel in offer.changes[number].items()}
                mean += unpack(packed)[: len(anchor)].to(anchor.device).mul_(factor)
        self._strategy.update(part, anchor, mean, self._outer[number])

    def _share_averages(self) -> None:
        crew, slices = self._crew, self._weights.slices
        if crew.size > 1:
            mine = crew.each(lambda part: crew.send(part.of(self._anchor)), self._own.values())
            averages = crew.gather(Averages(dict(zip(self._own, mine, strict=True))))
            theirs = [
                each for member in averages for each in member.slices.items() if each[0] not in self._own
            ]
            crew.each(lambda each: crew.fetch(each[1], slices[each[0]].of(self._anchor)), theirs)
        self._weights.vector.copy_(self._anchor)
