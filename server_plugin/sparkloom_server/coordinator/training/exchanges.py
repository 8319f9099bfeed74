"""The coordinator's side of one stage of training, which goes on from the last checkpoint."""

from __future__ import annotations

from contextlib import suppress
from functools import partial

from sparkloom_protos.errors import UnreachableError
from sparkloom_server.coordinator.spark.stage_view import Stage
from sparkloom_server.coordinator.spark.stages import NotStarted, Stages
from sparkloom_server.coordinator.training.progress import Progress
from sparkloom_server.training.exchanges.gang import train_in_gang
from sparkloom_server.training.exchanges.waves import train_in_wave
from sparkloom_server.training.run import Checkpoint, Event

# Once a wave's workers have ended, the tasks that found no slot have this long to start and end.
_LATECOMER_SECONDS = 5


class _WaveIsOver(Exception):
    pass


class Exchange:
    def __init__(self, step: Progress, stages: Stages) -> None:
        self._step = step
        self._services = step.services
        self._stages = stages
        # Under shards, several for each of the job's workers.
        self._workers = step.part.slots
        self._start = step.rewind()
        seconds = step.services.config.checkpoint_seconds
        self._arguments = (step.run, self._start, step.early_stopping(), seconds)
        self._shares: dict[int, Checkpoint] = {}
        self._members: set[int] = set()

    def gang(self, *, start_seconds: float | None) -> None:
        """Raises NotStarted if no task has started after `start_seconds`."""

        def watch(stage: Stage) -> None:
            if not stage.started and start_seconds is not None and stage.seconds > start_seconds:
                raise NotStarted
            self._follow(stage, f"waiting for {self._workers} free slot(s)")

        worker = partial(train_in_gang, *self._arguments)
        self._stages.run([worker] * self._workers, None, barrier=self._workers > 1, watch=watch)
        self._require_checkpoint()

    def wave(self) -> None:
        cluster = self._services.cluster
        # Under dynamic allocation, it is the tasks without a slot that make the cluster grow.
        slots = self._workers if cluster.dynamic_allocation else max(1, cluster.slots)
        worker = partial(train_in_wave, *self._arguments)
        with suppress(_WaveIsOver):
            self._stages.run(
                [worker] * min(self._workers, slots), None, watch=self._watch_wave, packages=("torch",)
            )
        self._require_checkpoint()

    def _watch_wave(self, stage: Stage) -> None:
        complete = len(stage.started) == stage.tasks
        is_late = stage.seconds_since_first_start > self._services.config.wave_start_seconds
        if not self._members and (complete or is_late):
            self._members = stage.started
            stage.announce_members(self._members)
        # A slot has come free, which the next wave can use.
        if self._members and stage.started - self._members:
            stage.ask_to_stop()
        self._follow(stage, "waiting for a free slot")
        if self._members and not complete and stage.idle_seconds > _LATECOMER_SECONDS:
            raise _WaveIsOver

    def _follow(self, stage: Stage, waiting: str) -> None:
        job = self._step.job
        beat = stage.leading_beat()
        job.activity = (beat and str(beat.progress)) or ("training" if stage.started else waiting)
        for event in stage.take_events(Event):
            if event.round:
                self._step.add_round(event.round)
            if event.share:
                checkpoint = self._shares.setdefault(event.share.step, Checkpoint(event.share.step))
                checkpoint.absorb(event.share)
                if len(checkpoint.replicas) == self._workers:
                    self._step.commit(self._shares.pop(checkpoint.step))
        if beat and beat.step:
            job.step, job.loss = max(job.step, beat.step), beat.loss
        if self._services.admission.should_pause(job):
            stage.ask_to_stop()

    def _require_checkpoint(self) -> None:
        if self._step.part.committed == self._start.step:
            raise UnreachableError("The workers ended without a checkpoint")
