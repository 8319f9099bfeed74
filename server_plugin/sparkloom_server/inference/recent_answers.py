"""One Spark task's latest answers. Spark asks for a row twice when a query filters on its prediction."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable

import msgspec
import numpy as np
import pyarrow as pa
import xxhash

# Spark's second request follows the first by a few batches, of 10,000 rows each.
_MOST_ROWS, _MOST_BYTES = 50_000, 128 << 20


class RecentAnswers:
    def __init__(self) -> None:
        # Each has the digests of some rows, and their answers.
        self._kept: deque[tuple[list[bytes], pa.Table]] = deque()
        self._places: dict[bytes, int] = {}
        # The place of the first row that is still kept.
        self._first = 0

    def answer(self, rows: pa.Table, compute: Callable[[pa.Table], pa.Table]) -> pa.Table:
        """`compute(rows)`, which is given only the rows that are new."""
        encode, digest = msgspec.msgpack.Encoder(enc_hook=repr).encode, xxhash.xxh3_128_digest
        keys = [digest(encode(row)) for row in zip(*(each.to_pylist() for each in rows.columns), strict=True)]
        new = {key: number for number, key in enumerate(keys) if key not in self._places}
        if new:
            answers = compute(rows.take(list(new.values())))
            end = self._first + len(self._places)
            self._places.update(zip(new, range(end, end + len(new)), strict=True))
            self._kept.append((list(new), answers))
        places = np.array([self._places[key] for key in keys]) - self._first
        everything = pa.concat_tables([answers for _, answers in self._kept])
        found = everything[places.min() :].take(places - places.min())
        while len(self._places) > _MOST_ROWS or sum(each.nbytes for _, each in self._kept) > _MOST_BYTES:
            for key in self._kept.popleft()[0]:
                del self._places[key]
                self._first += 1
        return found
