"""The coordinator's side of the two exchanges. Each goes on from the last checkpoint."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from sparkloom_protos.errors import StoreError
from sparkloom_server.coordinator.context import Context
from sparkloom_server.coordinator.job import Job
from sparkloom_server.coordinator.stages import NotStarted, Stage, Stages
from sparkloom_server.store.store import StoredFile
from sparkloom_server.training import waves
from sparkloom_server.training.gang import train_in_gang
from sparkloom_server.training.rounds import mean_weights, summarise
from sparkloom_server.training.run import Checkpoint, GangEvent
from sparkloom_server.training.weights import Slice


class Exchanges:
    def __init__(self, context: Context, job: Job, stages: Stages, should_pause: Callable[[], bool]) -> None:
        self._context = context
        self._job = job
        self._stages = stages
        self._should_pause = should_pause
        self._run = job.run
        self._slices: list[Slice] = job.record.prepared.slices if job.record.prepared else []

    def gang(self, *, start_seconds: float | None) -> None:
        """Returns when training is over or has paused. Raises NotStarted after `start_seconds`."""
        job, workers = self._job, self._run.settings.workers
        shares: dict[int, Checkpoint] = {}
        pausing = False

        def watch(stage: Stage) -> None:
            nonlocal pausing
            if stage.started < workers and start_seconds is not None and stage.seconds > start_seconds:
                raise NotStarted
            job.activity = "training" if stage.started == workers else f"waiting for {workers} free slot(s)"
            for event in stage.take_events(GangEvent):
                if event.round:
                    job.add_round(event.round)
                if event.share:
                    shares.setdefault(event.share.step, Checkpoint(event.share.step)).absorb(event.share)
                    if len(shares[event.share.step].replicas) == workers:
                        job.commit(shares.pop(event.share.step))
            if (beat := stage.leading_beat()) and beat.step:
                job.step, job.loss = max(job.step, beat.step), beat.loss
            if not pausing and self._should_pause():
                stage.ask_to_stop()
                pausing = True

        member = partial(
            train_in_gang, self._run, job.rewind(), job.standing(), self._context.config.checkpoint_seconds
        )
        self._stages.run([member] * workers, None, barrier=workers > 1, watch=watch)

    def waves(self) -> None:
        """Returns when training is over or has paused."""
        checkpoint, standing = self._job.rewind(), self._job.standing()
        scratch = f"{self._run.folder}/scratch"
        while checkpoint.step < self._run.schedule.total_steps and not standing.out_of_patience:
            try:
                checkpoint = self._round(checkpoint, f"{scratch}/{checkpoint.step}")
            finally:
                with suppress(StoreError):
                    self._context.store.delete_folder(scratch)
            standing.add(self._job.rounds[-1])
            self._job.commit(checkpoint)
            if self._should_pause():
                return

    def _round(self, start: Checkpoint, scratch: str) -> Checkpoint:
        run, began = self._run, time.perf_counter()
        end = run.schedule.round_end(start.step)
        train = partial(waves.train_replica, run, start, end, scratch)
        contributions: list[waves.Contribution] = self._stages.run(
            [train] * run.settings.workers,
            waves.Contribution,
            watch=partial(self._show_progress, start.step, end),
        )
        works = [contribution.work for contribution in contributions]
        weights = mean_weights(works)
        averages = []
        for number, part in enumerate(self._slices):
            changes = [
                (each.changes[number], weight) for each, weight in zip(contributions, weights, strict=True)
            ]
            averages.append(partial(waves.average_slice, run, start, end, number, part, changes))
        checkpoint = Checkpoint(end)
        for share in [each.share for each in contributions] + self._stages.run(averages, Checkpoint):
            checkpoint.absorb(share)
        seconds = time.perf_counter() - began
        validates = run.validation and run.schedule.validates(start.step, end)
        metrics = self._validate(checkpoint, scratch) if validates else {}
        self._job.add_round(summarise(run, end, works, seconds, metrics, "waves"))
        return checkpoint

    def _validate(self, checkpoint: Checkpoint, scratch: str) -> dict[str, float]:
        parts = max(1, min(self._run.settings.workers, self._context.cluster.slots))
        tallies = self._stages.run(
            [partial(waves.validate_share, self._run, checkpoint, parts, scratch)] * parts, StoredFile
        )
        [metrics] = self._stages.run([partial(waves.compute_metrics, self._run, tallies)], dict[str, str])
        return {name: float(value) for name, value in metrics.items()}

    def _show_progress(self, start: int, end: int, stage: Stage) -> None:
        """The mean over replicas, of which only some may be running."""
        job, beat = self._job, stage.leading_beat()
        job.activity = "training" if stage.started else "waiting for a free slot"
        steps = len(stage.done) * (end - start)
        if beat and beat.step:
            steps += (stage.started - len(stage.done)) * (beat.step - start)
            job.loss = beat.loss
        job.step = max(job.step, start + steps // stage.tasks)
