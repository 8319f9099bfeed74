"""What the coordinator and the workers of one job hand each other."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property

from sparkloom_protos.v1.jobs_pb2 import Round
from sparkloom_protos.v1.training_pb2 import TrainingOptions
from sparkloom_server.evaluation.tallies import Caveat
from sparkloom_server.store.store import Store, StoredFile
from sparkloom_server.store.tables import StoredTable, TableReader
from sparkloom_server.tasks.model_spec import ModelSpec
from sparkloom_server.training.data.encoding_ahead import AheadReader, Unencoded
from sparkloom_server.training.schedule import Schedule


@dataclass(frozen=True)
class Run:
    job_id: str
    # The job's working folder in the store.
    folder: str
    model_spec: ModelSpec
    settings: TrainingOptions
    examples: StoredTable
    validation: StoredTable | None
    # Whether replicas split one process's batches between them, rather than each taking a range.
    interleaved: bool
    # Whether a replica takes in-batch negatives from the other replicas' batches too.
    shares_negatives: bool = False
    # Without validation data, the rows from which a few tell whether the model has learned anything.
    sampled_rows: StoredTable | None = None
    # If so, `examples` holds only the first blocks, as does a `validation` that was held out.
    unencoded: Unencoded | None = None

    def open_examples(self, store: Store, replica: int) -> TableReader:
        if self.unencoded is None:
            return TableReader(store, self.examples)
        readers = self.settings.workers if self.interleaved else 1
        turn = slice(replica % readers, None, readers)
        return AheadReader(store, self.examples, self.unencoded, self.model_spec, turn)

    @cached_property
    def schedule(self) -> Schedule:
        return Schedule(self.settings, self.examples.rows)

    @property
    def shards(self) -> int:
        return self.settings.shards or 1

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "schedule"}


@dataclass
class Checkpoint:
    """All that training needs to go on after `step` steps, or one task's share of it.

    The learning rate, the position in the data and all randomness follow from the step.
    """

    step: int
    # By slice. Under shards, these numbers are those of `ModelState.file_number`.
    weights: dict[int, StoredFile] = field(default_factory=dict)
    outer: dict[int, StoredFile] = field(default_factory=dict)
    # By replica. Empty at step 0.
    replicas: dict[int, StoredFile] = field(default_factory=dict)
    # If these weights may be published and are no better than guessing, the scores that show it.
    guessing: str = ""
    # If they may be published, what their validation left out.
    caveats: list[Caveat] = field(default_factory=list)

    def absorb(self, share: Checkpoint) -> None:
        self.weights.update(share.weights)
        self.outer.update(share.outer)
        self.replicas.update(share.replicas)
        self.guessing = self.guessing or share.guessing
        self.caveats = self.caveats or share.caveats

    def files(self) -> list[StoredFile]:
        return [*self.weights.values(), *self.outer.values(), *self.replicas.values()]


@dataclass
class Work:
    """What one replica did in one round."""

    # The examples or target tokens that its loss summed over: its weight in the mean.
    weight: float = 0.0
    loss_sum: float = 0.0
    examples: int = 0
    learning_rate: float = 0.0
    compute_seconds: float = 0.0
    bytes_exchanged: int = 0
    diverged_at: int | None = None
    # Whether no step before that one had changed the weights.
    diverged_untrained: bool = False


@dataclass(frozen=True)
class Event:
    """From a task to the coordinator: a round has ended, or a share of a checkpoint is written."""

    round: Round | None = None
    share: Checkpoint | None = None
