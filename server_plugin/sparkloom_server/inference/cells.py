"""The tallies of an evaluation: one for each slice of the rows and, in a comparison, each group of a slice.

Opening this does not import torch.
"""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkloom_protos.errors import DataError, from_wire
from sparkloom_server.store.arrow_streams import with_valid_text
from sparkloom_server.store.tables import without_missing

# Columns beside the roles: a row's value in `by` as text, its group, the hash of its input, and of all of it.
SLICE, GROUP, INPUT_HASH, ROW_HASH = "_slice", "_group", "_input", "_hash"
MOST_SLICES, LONGEST_SLICE = 100, 200
_POSITION = "_position"


@dataclass
class Cell:
    slice: str | None
    group: int
    tally: dict[str, Any] = field(default_factory=dict)
    counts: Counter[str] = field(default_factory=Counter)

    @property
    def scored_rows(self) -> int:
        return self.counts["rows"] - self.counts["skipped_rows"]


@dataclass
class Tallied:
    """What one model has made of a partition so far."""

    cells: list[Cell] = field(default_factory=list)
    # Why the first row that failed did.
    fault: str = ""
    hash_sum: int = 0
    # The rows of the latest batch that the model failed on.
    failed: list[int] = field(default_factory=list)

    @classmethod
    def read(cls, data: bytes) -> Tallied:
        tallied = cls(**json.loads(data or "{}"))
        found: list[Any] = tallied.cells
        tallied.cells = [Cell(**cell | {"counts": Counter(cell["counts"])}) for cell in found]
        return tallied

    @classmethod
    def of_partitions(cls, partitions: pa.Table) -> Tallied:
        """A cell may then be there several times."""
        parts = list(map(cls.read, results_of(partitions)))
        cells = [cell for part in parts for cell in part.cells]
        _check_slices({cell.slice for cell in cells})
        fault = next((part.fault for part in parts if part.fault), "")
        return cls(cells, fault, sum(part.hash_sum for part in parts))

    def write(self) -> bytes:
        # Not by msgspec, which would turn NaN into null.
        return json.dumps(self, default=vars).encode()

    def place(self, batch: pa.Table) -> np.ndarray:
        """For each row, the number of its cell. That is made if need be."""
        values, slices = slices_of(batch)
        _check_slices({*values, *(cell.slice for cell in self.cells)})
        groups = batch[GROUP].to_numpy() if GROUP in batch.column_names else 0
        codes, of_row = np.unique(groups * MOST_SLICES + slices, return_inverse=True)
        known = {(cell.slice, cell.group): number for number, cell in enumerate(self.cells)}
        keys = [(values[code % MOST_SLICES], code // MOST_SLICES) for code in codes.tolist()]
        numbers = [known.setdefault(key, len(known)) for key in keys]
        self.cells += [Cell(*key) for key in list(known)[len(self.cells) :]]
        return np.array(numbers, int)[of_row]

    def by_slice(self) -> dict[str | None, list[Cell]]:
        slices = dict[str | None, list[Cell]]()
        for cell in self.cells:
            slices.setdefault(cell.slice, []).append(cell)
        return slices


def results_of(partitions: pa.Table) -> list[bytes]:
    """Of a step's rows. Raises the first error among them."""
    for text in partitions["error"].to_pylist():
        if error := from_wire(text or ""):
            raise error
    return list(filter(None, partitions["result"].to_pylist()))


def slices_of(batch: pa.Table) -> tuple[list[str | None], np.ndarray]:
    """The distinct ones, and the number of each row's."""
    if SLICE not in batch.column_names:
        return [None], np.zeros(len(batch), int)
    column = with_valid_text(batch.select([SLICE]))[0].combine_chunks()
    encoded = pc.dictionary_encode(column, null_encoding="encode")
    return encoded.dictionary.to_pylist(), encoded.indices.to_numpy()


def complete_rows(batch: pa.Table, roles: list[str]) -> tuple[pa.Table, np.ndarray]:
    """The roles of the rows that have no null in them, and where those rows lie in the batch."""
    rows = without_missing(batch.select(roles).append_column(_POSITION, pa.array(np.arange(len(batch)))))
    return rows.drop_columns(_POSITION), rows[_POSITION].to_numpy()


def hash_sum(batch: pa.Table) -> int:
    return int(batch[ROW_HASH].to_numpy().view("uint64").sum()) if ROW_HASH in batch.column_names else 0


def fingerprint(total: int) -> str:
    """From the sum of the rows' hashes, so neither their order nor their partitions change it."""
    return f"{total % 2**64:016x}"


def total_counts(cells: Iterable[Cell]) -> Counter[str]:
    counts = Counter[str]()
    for cell in cells:
        counts.update(cell.counts)
    return +counts


def in_order(slices: Iterable[str | None], kind: pa.DataType) -> dict[str | None, str]:
    """From each slice to its value as JSON, sorted by value. `kind` is the type of the column."""
    is_plain = pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)
    values = {text: json.loads(text) if text and is_plain else text for text in slices}
    ordered = sorted(values, key=lambda text: (text is None, text == "NaN" and is_plain, values[text]))
    return {text: json.dumps(values[text]) for text in ordered}


def _check_slices(slices: set[str | None]) -> None:
    if len(slices) > MOST_SLICES:
        raise DataError(
            f"The column to slice by has over {MOST_SLICES} different values. Choose a coarser one, or put "
            "its rare values together."
        )
    if any(len(text or "") > LONGEST_SLICE for text in slices):
        raise DataError(
            f"The column to slice by has a value of over {LONGEST_SLICE} characters. Is it the right column?"
        )
