"""The rows of a command: a FILE on this machine, or a --table or a --query on the cluster."""

from __future__ import annotations

import argparse
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from sparkloom.cli import reading
from sparkloom.cli.cluster import ClusterSource
from sparkloom.cli.files import TableFile
from sparkloom.cli.files.source import require_file
from sparkloom.cli.flags import flag_of
from sparkloom.cli.parser import Arguments, Parser
from sparkloom_protos.errors import PlanError
from sparkloom_protos.v1 import tasks_pb2

_ON_CLUSTER = {"table": ("NAME", "A table or a view"), "query": ("SQL", "The result of a query")}


@dataclass(frozen=True)
class FileSource:
    location: str
    # They hold the flags that say how it is read.
    arguments: Arguments

    def open(self, wanted: Iterable[str], *, may_be_trec: bool = False) -> TableFile:
        """Until the command ends. The `wanted` columns tell the header from the titles above it."""
        opened = reading.open_file(self.location, self.arguments, wanted, may_be_trec=may_be_trec)
        return self.arguments.resources.enter_context(opened)

    def examples(
        self,
        task: tasks_pb2.Task,
        known_labels: Sequence[Any] = (),
        renamed: Mapping[str, str] = {},
        roles: Mapping[str, str] | None = None,
    ) -> pa.Table:
        """The columns that training reads, or else those of `roles`, as in `reading.read_examples`."""
        return reading.read_examples(self.location, self.arguments, task, known_labels, renamed, roles)


Source = FileSource | ClusterSource


def add_source(group: Any) -> None:
    """FILE, --table and --query."""
    group.add_argument("file", nargs="?", metavar="FILE", help=reading.FILE_HELP)
    add_cluster_flags(group)


def add_cluster_flags(group: Any, side: str = "") -> None:
    """With `side`, they stand in for the file of that flag, as --validation-table does for --validation."""
    for name, (metavar, what) in zip(names_of(side)[1:], _ON_CLUSTER.values(), strict=True):
        text = f"{what} on the cluster, in place of {flag_of(side) if side else 'FILE'}."
        group.add_argument(flag_of(name), metavar=metavar, help=text)


def names_of(side: str) -> list[str]:
    """Under which the parser keeps a file, a table and a query."""
    return [side or "file", *(f"{side}_{kind}" if side else kind for kind in _ON_CLUSTER)]


def source_of(arguments: Arguments, side: str = "") -> Source:
    """For a command with one set of rows. It needs no server, so call it before anything that does."""
    source = required(arguments, side)
    check(arguments, source)
    return source


def given(arguments: Arguments, side: str = "") -> Source | None:
    file, *_ = names = names_of(side)
    found = [name for name in names if name in arguments]
    if len(found) > 1:
        raise PlanError(f"Give only one of {_choices(side)}.")
    if not found:
        return None
    text = getattr(arguments, found[0])
    return (
        FileSource(text, arguments) if found == [file] else ClusterSource(flag_of(found[0]), text, arguments)
    )


def required(arguments: Arguments, side: str = "") -> Source:
    if not (source := given(arguments, side)):
        raise PlanError(f"This command needs rows. Name them with {_choices(side)}.")
    return source


def check(arguments: Arguments, *sources: Source) -> None:
    """Gets all of a command's sources."""
    files = [each.location for each in sources if isinstance(each, FileSource)]
    if not files:
        _refuse_file_flags(arguments)
    if files.count("-") > 1:
        raise PlanError("Only one of the files can be -, which is standard input.")
    for location in files:
        require_file(location)


class _InOrder(argparse.Action):
    def __call__(self, parser: Any, arguments: Arguments, text: Any, flag: str | None = None) -> None:
        arguments.sources = [*getattr(arguments, "sources", []), (flag, text)]


def add_two_sources(parser: Parser, **sides: str) -> None:
    """Each keyword is an operand, with its help. --table or --query stands where the operand would."""
    for side, text in sides.items():
        parser.add_argument(side, nargs="?", action=_InOrder, metavar=side.upper(), help=text)
        reading.add_reading_flags(parser, side)
    for kind, (metavar, what) in _ON_CLUSTER.items():
        text = f"{what} on the cluster, in the place of {' or '.join(map(str.upper, sides))}, or of each."
        parser.add_argument(flag_of(kind), action=_InOrder, metavar=metavar, help=text)


def sources_of(arguments: Arguments, sides: Sequence[str], needed: str) -> list[Source]:
    """In the order in which they were written. `needed` is the error if there is not one for each side."""
    written = getattr(arguments, "sources", [])
    if len(written) != len(sides):
        raise PlanError(f"{needed} --table NAME or --query SQL may stand in the place of a file.")
    found: list[Source] = []
    for side, (flag, text) in zip(sides, written, strict=True):
        if flag:
            _refuse_file_flags(arguments, side)
        found.append(
            ClusterSource(flag, text, arguments)
            if flag
            else FileSource(text, reading.for_file(arguments, side))
        )
    check(arguments, *found)
    return found


def _choices(side: str) -> str:
    _, table, query = map(flag_of, names_of(side))
    return f"{flag_of(side) if side else 'a FILE'}, {table} or {query}"


def _refuse_file_flags(arguments: Arguments, side: str = "") -> None:
    for name in reading.file_flags(arguments, side):
        flag = flag_of(f"no_{name}" if getattr(arguments, name) is False else name)
        raise PlanError(
            f"{flag} says how to read a file, and these rows are on the cluster. Leave it out. A query can "
            "convert a column, as with cast() or split()."
        )
