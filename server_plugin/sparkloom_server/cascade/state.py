"""How far a cascade has come. It is part of the job's record, so a new field needs a default."""

from __future__ import annotations

from dataclasses import dataclass, field

from sparkloom_protos.v1.cascades_pb2 import CascadeReport
from sparkloom_server.cascade.learning import Outlook
from sparkloom_server.store.store import StoredFile
from sparkloom_server.store.tables import StoredTable

# In this order. Each but the last has a model go through some rows.
EMBEDDING, TEACHING, RANKING, SAMPLING, DEFERRING, CERTIFIED = (
    "embedding",
    "teaching",
    "ranking",
    "sampling",
    "deferring",
    "certified",
)


@dataclass(frozen=True)
class StudentFiles:
    probe: StoredFile
    # The vectors and classes that it has learned from.
    examples: StoredFile | None = None
    # As in Student.
    is_doubted: bool = False


@dataclass(frozen=True)
class State:
    phase: str = ""
    # The numbers of the rows that the phase's model has yet to go through, in rising order.
    wanted: StoredTable | None = None
    # Of all models together.
    predictions: int = 0
    outlooks: list[Outlook] = field(default_factory=list)
    # The student no longer changes once it ranks rows. Its verdicts have a folder of their own.
    student: StudentFiles | None = None
    verdicts: str = ""
    # As in Trial.
    reserve: int = 0
    sample: StoredTable | None = None
    # The highest among the rows that the student answers.
    most_risk: float | None = None
    # Whether the sample showed the student to be worse than it was.
    fell_short: bool = False
    # The large model's, and a common error among them.
    failed_rows: int = 0
    error: str = ""
    report: CascadeReport = field(default_factory=CascadeReport)
