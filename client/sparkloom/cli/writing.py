"""The flags that say where rows are written, and in which format."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import pyarrow as pa

from sparkloom.cli.files import WRITE_FORMATS, TableFile, WriteOptions, write_table
from sparkloom.cli.files.formats import format_of_name
from sparkloom.cli.files.writers import output_format, require_folder
from sparkloom.cli.parser import Arguments, Parser

# Gets the file that was read, whose ways the output follows, and the rows to write. A table has no file.
Writer = Callable[[TableFile | None, Iterable[pa.Table]], None]


def add_output_flags(parser: Parser) -> Any:
    """Gives their group."""
    group = parser.add_argument_group("output")
    group.add_argument(
        "-o",
        "--output",
        metavar="FILE",
        help="The extension sets the format. By default, results go to standard output.",
    )
    group.add_argument(
        "--output-format",
        choices=WRITE_FORMATS,
        help="Overrides the extension. Standard output is csv, tsv or jsonl, to match the input.",
    )
    group.add_argument(
        "--verbatim", action="store_true", help="Does not escape CSV text that looks like a formula."
    )
    return group


def writer(arguments: Arguments) -> Writer:
    """Refuses a wrong format now, before any work is done."""
    output, stated = getattr(arguments, "output", "-"), getattr(arguments, "output_format", None)
    if "json" in arguments and not stated and not format_of_name(output):
        stated = "jsonl"
    if output != "-":
        stated = output_format(output, stated)
        require_folder(output)

    def write(file: TableFile | None, tables: Iterable[pa.Table]) -> None:
        options = WriteOptions(
            format=stated or _usual_format(file),
            delimiter=file.delimiter if file and file.format == "csv" and file.delimiter else ",",
            byte_order_mark=bool(file and file.from_windows) and output != "-",
            guard_formulas="verbatim" not in arguments,
        )
        write_table(output, tables, options)

    return write


def _usual_format(file: TableFile | None) -> str:
    if not file or file.format in ("json", "jsonl", "parquet", "conll"):
        return "jsonl"
    return "tsv" if file.format == "tsv" else "csv"
