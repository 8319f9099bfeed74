"""The examples of a table so large that it is encoded while training runs.

Its steps are counted first. Should a block give another number of examples than was counted, its steps get
more or fewer than their batch size, and an epoch still has each example once.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise

import numpy as np
import pyarrow as pa

from sparkloom_protos.errors import CorruptFileError
from sparkloom_server.store.store import Store, StoredFile
from sparkloom_server.store.tables import StoredTable, TableReader, read_block
from sparkloom_server.tasks.model_spec import ModelSpec
from sparkloom_server.training.data.encoding import (
    EncodedRange,
    RowsToEncode,
    block_starts,
    encode_blocks,
    receipt_path,
)
from sparkloom_server.training.data.split import read_marks

# Enough to estimate the memory from, and to show the user some examples.
FIRST_BLOCKS = 2
# With no more, encoding everything first takes about as long as starting a job.
FEW_BLOCKS = 8

_background = ThreadPoolExecutor(1)


def training_rows(store: Store, snapshot: StoredTable, marks: StoredFile | None) -> np.ndarray:
    """Of each block."""
    edges = np.array([*block_starts(snapshot), snapshot.rows], np.int64)
    if marks is None:
        return np.diff(edges)
    trained = ~read_marks(store, marks, snapshot.rows)
    return np.array([np.count_nonzero(trained[start:stop]) for start, stop in pairwise(edges)], np.int64)


@dataclass(frozen=True)
class Unencoded:
    snapshot: StoredTable
    folder: str
    # Which rows are held out, if any are.
    marks: StoredFile | None
    # How many examples each block counts for, as 64-bit integers.
    sizes: StoredFile

    def later_counts(self, store: Store) -> Counter[str]:
        """Of the blocks past the first ones that have been encoded."""
        found = Counter[str]()
        for start in block_starts(self.snapshot)[FIRST_BLOCKS:]:
            with suppress(CorruptFileError):
                if receipt := store.read_json(receipt_path(self.folder, start), EncodedRange):
                    found.update(receipt.counts)
        return +found


class AheadReader(TableReader):
    """Takes a block from the store if any worker has encoded it, and otherwise encodes it."""

    def __init__(
        self, store: Store, first: StoredTable, rest: Unencoded, model_spec: ModelSpec, turn: slice
    ) -> None:
        """Replicas that read the same blocks take turns to encode the next, as `turn` picks them."""
        super().__init__(store, first)
        self._empty = self.block(0)[:0]
        self._store, self._rest, self._model_spec, self._turn = store, rest, model_spec, turn
        self._starts = block_starts(rest.snapshot)
        self._pending: dict[int, Future[EncodedRange]] = {}
        self.block_rows = np.frombuffer(store.get(rest.sizes), np.int64)
        self.block = lru_cache(maxsize=3)(self._training_block)

    def validation_blocks(self, part: int, parts: int) -> Iterator[pa.Table]:
        for number in range(part, len(self._starts), parts):
            yield from self._tables(number, "validation")

    def _training_block(self, number: int) -> pa.Table:
        tables = self._tables(number, "training")
        for later in range(number + 1, min(len(self._starts), number + 1 + self._turn.step)):
            if later % self._turn.step == self._turn.start and later not in self._pending:
                self._pending[later] = _background.submit(self._receipt, later)
        return tables[0] if tables else self._empty

    def _tables(self, number: int, use: str) -> list[pa.Table]:
        with suppress(CorruptFileError):
            receipt = self._pending.pop(number).result() if number in self._pending else self._receipt(number)
            return [read_block(self._store, block) for block in getattr(receipt, use)]
        # These files are not flushed to disk, so a power cut may have damaged them.
        return [read_block(self._store, block) for block in getattr(self._encode(number), use)]

    def _receipt(self, number: int) -> EncodedRange:
        path = receipt_path(self._rest.folder, self._starts[number])
        return self._store.read_json(path, EncodedRange) or self._encode(number)

    def _encode(self, number: int) -> EncodedRange:
        rest = self._rest
        starts = self._starts[number : number + 1]
        wanted = RowsToEncode(rest.snapshot, starts, receipts=True, marks=rest.marks)
        return encode_blocks(self._model_spec, wanted, rest.folder, self._store)
