"""Turning a snapshot's rows into examples, once a job, and holding some out for validation."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkloom_protos.v1.jobs_pb2 import Example
from sparkloom_server.store.store import Store, StoredFile
from sparkloom_server.store.tables import Block, StoredTable, TableReader, put_block
from sparkloom_server.tasks.base import trainable
from sparkloom_server.tasks.columns import TEACHER
from sparkloom_server.tasks.model_spec import ModelSpec
from sparkloom_server.tasks.opening import open_task
from sparkloom_server.training.data.preview import preview
from sparkloom_server.training.data.split import read_marks

_MOST_ROWS_PER_BLOCK = 4096
_BLOCK_BYTES = 16 << 20


@dataclass(frozen=True)
class RowsToEncode:
    snapshot: StoredTable
    # The first row of each block.
    starts: range
    # Whether every row is for validation. Otherwise those that `marks` names are.
    validates: bool = False
    # Whether to leave each block's EncodedRange in the store, for workers that encode ahead of training.
    receipts: bool = False
    marks: StoredFile | None = None


@dataclass
class EncodedRange:
    training: list[Block] = field(default_factory=list)
    validation: list[Block] = field(default_factory=list)
    counts: dict[str, int] = field(default_factory=dict)
    preview: list[Example] = field(default_factory=list)
    # The tokens of the longest training example.
    longest: int = 0

    def absorb(self, later: EncodedRange) -> None:
        self.training += later.training
        self.validation += later.validation
        self.counts = dict(Counter(self.counts) + Counter(later.counts))
        self.longest = max(self.longest, later.longest)


def receipt_path(folder: str, start: int) -> str:
    return f"{folder}/receipts/{start}.json"


def block_starts(snapshot: StoredTable) -> range:
    """Depends on the rows alone, so that packing and shuffling do not change with the cluster."""
    fitting = max(16, _BLOCK_BYTES * snapshot.rows // max(1, snapshot.size))
    return range(0, snapshot.rows, min(_MOST_ROWS_PER_BLOCK, 1 << (fitting.bit_length() - 1)))


def encode_blocks(
    model_spec: ModelSpec,
    wanted: RowsToEncode,
    folder: str,
    store: Store,
    annotate: Callable[[pa.Table], pa.Table] | None = None,
    mine: Callable[[int, pa.Table], pa.Table] | None = None,
) -> EncodedRange:
    """`mine` adds negatives to the training rows of the block with the given start."""
    task, reader = trainable(open_task(model_spec, store)), TableReader(store, wanted.snapshot)
    result = EncodedRange()
    marks = read_marks(store, wanted.marks, wanted.snapshot.rows) if wanted.marks else None
    for start in wanted.starts:
        rows, block, counts = reader.slice(start, start + wanted.starts.step), EncodedRange(), Counter[str]()
        for_validation = np.full(len(rows), wanted.validates) if marks is None else marks[start:][: len(rows)]
        for mask, encode, blocks in (
            (~for_validation, task.encode, block.training),
            (for_validation, task.encode_for_evaluation, block.validation),
        ):
            if mask.any():
                trained = blocks is block.training
                roles = [role for role in rows.column_names if trained or role != TEACHER]
                chosen = rows.select(roles).filter(mask)
                encoded = encode(mine(start, chosen) if mine and trained else chosen)
                counts.update(encoded.counts)
                if len(encoded.examples):
                    examples = annotate(encoded.examples) if annotate else encoded.examples
                    blocks.append(put_block(store, folder, examples))
                    if trained and "length" in encoded.examples.column_names:
                        block.longest = pc.max(encoded.examples["length"]).as_py()
        block.counts = dict(counts)
        if wanted.receipts:
            store.write_json(receipt_path(folder, start), block)
        result.absorb(block)
        if start == wanted.starts.start and result.training:
            result.preview = preview(task, rows.filter(~for_validation))
    return result
