"""What every reader takes and gives."""

from __future__ import annotations

import bisect
import itertools
import json
import re
import unicodedata
import warnings
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import pyarrow as pa

from sparkloom.cli.files import limits
from sparkloom.data.tables import as_array, field_of
from sparkloom_protos.columns import field_paths, find_field
from sparkloom_protos.errors import DataError, PlanError, suggest

BATCH_ROWS = 8192
BATCH_BYTES = 32 << 20
# Roughly what Python adds to each value, beside its characters.
BYTES_PER_VALUE = 50
# The metadata of a column of objects or lists that share no Arrow type, and so are held as JSON text.
AS_JSON = {b"sparkloom.json": b"true"}
Item = TypeVar("Item")


class FileWarning(UserWarning):
    """A file was read or written, but in a way that its owner should know of."""


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """What is known about a file. Whatever is left out is worked out from its name and content."""

    format: str | None = None
    encoding: str | None = None
    delimiter: str | None = None
    #: Whether quotes enclose values in CSV and TSV, or are ordinary characters.
    quoted: bool | None = None
    sheet: str | None = None
    header: bool = True
    #: Names for the columns of a file with no header; without them the columns are "1", "2" and so on.
    names: tuple[str, ...] = ()
    #: The columns that the caller will ask for. They tell the header from the titles above it.
    wanted: tuple[str, ...] = ()
    #: Whether TREC's judgments and runs are recognised. Elsewhere their lines are plain text.
    may_be_trec: bool = False
    progress: bool = False


@dataclass(frozen=True)
class Rows:
    """Some rows, and for each index the place that it came from, such as "a.csv, line 7"."""

    table: pa.Table
    place: Callable[[int], str]

    @staticmethod
    def numbered(table: pa.Table, origin: str, numbers: Sequence[int]) -> Rows:
        return Rows(table, lambda index: f"{origin} {numbers[index]}")

    def slice(self, start: int, stop: int) -> Rows:
        return Rows(self.table[start:stop], lambda index: self.place(start + index))


@dataclass(frozen=True, kw_only=True)
class TableFile:
    """A file that has been checked from end to end, and can be read in batches any number of times."""

    name: str
    format: str
    schema: pa.Schema
    num_rows: int
    batches: Callable[[], Iterator[Rows]]
    #: Set for CSV and TSV, whose values are all strings whatever they stand for.
    delimiter: str | None = None
    #: Saved by a Windows program, which will need a byte-order mark to read UTF-8 back.
    from_windows: bool = False
    #: What to try when a column is missing.
    header_advice: str = ""
    #: In a folder of images, the column of their paths.
    image_column: str | None = None

    def column(self, name: str) -> str:
        """The file's own spelling of a column's name, or of a nested field's, such as "user.name"."""
        return ".".join(self._path(name))

    def has(self, name: str) -> bool:
        return fold(name) in map(fold, self.schema.names)

    def holds_json(self, name: str) -> bool:
        """Whether a column's objects or lists are held as their JSON text."""
        root, *inner = self._path(name)
        return not inner and self.schema.field(root).metadata == AS_JSON

    def cells(self, table: pa.Table, name: str) -> pa.ChunkedArray:
        """A column, or a nested field, of some of the file's rows."""
        root, *inner = path = self._path(name)
        if not inner or self.schema.field(root).metadata != AS_JSON:
            return field_of(table, path)
        values = [text and json.loads(text) for text in table[root].to_pylist()]
        for key in inner:
            values = [value.get(key) if isinstance(value, dict) else None for value in values]
        try:
            return pa.chunked_array([as_array(name, values)])
        except DataError:
            return pa.chunked_array([pa.array(map(as_text, values), pa.string())])

    def _path(self, name: str) -> Sequence[str]:
        root, names = name.partition(".")[0], self.schema.names
        if not self.has(name) and root in names and self.schema.field(root).metadata == AS_JSON:
            return name.split(".")
        return find_path(self.name, self.schema, name, self.header_advice)

    def read(self, columns: Sequence[str] | None = None) -> Rows:
        """All the rows at once. Only `columns` are kept in memory."""
        names = self.schema.names if columns is None else list({self._path(n)[0]: None for n in columns})
        parts, size = [], 0
        for rows in self.batches():
            parts.append(Rows(rows.table.select(names), rows.place))
            if (size := size + parts[-1].table.nbytes) > limits.TABLE_BYTES:
                limit = f"{limits.TABLE_BYTES >> 30} GiB in the needed columns"
                raise limits.TooLarge(self.name, limit, "Read it on the cluster, with --table or --query.")
        starts = [0, *itertools.accumulate(len(part.table) for part in parts)]

        def place(index: int) -> str:
            part = bisect.bisect_right(starts, index) - 1
            return parts[part].place(index - starts[part])

        tables = [part.table for part in parts] or [self.schema.empty_table().select(names)]
        return Rows(pa.concat_tables(tables), place)


def find_path(owner: str, schema: Any, name: str, advice: str = "") -> Sequence[str]:
    """To a column or a nested field of an Arrow or Spark schema, however its name is spelled."""
    matches = [name] if name in schema.names else [own for own in schema.names if fold(own) == fold(name)]
    if len(matches) > 1:
        raise DataError(f"{owner} has both {matches[0]!r} and {matches[1]!r}. Name one exactly.")
    if matches:
        return matches
    try:
        return find_field(name, schema)
    except PlanError:
        nearest = suggest(name, map(shorten, map(".".join, field_paths(schema))))
        raise DataError(f"{owner} has no column {name!r}. {nearest} {advice}".rstrip()) from None


def fold(name: str) -> str:
    """A name without what people vary freely: case, spaces, underscores, hyphens and Unicode forms."""
    return re.sub(r"[\s_\-\ufeff]+", "", unicodedata.normalize("NFKC", name).casefold())


def as_text(value: Any) -> str | None:
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, bool | list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return str(value)


def shorten(value: Any) -> str:
    text = str(value)
    return text if len(text) <= 40 else text[:37] + "..."


def unique_name(name: str, taken: Container[str]) -> str:
    choices = itertools.chain([name], (f"{name}_{number}" for number in itertools.count(2)))
    return next(choice for choice in choices if choice not in taken)


def chunks(items: Iterable[Item], size_of: Callable[[Item], int] = lambda _: 0) -> Iterator[list[Item]]:
    """Up to BATCH_ROWS at a time, and fewer if they are large."""
    chunk, size = [], 0
    for item in items:
        chunk.append(item)
        if (size := size + size_of(item)) >= BATCH_BYTES or len(chunk) == BATCH_ROWS:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def warn(message: str) -> None:
    warnings.warn(message, FileWarning, stacklevel=3)
