"""The student's side of a row: what it reads, what it guesses, and how risky it would be to trust that."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkloom_server.cascade.classes import Classes
from sparkloom_server.cascade.learning import Outlook, risks
from sparkloom_server.inference.scoring import OUTPUT_COLUMN, RETRIED
from sparkloom_server.store.store import Store, StoredFile
from sparkloom_server.tasks.heads.probe import Probe
from sparkloom_server.tasks.student_input import student_input

# A row that the student may not answer has a risk of NaN.
GUESS, RISK = "guess", "risk"
_MOST_LOGITS = 1 << 20


def for_student(places: list[int], images: bool, rows: pa.Table) -> list[pa.Array]:
    """The large model failed last time on a row that is retried, so it is not left to the student."""
    cells = student_input([rows[place].combine_chunks() for place in places], images=images)
    if RETRIED in rows.column_names:
        cells = cells.take(pa.array(np.arange(len(rows)), mask=rows[RETRIED].to_numpy()))
    return [cells]


def vectors_of(embedded: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Which rows have a vector, and those vectors."""
    values = pc.struct_field(embedded, "value")
    readable = values.is_valid().to_numpy(zero_copy_only=False)
    flat = pc.list_flatten(values).to_numpy(zero_copy_only=False)
    return readable, flat.reshape(readable.sum(), -1 if len(flat) else 0)


@dataclass(frozen=True)
class Judge:
    store: Store
    probe: StoredFile
    outlook: Outlook
    classes: Classes

    @cached_property
    def _probe(self) -> Probe:
        return Probe.from_bytes(self.store.get(self.probe))

    @property
    def rows_at_once(self) -> int:
        return max(1, _MOST_LOGITS // len(self.classes.labels))

    def __call__(self, embedded: pa.Array) -> dict[str, pa.Array]:
        readable, vectors = vectors_of(embedded)
        logits = np.zeros((len(embedded), len(self.classes.labels)), np.float32)
        risk = np.full(len(embedded), np.nan, np.float32)
        if len(vectors):
            logits[readable] = self._probe.logits(vectors)
            risk[readable] = risks(logits[readable], self.outlook)
        return {
            GUESS: pa.array(logits.argmax(1).astype(np.int32)),
            RISK: pa.array(risk),
            OUTPUT_COLUMN: self.classes.predictions(logits, pc.struct_field(embedded, "truncated")),
        }
