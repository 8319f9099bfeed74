"""The hits of `sparkloom nearest`, where each side is a file or a table."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from sparkloom.cli.files.table import warn
from sparkloom.cli.searched import SearchedFile, beside_their_rows
from sparkloom.cli.searched_table import SearchedTable
from sparkloom.transport import fetching, spark
from sparkloom.transport.spark import Column, DataFrame, col
from sparkloom_protos.columns import quoted
from sparkloom_protos.errors import PlanError

# The columns to compare and to read as text, as far as flags name them.
Named = tuple[str | None, str | None]
Searched = SearchedFile | SearchedTable


@dataclass(frozen=True)
class _Side:
    # What the server gets, with the names of its two columns.
    sent: pa.Table | DataFrame
    on: str
    text: str
    # The columns of the output.
    names: list[str]
    # A file's rows stay here, and the hits give their numbers.
    rows: pa.Table | None = None


def hits(
    sides: Sequence[Searched], named: Sequence[Named], options: dict[str, Any], *, keeps_input: bool
) -> Iterator[pa.Table]:
    reads_text = bool(options.get("hybrid") or options.get("rerank"))
    right = _prepared(sides[1], named[1], (), reads_text, keeps_input)
    added = ("match", *(f"match_{name}" for name in right.names), "score", "rank")
    left = _prepared(sides[0], named[0], added, reads_text, keeps_input)
    if "text" in options:
        options = options | {"text": (left.text, right.text)}
    found = sides[0].model.nearest(left.sent, right.sent, (left.on, right.on), **options)
    own = map(quoted, left.names) if left.rows is None else ["row"]
    found = found.select(*own, _match(right).alias("match"), "score", "rank")
    if left.rows is None or right.rows is None:
        parts: Iterable[pa.Table] = fetching.batches(found)
    else:
        with spark.our_errors():  # Only numbers come back.
            parts = [spark.collect(found)]
    if left.rows is not None:
        parts = [pa.concat_tables(parts).sort_by([("row", "ascending"), ("rank", "ascending")])]
    unmatched = matched = 0
    for part in parts:
        unmatched += part["rank"].null_count
        matched += part["rank"].to_pylist().count(1)
        yield from beside_their_rows(part, left.rows, right.rows)
    if unmatched:
        rows = matched + unmatched
        warn(f"{unmatched:,} of {rows:,} row(s) have no match. Look for empty cells or damaged images.")


def _match(right: _Side) -> Column:
    if right.rows is not None:
        return col("match.row")
    fields = (col(quoted("match", name)).alias(name) for name in right.names)
    return spark.functions.when(col("match").isNotNull(), spark.functions.struct(*fields))


def _prepared(
    side: Searched, named: Named, added: Sequence[str], reads_text: bool, keeps_input: bool
) -> _Side:
    kind = side.kind_of(column := side.column(named[0]))
    text = named[1] and side.column(named[1])
    if reads_text and not text and kind != "text":
        raise PlanError(
            f"--hybrid and --rerank read texts, and the column {column!r} of {side.name} holds {kind}s. "
            "Name the columns of texts with --text."
        )
    drops = kind == "vector" and not keeps_input
    if isinstance(side, SearchedTable):
        frame, (column, text) = side.apart_from(added, column, text or column)
        kept = [name for name in frame.columns if not (drops and name == column)]
        return _Side(frame, column, text, kept if kept or added else frame.columns)
    values = {"value": side.compared(column, kind)} | ({"text": side.compared(text, "text")} if text else {})
    rows = side.written(column if drops else None, added)
    return _Side(side.numbered(**values), "value", "text", rows.column_names, rows)
