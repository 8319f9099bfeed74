"""A file in a search. The server gets only the values to compare, and gives back the numbers of rows."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import PurePath

import numpy as np
import pyarrow as pa

from sparkloom.cli import reading
from sparkloom.cli.files import Rows, TableFile
from sparkloom.cli.files.table import BATCH_BYTES, BATCH_ROWS, fold, shorten, unique_name, warn
from sparkloom.cli.files.writers import unguarded
from sparkloom.cli.parser import Arguments
from sparkloom.data.media import IMAGE_SUFFIXES, is_image
from sparkloom.model import Model
from sparkloom_protos.errors import DataError

_VECTOR = re.compile(r"\s*\[[-+.,\s\deE]*\]\s*")
_NUMBERS = ("int", "uint", "halffloat", "float", "double", "decimal")
_SAMPLED = 100


@dataclass(frozen=True)
class SearchedFile:
    file: TableFile
    # Where the file is, which paths in its cells start from.
    location: str
    arguments: Arguments
    model: Model

    @property
    def name(self) -> str:
        return self.file.name

    @cached_property
    def rows(self) -> Rows:
        rows = self.file.read()
        return Rows(rows.table.combine_chunks(), rows.place)

    def column(self, name: str | None) -> str:
        """By default the model's own, or else a folder's images, or the only column."""
        usual, names = self.model.input_columns[0], self.file.schema.names
        if name or self.file.has(usual):
            return reading.source_column(self.file, name or usual, self.file.image_column or "text")
        if self.file.image_column or len(names) == 1:
            return self.file.image_column or names[0]
        raise DataError(f"{self.file.name} has no column {usual!r}. Name the one to read with --on.")

    def kind_of(self, column: str) -> str:
        """What it holds: "vector", "image" or "text"."""
        cells = self.file.cells(self.rows.table, column).drop_null()
        # From all over the file, since its first rows may be unlike the rest.
        sample = cells.take(np.arange(0, len(cells), 1 + len(cells) // _SAMPLED)).to_pylist()

        def most(test: Callable[[str], object]) -> bool:
            return 2 * sum(isinstance(cell, str) and bool(test(cell)) for cell in sample) > len(sample)

        item = getattr(cells.type, "value_field", None)
        if (item and str(item.type).startswith(_NUMBERS)) or most(_VECTOR.fullmatch):
            return "vector"
        if column == self.file.image_column or any(map(is_image, sample)):
            return "image"
        if pa.types.is_nested(cells.type):
            raise DataError(
                f"The column {column!r} of {self.file.name} holds lists or objects that are no vectors. "
                f"Name another with --on, or a field, as in {column}.value."
            )
        if not self.model._task_class._takes_texts_too:
            return "text"
        holds_paths = most(lambda cell: PurePath(cell).suffix.lower() in IMAGE_SUFFIXES)
        is_own = fold(column) == fold(self.model.input_columns[0])
        return "image" if is_own or holds_paths else "text"

    def values(self, column: str, kind: str) -> pa.Array | pa.ChunkedArray:
        cells = self.file.cells(self.rows.table, column)
        if kind == "vector":
            return cells if hasattr(cells.type, "value_field") else self._vectors(cells)
        converter = reading.converter_for(self.file, self.location, self.arguments, self.model._info.task)
        values = converter.table(self.rows, {column: kind}, {column: column})[0]
        # A column without a value has no type of its own.
        return (
            values.cast(pa.binary() if kind == "image" else pa.string()) if not values.drop_null() else values
        )

    def compared(self, column: str, kind: str | None = None) -> pa.Array | pa.ChunkedArray:
        """As `values`, with texts as they were before they were written to CSV."""
        values = self.values(column, kind := kind or self.kind_of(column))
        return unguarded(values) if kind == "text" and self.file.delimiter else values

    def numbered(self, **columns: pa.Array | pa.ChunkedArray) -> pa.Table:
        return pa.table({"row": np.arange(self.file.num_rows), **columns})

    def written(self, without: str | None = None, added: Iterable[str] = ()) -> pa.Table:
        """Its rows for the output. The added columns keep their names, which the next command looks for."""
        table, taken = self.rows.table, set(map(str.casefold, added))
        if without in table.column_names and (taken or table.num_columns > 1):
            table = table.drop_columns(without)
        return table.rename_columns(apart_from(taken, table.column_names, self.name))

    def _vectors(self, cells: pa.ChunkedArray) -> pa.Array:
        def vector(index: int, text: str) -> np.ndarray:
            try:
                if _VECTOR.fullmatch(text):
                    return np.array(text.strip()[1:-1].replace(",", " ").split(), np.float32)
            except ValueError:
                pass
            raise DataError(f"{self.rows.place(index)}: {shorten(text)!r} is not a list of numbers.")

        found = [None if text is None else vector(n, text) for n, text in enumerate(cells.to_pylist())]
        return pa.array(found, pa.list_(pa.float32()))


def apart_from(added: Iterable[str], names: Sequence[str], owner: str) -> list[str]:
    """The names, with another for each that an added column has."""
    taken, names = set(map(str.casefold, added)), list(names)
    for number, name in enumerate(names):
        if name.casefold() in taken:
            names[number] = unique_name(f"input_{name}", names)
            warn(f"The column {name!r} of {owner} is written as {names[number]!r}.")
    return names


def beside_their_rows(
    found: pa.Table, rows: pa.Table | None, matches: pa.Table | None = None
) -> Iterator[pa.Table]:
    """`found`, with the `rows` that its column `row` numbers, and the `matches` that `match` does."""
    width = sum(each.nbytes // max(len(each), 1) for each in (rows, matches) if each is not None)
    size = max(1, min(BATCH_ROWS, BATCH_BYTES // max(width, 1)))
    for start in range(0, max(len(found), 1), size):
        part = found[start : start + size]
        if matches is not None:
            chosen = [column.combine_chunks() for column in matches.take(part["match"]).columns]
            missing = part["match"].is_null().combine_chunks()
            match = pa.StructArray.from_arrays(chosen, fields=list(matches.schema), mask=missing)
            part = part.set_column(part.column_names.index("match"), "match", match)
        if rows is not None:
            own, rest = rows.take(part["row"]), part.drop_columns("row")
            part = pa.table([*own.columns, *rest.columns], schema=pa.schema([*own.schema, *rest.schema]))
        yield part
