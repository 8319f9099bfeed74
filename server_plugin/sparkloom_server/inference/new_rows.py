"""The executors' side of copying only those rows of a scoring job whose keys its output lacks."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import reduce

import pyarrow as pa
import pyarrow.compute as pc

from sparkloom_protos.errors import DataError
from sparkloom_server.executor.environment import Environment
from sparkloom_server.executor.failures import errors_on_the_wire
from sparkloom_server.inference.scoring import RETRIED
from sparkloom_server.store import codec
from sparkloom_server.store.tables import Block

# Whether the output has a row's key, and whether its inputs differ from those of the last row with that key.
# The second is null for a key's first row.
SCORED, DIFFERS = "scored", "differs"
_LONGEST_SHOWN = 200


@dataclass
class NewRows:
    blocks: list[Block] = field(default_factory=list)
    already_scored_rows: int = 0
    repeated_rows: int = 0
    retried_rows: int = 0


@dataclass(frozen=True)
class CopyNewRows:
    """It gets the snapshot's columns, and then SCORED and DIFFERS."""

    environment: Environment
    copy: Callable[[Iterator[pa.RecordBatch]], list[Block]]
    key: list[str]

    def __call__(self, batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        found = NewRows()
        with errors_on_the_wire():
            self.environment.check()
            found.blocks = self.copy(self._new(batch, found) for batch in batches)
        yield pa.record_batch({"result": [codec.encode(found)]})

    def _new(self, batch: pa.RecordBatch, found: NewRows) -> pa.RecordBatch:
        lacking = batch.filter(pc.invert(batch[SCORED]))
        self._check_keys(lacking)
        new = lacking.filter(lacking[DIFFERS].is_null())
        found.already_scored_rows += len(batch) - len(lacking)
        found.repeated_rows += len(lacking) - len(new)
        found.retried_rows += new[RETRIED].true_count
        return new.drop_columns([SCORED, DIFFERS])

    def _check_keys(self, rows: pa.RecordBatch) -> None:
        keys = rows.select(range(len(self.key))).rename_columns(self.key)
        if reduce(pc.and_, map(pc.is_null, keys.columns)).true_count:
            raise DataError(
                f"A row's key ({', '.join(self.key)}) is null, so a later run could not tell it from "
                "another. Filter such rows out, or choose another key."
            )
        for example in keys.filter(rows[DIFFERS])[:1].to_pylist():
            raise DataError(
                f"Rows with different inputs have the key {str(example)[:_LONGEST_SHOWN]}, and the output "
                "holds each key once. Add a column to the key, or keep one row for each."
            )
