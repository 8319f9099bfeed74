"""CSV and TSV. Every value stays the string that was typed; an empty cell is null."""

from __future__ import annotations

import csv
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

import pyarrow as pa

from sparkloom.cli.files import header as headers
from sparkloom.cli.files import limits
from sparkloom.cli.files.source import Source
from sparkloom.cli.files.table import BYTES_PER_VALUE, Rows, TableFile, chunks, warn
from sparkloom_protos.errors import DataError

SAMPLED_CHARACTERS = 200_000
DELIMITERS = ",;\t|"
Record = tuple[int, list[str]]


class BadLine(DataError):
    def __init__(self, source: Source, line: int, problem: str) -> None:
        super().__init__(f"{source.name}, line {line}: {problem}")
        self.line = line


@dataclass(frozen=True, kw_only=True)
class Dialect:
    delimiter: str
    quoted: bool = True
    backslash_escapes: bool = False
    padded: bool = False

    def records(self, source: Source, first_line: int, *, strict: bool, checking: bool) -> Iterator[Record]:
        """The rows that hold something, each with the line that it starts on.

        Unless `strict`, this only samples the file, and ends early at a long row that is not the first.
        """
        line, characters, values, sampled = first_line, 0, 0, False

        def lines() -> Iterator[str]:
            """Stops a record that runs on over many lines, before csv holds all of it."""
            nonlocal characters, values
            for text in itertools.islice(source.lines(progress=checking), first_line - 1, None):
                characters, values = characters + len(text), values + text.count(self.delimiter)
                if sampled and characters > SAMPLED_CHARACTERS:
                    return
                if characters > limits.ROW_CHARACTERS or values > limits.ROW_VALUES:
                    try:
                        limits.check_row("this row", characters, values, "Is a quote left open?")
                    except limits.TooLarge as error:  # Another way of quoting may explain the file.
                        raise BadLine(source, line, str(error)) from None
                yield text

        reader = csv.reader(
            lines(),
            delimiter=self.delimiter,
            quoting=csv.QUOTE_MINIMAL if self.quoted else csv.QUOTE_NONE,
            escapechar="\\" if self.backslash_escapes else None,
            skipinitialspace=self.padded,
            strict=strict,
        )
        try:
            for cells in reader:
                if headers.filled_width(cells):
                    yield line, cells
                    sampled = not strict
                line, characters, values = first_line + reader.line_num, 0, 0
        except csv.Error as error:
            if "NUL" in str(error):  # Before Python 3.11.
                raise BadLine(source, line, "it holds a NUL character. Remove it.") from None
            problem = 'a quoted value does not end where it should. Close it, and write a " inside it as "".'
            raise BadLine(source, line, problem) from None

    def sample(self, source: Source, first_line: int) -> list[Record]:
        records = self.records(source, first_line, strict=False, checking=False)
        return list(itertools.islice(records, headers.SEARCHED_ROWS))


def _size_of(record: Record) -> int:
    return sum(map(len, record[1])) + BYTES_PER_VALUE * len(record[1])


@dataclass(frozen=True, kw_only=True)
class Layout:
    source: Source
    dialect: Dialect
    first_line: int
    has_header: bool
    names: list[str]

    def rows(self, *, checking: bool = False) -> Iterator[Record]:
        records = self.dialect.records(self.source, self.first_line, strict=True, checking=checking)
        header = next(records)[1] if self.has_header else None
        width = len(self.names)
        for line, cells in records:
            if width > 1 and header and [cells[0].lstrip("\ufeff"), *cells[1:]] == header:
                continue  # Files that were joined with `cat`.
            if len(cells) == 1 and cells[0].strip() == "```":
                continue  # Copied from Markdown. The opening fence was skipped as a title.
            # Empty fields at the end are harmless, unless they show that quotes were wrongly ignored.
            ragged = not self.dialect.quoted and len(cells) != len(header or self.names)
            if ragged or (
                len(cells) != width and (len(cells) < width or headers.filled_width(cells) > width)
            ):
                raise BadLine(
                    self.source,
                    line,
                    f"it has {len(cells)} field(s), not {width}. "
                    f"Put quotes around any value that holds {self.dialect.delimiter!r} or a line break.",
                )
            yield line, cells[:width]

    def measure(self) -> tuple[int, list[Record]]:
        """The number of rows, and the first row and the last."""
        num_rows, ends = 0, list[Record]()
        for record in self.rows(checking=True):
            num_rows += 1
            ends[1:] = [record]
        return num_rows, ends


