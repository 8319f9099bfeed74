"""Copying a partition of the user's rows into the store.

This runs in the caller's Spark session, whose Python workers are new, so it must not import torch.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import pyarrow as pa
import pyarrow.compute as pc
from pyspark import TaskContext

from sparkloom_protos.errors import DataError
from sparkloom_server.executor.environment import Environment
from sparkloom_server.executor.failures import errors_on_the_wire
from sparkloom_server.inference.cells import ROW_HASH
from sparkloom_server.store import codec
from sparkloom_server.store.class_names import named_as_in
from sparkloom_server.store.tables import Block, StoredTable, TableReader, put_block, without_missing
from sparkloom_server.tasks.columns import TEACHER, is_text
from sparkloom_server.tasks.label_summary import LabelSummary, summarise
from sparkloom_server.training.data.row_keys import CLASSES, INPUTS, WHOLE, ClassCounts, input_keys

MAX_CLASSES = 100_000
_BLOCK_BYTES = 8 << 20


@dataclass
class CopiedPartition:
    partition: int
    blocks: list[Block] = field(default_factory=list)
    # For each of those, its rows' keys.
    keys: list[Block] = field(default_factory=list)
    has_blanks: bool = False
    skipped_rows: int = 0
    hash_sum: int = 0
    classes: ClassCounts = field(default_factory=list)
    label_summary: LabelSummary = field(default_factory=LabelSummary)


@dataclass(frozen=True)
class CopyPartition:
    environment: Environment
    folder: str
    class_role: str | None
    packages: tuple[str, ...]
    schema: pa.Schema
    split_roles: tuple[str, ...]

    def __call__(self, batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        with errors_on_the_wire():
            self.environment.check(self.packages)
            copied = self.copy(TaskContext.get().partitionId(), batches)
        yield pa.record_batch({"result": [codec.encode(copied)]})

    def copy(self, partition: int, batches: Iterable[pa.RecordBatch]) -> CopiedPartition:
        copied = CopiedPartition(partition)
        classes: Counter[str | int | float | bool] = Counter()
        for table in _in_blocks(batches):
            copied.hash_sum = (copied.hash_sum + int(table[ROW_HASH].to_numpy().view("uint64").sum())) % 2**64
            hashed = without_missing(table)
            usable = named_as_in(self.schema, hashed.drop_columns(ROW_HASH))
            copied.skipped_rows += len(table) - len(usable)
            if len(usable):
                copied.blocks.append(put_block(self.environment.store, self.folder, usable))
                copied.keys.append(put_block(self.environment.store, self.folder, self._keys(hashed)))
                copied.has_blanks = copied.has_blanks or _has_blanks(usable)
            if "label" in usable.column_names:
                copied.label_summary += summarise(usable["label"])
            if self.class_role:
                classes.update(count_classes(usable[self.class_role]))
                check_class_count(len(classes))
            if TEACHER in usable.column_names and len(usable):
                # Also those that the teacher never ranks first.
                classes.update({each["label"]: 0 for each in usable[TEACHER][0].as_py()})
        copied.classes = list(classes.items())
        return copied

    def _keys(self, hashed: pa.Table) -> pa.Table:
        keys = {
            INPUTS: input_keys(hashed, self.split_roles),
            WHOLE: hashed[ROW_HASH].to_numpy().view("uint64"),
        }
        return pa.table({**keys, CLASSES: hashed[self.class_role]} if self.class_role else keys)


@dataclass(frozen=True)
class CopyEveryRow:
    """Even those with a null."""

    environment: Environment
    folder: str

    def __call__(self, batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        with errors_on_the_wire():
            self.environment.check()
            blocks = self.copy(batches)
        yield pa.record_batch({"result": [codec.encode(blocks)]})

    def copy(self, batches: Iterable[pa.RecordBatch]) -> list[Block]:
        return [put_block(self.environment.store, self.folder, table) for table in _in_blocks(batches)]


def check_class_count(count: int) -> None:
    if count > MAX_CLASSES:
        raise DataError(f"The label column has over {MAX_CLASSES:,} distinct values. Is it the right column?")


def _has_blanks(rows: pa.Table) -> bool:
    """A tokenizer may make no token of a text that has no letter, digit or sign."""
    texts = (column for column in rows.columns if is_text(column.type))
    return not all(pc.all(pc.match_substring_regex(each, r"[\pL\pN\pP\pS]")).as_py() for each in texts)


def _in_blocks(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.Table]:
    held: list[pa.RecordBatch] = []
    size = 0
    for batch in batches:
        rows_per_block = max(1, len(batch) * _BLOCK_BYTES // max(1, batch.nbytes))
        for start in range(0, len(batch), rows_per_block):
            held.append(batch.slice(start, rows_per_block))
            size += held[-1].nbytes
            if size >= _BLOCK_BYTES:
                yield pa.Table.from_batches(held)
                held, size = [], 0
    if held:
        yield pa.Table.from_batches(held)


def count_classes(column: pa.ChunkedArray) -> dict[str | int | float | bool, int]:
    values = pc.list_flatten(column, recursive=True) if pa.types.is_nested(column.type) else column
    present = values.filter(pc.invert(values.is_null(nan_is_null=True)))
    return {entry["values"]: entry["counts"] for entry in pc.value_counts(present).to_pylist()}


@dataclass(frozen=True)
class ReadBlocks:
    """From block numbers to their rows, for a table that the driver wrote."""

    environment: Environment
    table: StoredTable

    def __call__(self, batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        with errors_on_the_wire():
            self.environment.check()
            reader = TableReader(self.environment.store, self.table)
            for batch in batches:
                for number in batch.column(0).to_pylist():
                    yield from reader.block(number).to_batches()
