"""What a cascade knows of its rows, kept as soon as it is known.

An answer holds whichever worker got it, so it needs no commit. A row may be there twice, and then either
entry will do.
"""

from __future__ import annotations

import threading
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from sparkloom_protos.errors import CorruptFileError, StoreError
from sparkloom_server.store.store import Store

# A row's place in the job's snapshot.
ROW = "row"
# A writer joins so many files into one, until that has about this size.
_FILES_TO_JOIN, _JOINED_BYTES = 32, 4 << 20


class Page(NamedTuple):
    first: int
    last: int
    name: str


@dataclass(frozen=True)
class Ledger:
    """A folder of Parquet files, each named for the rows that it spans."""

    store: Store
    folder: str

    def add(self, entries: pa.Table) -> str:
        rows, sink = entries[ROW].to_numpy(), pa.BufferOutputStream()
        pq.write_table(entries, sink, write_page_checksum=True)
        path = f"{self.folder}/{rows.min()}-{rows.max()}-{uuid.uuid4().hex}.parquet"
        self.store.write(path, sink.getvalue().to_pybytes(), durable=True)
        return path

    def pages(self) -> list[Page]:
        names = ((name.split("-"), name) for name in self.store.list(self.folder))
        return sorted(Page(int(first), int(last), name) for (first, last, _), name in names)

    def read(self, page: Page, columns: list[str] | None = None) -> pa.Table:
        if (data := self.store.read(path := f"{self.folder}/{page.name}")) is None:
            raise StoreError("A worker that was given up for lost is still writing.")
        try:
            file = pq.ParquetFile(pa.BufferReader(data), page_checksum_verification=True)
            return file.read(columns, use_threads=False)
        except (pa.ArrowException, OSError):
            raise CorruptFileError(f"{path} in the store is corrupt. Restore it from a backup.") from None

    def tables(self, *columns: str) -> Iterator[tuple[np.ndarray, pa.Table]]:
        """Each with the numbers of its rows."""
        for page in self.pages():
            table = self.read(page, [ROW, *columns])
            yield table[ROW].to_numpy(), table


class Writer:
    """Takes entries from many threads. Those that come during one write share the next."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._waiting: list[pa.Table] = []
        self._unjoined: dict[str, pa.Table] = {}
        self._writing, self._deleting = threading.Lock(), ThreadPoolExecutor(8)

    def keep(self, entries: pa.Table) -> None:
        """Returns once they are in the store."""
        self._waiting.append(entries)
        with self._writing:
            if tables := self._waiting[:]:
                self._add(tables)
                del self._waiting[: len(tables)]
            if len(self._unjoined) >= _FILES_TO_JOIN:
                self._join()

    def close(self) -> None:
        with self._deleting:
            self._join()

    def _add(self, tables: list[pa.Table]) -> None:
        table = pa.concat_tables(tables).combine_chunks()
        path = self._ledger.add(table)
        if table.nbytes < _JOINED_BYTES / 2:
            self._unjoined[path] = table

    def _join(self) -> None:
        if len(self._unjoined) > 1:
            small, self._unjoined = self._unjoined, {}
            self._add(list(small.values()))
            for path in small:
                self._deleting.submit(self._ledger.store.delete, path)


class Sweep:
    """Reads a ledger by ranges of rows, in rising order, and each file once."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger, self._ahead = ledger, ledger.pages()
        self._open: dict[Page, pa.Table] = {}

    def within(self, start: int, stop: int) -> Iterator[tuple[np.ndarray, pa.Table]]:
        """Each table with the places of its rows in the range."""
        while self._ahead and self._ahead[0].first < stop:
            if (page := self._ahead.pop(0)).last >= start:
                self._open[page] = self._ledger.read(page).sort_by(ROW)
        self._open = {page: table for page, table in self._open.items() if page.last >= start}
        for table in self._open.values():
            first, end = np.searchsorted(table[ROW].to_numpy(), [start, stop])
            yield table[ROW][first:end].to_numpy() - start, table[first:end]
