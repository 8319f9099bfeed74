"""How far a training step has come: its rounds and its checkpoints."""

from __future__ import annotations

from sparkloom_protos.errors import CorruptFileError, SparkloomError
from sparkloom_protos.v1.jobs_pb2 import Round
from sparkloom_server.coordinator.jobs.kind import Step
from sparkloom_server.coordinator.tenancy.job_parts import Training
from sparkloom_server.training.checkpoints import CHECKPOINTS
from sparkloom_server.training.rounds import EarlyStopping
from sparkloom_server.training.run import Checkpoint, Run


class Progress(Step[Training]):
    @property
    def rounds(self) -> list[Round]:
        return self.job.rounds(self.id)

    @property
    def run(self) -> Run:
        part = self.part
        if (prepared := part.prepared) is None or part.settings is None:
            raise SparkloomError("The job has not been prepared.")
        # What the user's own loss or batches teach, the task's scores may not show.
        sampled = not part.profile.own_loss and not prepared.validation
        return Run(
            self.id,
            self.folder,
            part.model_spec,
            part.settings,
            prepared.examples,
            prepared.validation,
            prepared.interleaved,
            shares_negatives=part.profile.shares_negatives,
            sampled_rows=self.snapshot.training if sampled else None,
            unencoded=prepared.unencoded,
        )

    def early_stopping(self) -> EarlyStopping:
        return EarlyStopping(self.run.settings, self.rounds)

    def add_round(self, latest: Round) -> None:
        with self.job.lock:
            self.rounds.append(latest)
            self.job.step, self.job.loss = max(self.job.step, latest.step), latest.loss

    def rewind(self) -> Checkpoint:
        """Forgets what came after the last checkpoint, and returns it."""
        with self.job.lock:
            latest = self.part.checkpoints[-1]
            self.rounds[:] = [each for each in self.rounds if each.step <= latest.step]
            self.job.step = latest.step
            return latest

    def commit(self, checkpoint: Checkpoint) -> None:
        """Makes a whole checkpoint count, and only then removes those that it makes needless."""
        settings, every = self.run.settings, [*self.part.checkpoints, checkpoint]
        rounds = [each for each in self.rounds if each.step <= checkpoint.step]
        best = EarlyStopping(settings, rounds).step_to_keep
        older, latest = every[: -settings.save_total_limit], every[-settings.save_total_limit :]
        kept = [each for each in older if each.step == best] + latest
        self.store.write_json(self.job.history_path(self.id), rounds, durable=True)
        with self.job.unless_cancelled():
            self.update(checkpoints=kept)
        for name in self.store.list(f"{self.folder}/{CHECKPOINTS}"):
            if int(name) < checkpoint.step and all(each.step != int(name) for each in kept):
                self.store.delete_folder(f"{self.folder}/{CHECKPOINTS}/{name}")

    def discard_uncommitted(self) -> None:
        committed = {str(each.step) for each in self.part.checkpoints}
        for name in self.store.list(f"{self.folder}/{CHECKPOINTS}").keys() - committed:
            self.store.delete_folder(f"{self.folder}/{CHECKPOINTS}/{name}")

    def get_over(self, error: CorruptFileError) -> None:
        """Raises the error unless an earlier checkpoint can take the corrupt one's place."""
        every = self.part.checkpoints
        corrupt = [each.step for each in every if any(file.path in str(error) for file in each.files())]
        earlier = [each for each in every if corrupt and each.step < corrupt[0]]
        if not earlier:
            raise error
        self.job.note(
            f"The checkpoint of step {corrupt[0]} is corrupt. Continuing from step {earlier[-1].step}."
        )
        self.update(checkpoints=earlier)
