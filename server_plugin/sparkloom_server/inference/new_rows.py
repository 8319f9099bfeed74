"""The executors' side of copying only those rows of a scoring job whose keys its output lacks."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import pyarrow as pa
import pyarrow.compute as pc

from sparkloom_protos.errors import DataError
from sparkloom_server.executor.environment import Environment
from sparkloom_server.executor.failures import errors_on_the_wire
from sparkloom_server.inference.scoring import RETRIED
from sparkloom_server.store import codec
from sparkloom_server.store.tables import Block

# What is known of a key: whether the output has it, how many of the input's rows do, and whether they differ.
SCORED, COPIES, DIFFER = "scored", "copies", "differ"
_LONGEST_SHOWN = 200


@dataclass
class NewRows:
    blocks: list[Block] = field(default_factory=list)
    already_scored_rows: int = 0
    repeated_rows: int = 0
    retried_rows: int = 0


@dataclass(frozen=True)
class CopyNewRows:
    """It gets a row for each key: the snapshot's columns, and then SCORED, COPIES and DIFFER."""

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
        new = batch.filter(pc.invert(batch[SCORED]))
        self._check_keys(new)
        copies = _total(new[COPIES])
        found.already_scored_rows += _total(batch[COPIES]) - copies
        found.repeated_rows += copies - len(new)
        found.retried_rows += _total(new[RETRIED])
        return new.drop_columns([SCORED, COPIES, DIFFER])

    def _check_keys(self, rows: pa.RecordBatch) -> None:
        keys = rows.select(range(len(self.key))).rename_columns(self.key)
        if any(map(all, zip(*(each.is_null().to_pylist() for each in keys.columns), strict=True))):
            raise DataError(
                f"A row's key ({', '.join(self.key)}) is null, so a later run could not tell it from "
                "another. Filter such rows out, or choose another key."
            )
        for example in keys.filter(rows[DIFFER])[:1].to_pylist():
            raise DataError(
                f"Rows with different inputs have the key {str(example)[:_LONGEST_SHOWN]}, and the output "
                "holds each key once. Add a column to the key, or keep one row for each."
            )


def _total(values: pa.Array) -> int:
    return pc.sum(values, min_count=0).as_py()
