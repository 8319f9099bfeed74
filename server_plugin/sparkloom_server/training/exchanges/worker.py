"""One task's part in a stage of training: rounds, validation and checkpoints, under either exchange."""

from __future__ import annotations

import math
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, Protocol, TypeVar

from sparkloom_protos.errors import UnreachableError
from sparkloom_protos.v1.jobs_pb2 import Round
from sparkloom_server.evaluation.tallies import Tally, add_tallies, caveats_of, metrics_of
from sparkloom_server.executor.channel import Channel
from sparkloom_server.models.nested import map_tensors
from sparkloom_server.training.checkpoints import CheckpointShare, ReplicaState, SpilledState, is_large
from sparkloom_server.training.model import TrainingModel
from sparkloom_server.training.rounds import EarlyStopping, divergence, summarise
from sparkloom_server.training.run import Event, Run, Work
from sparkloom_server.training.strategies import strategy_for
from sparkloom_server.training.strategies.base import OuterState
from sparkloom_server.training.validation import tally_sample, tally_share

T = TypeVar("T")

# Training waits for a large checkpoint, so it goes on at least this many times as long before the next.
_TRAINING_PER_SAVE = 10


class Group(Protocol):
    rank: int
    size: int

    def gather(self, value: T) -> list[T]:
        """Every worker's value, by rank."""


def refuse_second_attempt() -> None:
    """When Spark retries a task, the others have moved on from the checkpoint that it would start at."""
    from pyspark import TaskContext

    if TaskContext.get().attemptNumber() > 0:
        raise UnreachableError("Spark lost a worker")


class Worker(ABC):
    exchange: str

    def __init__(
        self, run: Run, channel: Channel, group: Group, model: TrainingModel, everyone: Group | None = None
    ) -> None:
        """Under shards, `group` has one task of each replica, and `everyone` has them all."""
        self._everyone = everyone or group
        self._run = run
        self._channel = channel
        self._group = group
        self._model = model
        self._state = model.state
        self._strategy = strategy_for(run.settings.strategy)
        # The slices that this worker writes to a checkpoint, by number.
        self._own = {
            number: part
            for number, part in enumerate(self._state.slices)
            if number % group.size == group.rank
        }
        self._is_large = is_large(self._state.slices[-1].stop)
        self._outer: dict[int, OuterState] = {}
        # Of the latest validation.
        self._tally: Tally = {}
        self._writer = ThreadPoolExecutor(1)
        self._writes: deque[Future[None]] = deque()

    @abstractmethod
    def _train_and_average(self, start: int, end: int) -> list[Work]:
        """Leaves the averaged weights in the model. Returns every replica's work."""

    @abstractmethod
    def _replica_states(self, *, resumable: bool) -> dict[int, ReplicaState]:
        """Those of the replicas that this worker trains."""

    def train(
        self,
        start: int,
        early_stopping: EarlyStopping,
        checkpoint_seconds: float,
        most_seconds: float = math.inf,
    ) -> None:
        """Ends with a checkpoint: at the last step, when asked to stop, or after `most_seconds`."""
        schedule, began = self._run.schedule, time.monotonic()
        saved_at = began
        with self._writer:
            while True:
                end = schedule.round_end(start)
                latest = self._round(start, end)
                early_stopping.add(latest)
                if self._everyone.rank == 0:
                    self._in_background(self._channel.send, Event(round=latest))
                now = time.monotonic()
                # Clocks differ, so the first worker decides for all.
                due, leaving = self._everyone.gather(
                    (
                        now - saved_at >= checkpoint_seconds,
                        self._channel.stop_requested or now - began >= most_seconds,
                    )
                )[0]
                finished = end == schedule.total_steps or early_stopping.out_of_patience
                may_publish = finished or early_stopping.step_to_keep == end
                if may_publish or leaving or due or schedule.must_save(start, end):
                    self._save(end, resumable=not finished, may_publish=may_publish)
                    saved_at = time.monotonic()
                    if self._is_large:
                        checkpoint_seconds = max(checkpoint_seconds, _TRAINING_PER_SAVE * (saved_at - now))
                if finished or leaving:
                    return self._finish_writes()
                start = end

    def _round(self, start: int, end: int) -> Round:
        run, group, task, began = self._run, self._group, self._model.task, time.perf_counter()
        works = self._train_and_average(start, end)
        if not self._state.is_finite():
            raise divergence(end)
        seconds, metrics = time.perf_counter() - began, {}
        if run.validation and run.schedule.validates(start, end):
            tally = tally_share(self._channel.store, run, self._model, group.rank, group.size)
            self._state.collect_moved()
            self._tally = add_tallies(task, group.gather(tally))
            metrics = self._everyone.gather(metrics_of(task, self._tally))[0]
        return summarise(run, end, works, seconds, metrics, self.exchange)

    def _save(self, step: int, *, resumable: bool, may_publish: bool) -> None:
        # One checkpoint at a time, so that a slow store cannot fill memory with copies.
        self._finish_writes()
        share = CheckpointShare(self._channel.store, self._run.folder, step)
        if may_publish:
            share.files.guessing = self._guessing()
            share.files.caveats = caveats_of(self._model.task.scorer, self._tally) if self._tally else []
        slices = (
            (number, self._state.values(part), self._outer.get(number, {}) if resumable else {})
            for number, part in self._own.items()
        )
        states = self._replica_states(resumable=resumable)
        if self._is_large:
            # A copy to write from while training goes on would nearly double this worker's memory.
            spilled = {
                key: SpilledState(each) if isinstance(each, dict) else each for key, each in states.items()
            }
            return self._write(share, slices, spilled)
        live = (list(slices), states)
        copies = map_tensors(lambda tensor: tensor.detach().to("cpu", copy=True), live)
        self._in_background(self._write, share, *copies)

    def _guessing(self) -> str:
        """The scores of a model that is no better than guessing, and otherwise nothing."""
        run, group, task, tally = self._run, self._group, self._model.task, self._tally
        if run.sampled_rows and task.scorer.names:
            look = partial(
                tally_sample, self._channel.store, run.sampled_rows, self._model, group.rank, group.size
            )
            tally = add_tallies(task, group.gather(look(first_look=True)))
            if not self._everyone.gather(bool(tally and task.scorer.has_clearly_learned(tally)))[0]:
                tally = add_tallies(task, [tally, *group.gather(look(first_look=False))])
        scores = task.scorer.guessing(tally) if tally and group.rank == 0 else None
        return scores or ""

    def _write(
        self, share: CheckpointShare, slices: Iterable[Any], states: Mapping[int, ReplicaState]
    ) -> None:
        for number, weights, outer in slices:
            share.put_slice(self._state.file_number(number), weights.cpu(), outer)
        for index, state in states.items():
            share.put_replica(index, state)
        self._channel.send(Event(share=share.files))

    def _in_background(self, write: Callable[..., None], *arguments: Any) -> None:
        while self._writes and self._writes[0].done():
            self._writes.popleft().result()
        self._writes.append(self._writer.submit(write, *arguments))

    def _finish_writes(self) -> None:
        while self._writes:
            self._writes.popleft().result()
