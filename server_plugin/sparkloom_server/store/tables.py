"""Tables too large for memory, kept as a sequence of Arrow files."""

from __future__ import annotations

import builtins
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import pyarrow as pa

from sparkloom_server.store import codec
from sparkloom_server.store.arrow_streams import read_table, table_bytes, with_valid_text
from sparkloom_server.store.store import Store, StoredFile


@dataclass(frozen=True)
class Block:
    file: StoredFile
    rows: int


@dataclass(frozen=True)
class StoredTable:
    # Holds the list of blocks, which can be too long to keep in a job's record.
    index: StoredFile
    rows: int
    size: int
    # Of a snapshot: the sum of its rows' hashes, which neither their order nor the seed changes.
    fingerprint: str = ""


def put_block(store: Store, folder: str, table: pa.Table) -> Block:
    return Block(store.put(folder, table_bytes(table.combine_chunks()), ".arrows"), len(table))


def read_block(store: Store, block: Block) -> pa.Table:
    return read_table(store.get(block.file))


def put_table(store: Store, folder: str, blocks: Sequence[Block]) -> StoredTable:
    index = store.put(folder, codec.encode(blocks), ".json")
    return StoredTable(index, sum(block.rows for block in blocks), sum(block.file.size for block in blocks))


class TableReader:
    """Reads any rows, and holds only the last few blocks that it needed."""

    def __init__(self, store: Store, table: StoredTable) -> None:
        blocks: list[Block] = codec.decode(store.get(table.index), list[Block])
        self.rows = table.rows
        self.size = table.size
        self.block_rows = np.array([block.rows for block in blocks], dtype=np.int64)
        self.block: Callable[[int], pa.Table] = lru_cache(maxsize=3)(lambda n: read_block(store, blocks[n]))

    def slice(self, start: int, stop: int) -> pa.Table:
        pieces = spans(self.block_rows, start, stop)
        return pa.concat_tables(self.block(number)[self.within(number, *span)] for number, *span in pieces)

    def take(self, rows: np.ndarray) -> pa.Table:
        """Those with these numbers, which rise."""
        ends = np.cumsum(self.block_rows)
        blocks, starts = np.searchsorted(ends, rows, side="right"), ends - self.block_rows
        return pa.concat_tables(
            self.block(int(n)).take(rows[blocks == n] - starts[n]) for n in np.unique(blocks)
        )

    def within(self, number: int, first: int, last: int) -> builtins.slice:
        """The same share of a block, if `block_rows` is only an estimate of its size."""
        real, listed = len(self.block(number)), int(self.block_rows[number])
        return builtins.slice(first * real // listed, last * real // listed)


def spans(sizes: np.ndarray, start: int, stop: int) -> list[tuple[int, int, int]]:
    """Where a range lies in pieces of the given sizes: each piece's number, and the range within it."""
    ends = np.cumsum(sizes)
    touched = np.flatnonzero((ends > start) & (ends - sizes < stop))
    return [
        (
            int(piece),
            int(max(0, start - ends[piece] + sizes[piece])),
            int(sizes[piece] - max(0, ends[piece] - stop)),
        )
        for piece in touched
    ]


def share(total: int, part: int, parts: int) -> tuple[int, int]:
    """One of `parts` ranges that differ in size by at most 1, the larger ones first."""
    size, larger = divmod(total, parts)
    start = part * size + min(part, larger)
    return start, start + size + (part < larger)


def without_missing(table: pa.Table) -> pa.Table:
    """Drops each row that has a null or a NaN in any column, and repairs the text of the others."""
    keep = np.ones(len(table), dtype=bool)
    for column in table.columns:
        keep &= ~column.is_null(nan_is_null=True).to_numpy()
    return with_valid_text(table if keep.all() else table.filter(keep))
