"""A job as the coordinator holds it: its record, its history, and how far it has come."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from msgspec.structs import replace

from sparkloom_protos.errors import SparkloomError, StoreError
from sparkloom_protos.v1.jobs_pb2 import Failure, JobInfo, Round
from sparkloom_server.coordinator.jobs.job_log import JobLog
from sparkloom_server.coordinator.spark.stage_view import Stage
from sparkloom_server.coordinator.spark.stages import Interrupted
from sparkloom_server.coordinator.tenancy.job_records import JobRecord
from sparkloom_server.coordinator.tenancy.namespace import WORK, Namespace
from sparkloom_server.training.checkpoints import CHECKPOINTS
from sparkloom_server.training.rounds import EarlyStopping
from sparkloom_server.training.run import Checkpoint, Run
from sparkloom_server.training.schedule import Schedule


class Job:
    def __init__(self, namespace: Namespace, record: JobRecord) -> None:
        self.namespace = namespace
        self.record = record
        self.folder = f"{namespace.folder}/{WORK}/{record.id}"
        self.cancelled = threading.Event()
        self.lock = threading.RLock()
        self._ended = threading.Condition(self.lock)
        # Whether the store refused the latest record.
        self.unsaved = False
        self.activity = ""
        self.step = record.step
        self.loss: float | None = None
        self._history_path = f"{namespace.folder}/history/{record.id}.json"
        self._rounds: list[Round] | None = None
        self.log = JobLog(namespace.store, f"{namespace.folder}/logs/{record.id}.json")
        self.slot_seconds = record.slot_seconds

    @property
    def rows_used(self) -> int:
        """Those that it has scored, or that it trains on."""
        return self.record.step if self.record.scoring else self.record.counts.get("rows", 0)

    def account(self, stage: Stage) -> None:
        self.slot_seconds += stage.take_slot_seconds()
        self.log.add(stage.take_log_lines())

    @property
    def rounds(self) -> list[Round]:
        """Those past the last checkpoint are in memory only, until the job ends."""
        with self.lock:
            if self._rounds is None:
                self._rounds = self.namespace.store.read_json(self._history_path, list[Round]) or []
            return self._rounds

    @property
    def run(self) -> Run:
        record = self.record
        if record.prepared is None or record.settings is None:
            raise SparkloomError("The job has not been prepared.")
        prepared, profile = record.prepared, record.profile
        # What the user's own loss or batches teach, the task's scores may not show.
        sampled = profile and not profile.own_loss and not prepared.validation
        return Run(
            record.id,
            self.folder,
            record.model_spec,
            record.settings,
            prepared.examples,
            prepared.validation,
            prepared.interleaved,
            shares_negatives=bool(profile and profile.shares_negatives),
            sampled_rows=record.snapshot.training if sampled and record.snapshot else None,
            unencoded=prepared.unencoded,
        )

    def early_stopping(self) -> EarlyStopping:
        return EarlyStopping(self.run.settings, self.rounds)

    def update(self, **changes: Any) -> None:
        """Takes effect only once it is in the store."""
        with self.lock:
            record = replace(self.record, **{**changes, "slot_seconds": self.slot_seconds})
            self.namespace.jobs.save(record)
            self.record, self.unsaved = record, False

    @contextmanager
    def unless_cancelled(self) -> Iterator[None]:
        """Around a commit, so that none follows a cancellation."""
        with self.lock:
            if self.cancelled.is_set():
                raise Interrupted
            yield

    def note(self, text: str) -> None:
        self.log.say(text)
        with self.lock:
            self.record = replace(self.record, notes=[*self.record.notes, text])

    def warn(self, text: str) -> None:
        with self.lock:
            if text not in self.record.warnings:
                self.record = replace(self.record, warnings=[*self.record.warnings, text])

    def finish(self, status: str, error: SparkloomError | None = None, **changes: Any) -> None:
        """Shows at once, even if the store is what failed; `save_if_needed` catches up."""
        failure = Failure(kind=type(error).__name__, message=str(error)) if error else None
        self.log.say(f"The job has ended: {status}. {error or ''}".strip())
        self.log.save()
        with self.lock:
            self.record = replace(
                self.record,
                status=status,
                failure=failure,
                finished_at=time.time(),
                step=self.step,
                **changes,
            )
            self.activity, self.unsaved = "", True
            self.save_if_needed()
            self._ended.notify_all()

    def wait_for_end(self, seconds: float) -> None:
        with self._ended:
            self._ended.wait_for(lambda: self.record.finished, seconds)

    def save_if_needed(self) -> None:
        with self.lock:
            try:
                if self.unsaved:
                    if self._rounds is not None:
                        self.namespace.store.write_json(self._history_path, self._rounds)
                    self.update()
            except StoreError:
                pass

    def add_round(self, latest: Round) -> None:
        with self.lock:
            self.rounds.append(latest)
            self.step, self.loss = max(self.step, latest.step), latest.loss

    def rewind(self) -> Checkpoint:
        """Forgets what came after the last checkpoint, and returns it."""
        with self.lock:
            latest = self.record.checkpoints[-1]
            self._rounds = [each for each in self.rounds if each.step <= latest.step]
            self.step = latest.step
            return latest

    def commit(self, checkpoint: Checkpoint) -> None:
        """Makes a whole checkpoint count, and only then removes those that it makes needless."""
        store, settings = self.namespace.store, self.run.settings
        with self.lock:
            rounds = [each for each in self.rounds if each.step <= checkpoint.step]
            every = [*self.record.checkpoints, checkpoint]
        best = EarlyStopping(settings, rounds).step_to_keep
        older, latest = every[: -settings.save_total_limit], every[-settings.save_total_limit :]
        kept = [each for each in older if each.step == best] + latest
        store.write_json(self._history_path, rounds, durable=True)
        with self.unless_cancelled():
            self.update(checkpoints=kept, step=checkpoint.step)
        for name in store.list(f"{self.folder}/{CHECKPOINTS}"):
            if int(name) < checkpoint.step and all(each.step != int(name) for each in kept):
                store.delete_folder(f"{self.folder}/{CHECKPOINTS}/{name}")

    def discard_uncommitted(self) -> None:
        """Frees the room that earlier attempts took. Only while no stage of the job runs."""
        store, checkpoints = self.namespace.store, f"{self.folder}/{CHECKPOINTS}"
        committed = {str(each.step) for each in self.record.checkpoints}
        with suppress(StoreError):
            store.delete_folder(f"{self.folder}/stages")
            for name in store.list(checkpoints).keys() - committed:
                store.delete_folder(f"{checkpoints}/{name}")

    def erase(self) -> None:
        with self.lock:
            # On a full disk, deleting a job must still work.
            with suppress(StoreError):
                if self.slot_seconds:
                    self.namespace.add_deleted_usage(self.record.id, self.slot_seconds, self.rows_used)
            self.namespace.jobs.delete(self.record.id)
            self.unsaved = False
        self.log.erase()
        self.namespace.store.delete(self._history_path)
        self.namespace.store.delete_folder(self.folder)

    def describe(self) -> JobInfo:
        record = self.record
        model = self.namespace.models.get(record.id)
        return JobInfo(
            id=record.id,
            name=record.name,
            status=record.status,
            activity=self.activity,
            base_model=record.base_model,
            created_at=record.created_at,
            finished_at=record.finished_at,
            settings=record.settings,
            exchange=record.exchange,
            step=self.step,
            total_steps=self._total_steps,
            loss=self.loss,
            counts=record.counts,
            notes=record.notes,
            warnings=[*record.label_warnings, *record.warnings],
            failure=record.failure,
            model=self.namespace.describe(model) if model and not model.deleted_at else None,
            checkpoint_step=record.checkpoints[-1].step if record.checkpoints else None,
            output=record.scoring.to if record.scoring else None,
        )

    @property
    def _total_steps(self) -> int:
        record = self.record
        if record.scoring:
            return record.counts.get("rows", 0)
        return Schedule(record.settings, record.counts["examples"]).total_steps if record.settings else 0