def read_delimited(source: Source, default_delimiter: str = ",") -> TableFile:
    csv.field_size_limit(max(csv.field_size_limit(), limits.ROW_CHARACTERS))
    layout, num_rows, ends = _choose_quoting(_find_layout(source, default_delimiter))
    headers.warn_of_units_and_totals(ends, f"{source.name}, line")
    schema = pa.schema([(name, pa.string()) for name in layout.names])

    def batches() -> Iterator[Rows]:
        for chunk in chunks(layout.rows(), _size_of):
            lines, rows = zip(*chunk, strict=True)
            columns = [[cell or None for cell in column] for column in zip(*rows, strict=True)]
            yield Rows.numbered(pa.table(columns, schema=schema), f"{source.name}, line", lines)

    return TableFile(
        name=source.name,
        format="tsv" if default_delimiter == "\t" else "csv",
        schema=schema,
        num_rows=num_rows,
        batches=batches,
        delimiter=layout.dialect.delimiter,
        from_windows=source.encoding != "utf-8",
        header_advice=headers.HEADER_ADVICE if layout.has_header else "",
    )


def _find_layout(source: Source, default_delimiter: str) -> Layout:
    options = source.options
    hint = re.fullmatch(r'"?sep=(.)"?\s*', next(source.lines(), ""))
    start = 2 if hint else 1
    choices = options.delimiter or (hint[1] if hint else default_delimiter + DELIMITERS)
    samples = {choice: Dialect(delimiter=choice).sample(source, start) for choice in dict.fromkeys(choices)}
    delimiter = max(samples, key=lambda choice: _fit([cells for _, cells in samples[choice]], source))
    if not samples[delimiter]:
        raise DataError(f"{source.name} is empty.")
    lines, rows = zip(*samples[delimiter], strict=True)
    top = headers.find_header(rows, options) if options.header else 0
    where = f"{source.name}, line {lines[top]}"
    if top:
        warn(f"{where} is taken as the header; what is above it is skipped.")
    padded = len(rows[top]) > 1 and all(cell.startswith(" ") for cell in rows[top][1:])
    dialect = Dialect(delimiter=delimiter, padded=padded)
    first = dialect.sample(source, lines[top])[0][1]
    limits.check_columns(where, len(first))
    if options.header:
        names = headers.column_names(first[: headers.filled_width(first)], options, where)
    else:
        width = len(first) if any(map(str.strip, first[len(options.names) :])) else len(options.names)
        names = headers.given_names(min(width, len(first)), options, where)
    return Layout(
        source=source, dialect=dialect, first_line=lines[top], has_header=options.header, names=names
    )


def _fit(rows: list[list[str]], source: Source) -> tuple[int, int, float]:
    """How well a delimiter explains the first rows: by the wanted names, else by rows of equal width."""
    options = source.options
    named = max((headers.count_wanted(cells, options) for cells in rows), default=0)
    if named and options.header:
        return named, headers.filled_width(rows[headers.find_header(rows, options)]), 0
    width = len(options.names) or headers.usual_width(rows)
    share = sum(len(cells) == width for cells in rows) / max(len(rows), 1)
    return 0, 0, share if share > 0.5 and (width > 1 or options.names) else 0


def _choose_quoting(layout: Layout) -> tuple[Layout, int, list[Record]]:
    """The first way of quoting that explains the whole file, with what `measure` gives for it."""
    as_spark_writes = replace(layout, dialect=replace(layout.dialect, backslash_escapes=True))
    quoted = [layout, as_spark_writes]
    unquoted = [replace(layout, dialect=replace(layout.dialect, quoted=False))]
    source, stray = layout.source, None
    if source.options.quoted is not None:
        choices = quoted if source.options.quoted else unquoted
    elif layout.dialect.delimiter != "\t" or _quotes_its_header(layout):
        choices = quoted
    else:
        stray = _line_with_stray_quote(layout)
        choices = unquoted + quoted if stray else quoted + unquoted
    failures: list[BadLine] = []
    for choice in choices:
        try:
            num_rows, ends = choice.measure()
        except BadLine as failure:
            failures.append(failure)
            continue
        if stray and not choice.dialect.quoted:
            warn(
                f"{source.name}, line {stray}: a quote is left open, so all quotes are read as text. "
                "If they enclose values that span lines, pass --quoted."
            )
        return choice, num_rows, ends
    raise max(failures, key=lambda failure: failure.line)


def _quotes_its_header(layout: Layout) -> bool:
    lines = itertools.islice(layout.source.lines(), layout.first_line - 1, None)
    return layout.has_header and next(lines).startswith('"')


def _line_with_stray_quote(layout: Layout) -> int | None:
    """Many programs write TSV with no quoting, where two stray quotes would swallow the rows between them."""

    def is_open(cell: str) -> bool:
        closed = cell != '"' and cell.endswith('"') and cell.replace('\\"', "").count('"') % 2 == 0
        return cell.startswith('"') and not closed

    for number, line in enumerate(layout.source.lines(progress=True), 1):
        if number >= layout.first_line and '"' in line and any(map(is_open, line.rstrip("\r\n").split("\t"))):
            return number
    return None
