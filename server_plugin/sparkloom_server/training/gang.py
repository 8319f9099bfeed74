"""The gang exchange: many rounds in one barrier stage, with the changes all-reduced.

A failure loses the rounds since the last committed checkpoint, and the coordinator starts a new gang.
"""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
from pyspark import BarrierTaskContext, TaskContext
from torch.utils._pytree import tree_map_only

from sparkloom_protos.errors import UnreachableError
from sparkloom_protos.v1.jobs_pb2 import Round
from sparkloom_server.executor.channel import Channel
from sparkloom_server.executor.device import claim_device
from sparkloom_server.inference.evaluation import add_tallies
from sparkloom_server.training.checkpoints import CheckpointShare, get_outer, restore_replica
from sparkloom_server.training.compression import packed_bytes
from sparkloom_server.training.peers import Peers, meet
from sparkloom_server.training.replica import Replica
from sparkloom_server.training.rounds import Standing, divergence, mean_weights, summarise
from sparkloom_server.training.run import Checkpoint, GangEvent, Run
from sparkloom_server.training.shared_gradients import SharedGradients
from sparkloom_server.training.strategies import strategy_for
from sparkloom_server.training.validation import tally_share
from sparkloom_server.training.workbench import trainee_for


def train_in_gang(
    run: Run, start: Checkpoint, standing: Standing, checkpoint_seconds: float, channel: Channel
) -> None:
    size = run.settings.workers
    if size == 1 and TaskContext.get().attemptNumber() > 0:
        raise UnreachableError(
            "The worker was lost"
        )  # Spark's own retry would start from a stale checkpoint.
    host = BarrierTaskContext.get().getTaskInfos()[channel.index].address if size > 1 else ""
    device = claim_device()
    # Peers meet before anything can fail, so that none waits for one that has left.
    with meet(channel, size, _without_port(host), device) as peers, ThreadPoolExecutor(1) as writer:
        member = Member(run, channel, peers, device, writer)
        member.restore(start)
        member.train(start.step, standing, checkpoint_seconds)


class Member:
    def __init__(
        self, run: Run, channel: Channel, peers: Peers, device: torch.device, writer: ThreadPoolExecutor
    ) -> None:
        self._run = run
        self._channel = channel
        self._peers = peers
        self._writer = writer
        self._writes: deque[Future[None]] = deque()
        self._strategy = strategy_for(run.settings.strategy)
        self._replica = Replica(
            run, channel.store, trainee_for(run, channel.store, device, keep=False), peers.rank
        )
        self._weights = self._replica.trainee.weights
        if self._strategy.averages_gradients and peers.size > 1:
            self._replica.objective = SharedGradients(self._replica)

    def restore(self, checkpoint: Checkpoint) -> None:
        store, vector = self._channel.store, self._weights.vector
        restore_replica(store, checkpoint, self._replica)
        # By slice, the weights at the round's start. Under AllReduce the parameters need no such copy.
        self._anchors = {
            number: part.of(vector).clone()
            for number, part in enumerate(self._weights.slices)
            if part.is_buffer or not self._strategy.averages_gradients
        }
        self._outer = {
            number: get_outer(store, checkpoint, number, vector.device) for number in self._anchors
        }

    def train(self, start: int, standing: Standing, checkpoint_seconds: float) -> None:
        schedule, saved_at = self._run.schedule, time.monotonic()
        while True:
            end = schedule.round_end(start)
            latest = self._round(start, end)
            standing.add(latest)
            if self._peers.rank == 0:
                self._in_background(self._channel.send, GangEvent(round=latest))
            # Clocks differ, so the first member decides for all.
            due = time.monotonic() - saved_at >= checkpoint_seconds
            due, asked_to_stop = self._peers.gather((due, self._channel.stop_requested))[0]
            finished = end == schedule.total_steps or standing.out_of_patience
            if (
                finished
                or asked_to_stop
                or due
                or schedule.must_save(start, end)
                or standing.step_to_keep == end
            ):
                self._save(end, resumable=not finished)
                saved_at = time.monotonic()
            if finished or asked_to_stop:
                return self._finish_writes()
            start = end

    def _round(self, start: int, end: int) -> Round:
        run, trainee, began = self._run, self._replica.trainee, time.perf_counter()
        works = self._peers.gather(self._replica.train(start, end, self._channel.report))
        works[0].bytes_exchanged = self._average(mean_weights(works))
        if self._strategy.averages_gradients:
            gradient_bytes = sum(
                4 * (part.stop - part.start) for part in self._weights.slices if not part.is_buffer
            )
            works[0].bytes_exchanged += (end - start) * gradient_bytes
        if not self._weights.vector.sum().isfinite():
            raise divergence(end)
        seconds, metrics = time.perf_counter() - began, {}
        if run.validation and run.schedule.validates(start, end):
            tally = tally_share(
                self._channel.store, run.validation, trainee, self._peers.rank, self._peers.size
            )
            metrics = trainee.task.metrics(add_tallies(trainee.task, self._peers.gather(tally)))
            metrics = self._peers.gather(metrics)[0]
        return summarise(run, end, works, seconds, metrics, "gang")

    def _average(self, weights: list[float]) -> int:
        """Returns the bytes that this member contributed."""
        contributed = 0
        for number, anchor in self._anchors.items():
            part = self._weights.slices[number]
            mine = part.of(self._weights.vector)
            if self._strategy.compression(part) == "none":
                mean = self._peers.mean(mine.sub_(anchor), weights)
                contributed += mine.nbytes
            else:
                packed = self._replica.packed_change(part, anchor)
                mean = self._peers.mean_of_packed(packed, weights)[: len(anchor)]
                contributed += packed_bytes(packed)
            self._strategy.update(part, anchor, mean, self._outer[number])
            mine.copy_(anchor)
        return contributed

    def _save(self, step: int, *, resumable: bool) -> None:
        # One checkpoint at a time, so that a slow store cannot fill memory with copies.
        self._finish_writes()
        slices = {
            number: (part.of(self._weights.vector), self._outer.get(number, {}) if resumable else {})
            for number, part in enumerate(self._weights.slices)
            if number % self._peers.size == self._peers.rank
        }
        live = (slices, self._replica.state(resumable=resumable))
        copies = tree_map_only(torch.Tensor, lambda tensor: tensor.detach().to("cpu", copy=True), live)
        self._in_background(self._write, step, *copies)

    def _write(self, step: int, slices: dict[int, Any], state: dict[str, Any]) -> None:
        share = CheckpointShare(self._channel.store, self._run.folder, step)
        for number, (weights, outer) in slices.items():
            share.put_slice(number, weights, outer)
        share.put_replica(self._peers.rank, state)
        self._channel.send(GangEvent(share=share.files))

    def _in_background(self, write: Callable[..., None], *arguments: Any) -> None:
        while self._writes and self._writes[0].done():
            self._writes.popleft().result()
        self._writes.append(self._writer.submit(write, *arguments))

    def _finish_writes(self) -> None:
        while self._writes:
            self._writes.popleft().result()


def _without_port(address: str) -> str:
    host, _, port = address.rpartition(":")
    return (host if port.isdigit() and host else address).strip("[]")
