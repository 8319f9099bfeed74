"""The flags that say how a file is read."""

from __future__ import annotations

import argparse
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import pyarrow as pa

from sparkloom.cli import console, flags
from sparkloom.cli.columns import Converter
from sparkloom.cli.files import READ_FORMATS, ReadOptions, TableFile, open_table
from sparkloom.cli.files.records import table_of_records
from sparkloom.cli.parser import Arguments, Parser
from sparkloom.data.unicode import well_formed
from sparkloom.tasks import class_of, roles_of
from sparkloom_protos.errors import DataError
from sparkloom_protos.templates import CELL
from sparkloom_protos.v1 import tasks_pb2

FILE_HELP = "A file or folder on this machine, or - for standard input."


def character(text: str) -> str:
    text = "\t" if text in ("tab", r"\t") else text
    if len(text) != 1 or text in '"\r\n':
        raise ValueError
    return text


_FLAGS: dict[str, dict[str, Any]] = {
    "format": {"choices": READ_FORMATS},
    "encoding": {"metavar": "NAME", "help": "Such as cp1251 or shift_jis."},
    "delimiter": {
        "type": character,
        "metavar": "CHARACTER",
        "help": 'The field separator. Write "tab" for a tab.',
    },
    "quoted": {"action": argparse.BooleanOptionalAction, "help": "Whether quotes enclose values."},
    "header": {
        "action": argparse.BooleanOptionalAction,
        "help": "Without a header, columns are named 1, 2 and so on.",
    },
    "columns": {
        "type": flags.listed(str),
        "metavar": "A,B",
        "help": "Names for the columns, if there is no header.",
    },
    "sheet": {"metavar": "NAME", "help": "The sheet to read from an Excel workbook."},
    "decimal": {"choices": (".", ","), "metavar": "MARK", "help": "The decimal mark: . or ,"},
}


def add_reading_flags(parser: Parser, side: str = "") -> None:
    """With `side`, those that hold for only one of a command's two files, such as --right-sheet."""
    if side:
        group = parser.add_argument_group(f"reading only {side.upper()}")
        for name, reading in _FLAGS.items():
            group.add_argument(f"--{side}-{name}", **{**reading, "help": f"As --{name}."})
        return
    group = parser.add_argument_group("reading files", "Each is detected from the file unless you pass it.")
    for name, reading in _FLAGS.items():
        group.add_argument(f"--{name}", **reading)
    group.add_argument("--label-separator", metavar="TEXT", help="What separates several labels in one cell.")


def for_file(arguments: Arguments, side: str) -> Arguments:
    """With one file's own flags in place of the common ones."""
    own = {name: getattr(arguments, f"{side}_{name}") for name in _FLAGS if f"{side}_{name}" in arguments}
    return Arguments(**vars(arguments) | own)


def file_flags(arguments: Arguments, side: str = "") -> list[str]:
    """Those of the flags for reading that were given, or those that were given for one `side` alone."""
    names = [f"{side}_{name}" for name in _FLAGS] if side else [*_FLAGS, "label_separator"]
    return [name for name in names if name in arguments]


def typed_inputs(arguments: Arguments, column: str) -> TableFile:
    """The values of --input, as a file of one column."""
    records = [(number, {column: text}) for number, text in enumerate(well_formed(arguments.input), 1)]
    return table_of_records("--input", "text", "number", lambda: records)


def open_file(
    location: str, arguments: Arguments, wanted: Iterable[str], *, may_be_trec: bool = False
) -> AbstractContextManager[TableFile]:
    options = ReadOptions(
        **flags.given(arguments, ("format", "encoding", "delimiter", "quoted", "header", "sheet")),
        names=tuple(getattr(arguments, "columns", ())),
        wanted=tuple(wanted),
        may_be_trec=may_be_trec,
        progress=console.is_watched(arguments),
    )
    return open_table(location, options)


def converter_for(
    file: TableFile,
    location: str,
    arguments: Arguments,
    task: tasks_pb2.Task,
    known_labels: Sequence[Any] = (),
) -> Converter:
    path = Path(location).expanduser()
    return Converter(
        file=file,
        task=task,
        folder=path if path.is_dir() else path.parent,
        known_labels=known_labels,
        **flags.given(arguments, ("decimal", "label_separator")),
    )


def source_column(file: TableFile, name: str, role: str) -> str:
    """Plain text, CoNLL and folders of images have no header, so their columns are named for their roles."""
    unnamed = file.format in ("text", "conll", "images") and name not in file.schema.names
    if unnamed and file.format == "text" and role in ("prompt", "messages", CELL):
        return "text"
    return role if unnamed and role in file.schema.names else file.column(name)


def read_examples(
    location: str,
    arguments: Arguments,
    task: tasks_pb2.Task,
    known_labels: Sequence[Any] = (),
    renamed: Mapping[str, str] = {},
    roles: Mapping[str, str] | None = None,
) -> pa.Table:
    """The columns that training reads, or else those of `roles`. `renamed` maps their names to the file's."""
    roles = roles_of(task) if roles is None else roles
    wanted = {name: renamed.get(name, name) for name in roles}
    with open_file(location, arguments, wanted.values()) as file:
        optional = class_of(task)._optional_columns
        roles = {name: role for name, role in roles.items() if wanted[name] not in optional or file.has(name)}
        sources = {name: source_column(file, wanted[name], role) for name, role in roles.items()}
        if not file.num_rows:
            raise DataError(f"{file.name} has no rows.")
        converter = converter_for(file, location, arguments, task, known_labels)
        return converter.table(file.read(list(sources.values())), roles, sources)
