"""Finding the ids, the order and the grades in tables of hits and of judgments."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from itertools import takewhile

from sparkloom.transport.spark import Column, DataFrame, DataType, col, functions
from sparkloom_protos.columns import field_paths, find_field, quoted, type_at
from sparkloom_protos.errors import DataError, PlanError, suggest, to_wire

# A column's name, or its name in the hits and its name in the judgments.
Names = str | tuple[str, str]
Path = tuple[str, ...]

_NUMBERS = ("byte", "short", "integer", "long", "float", "double", "decimal")
_TEXTS = ("string", "varchar", "char")
_GRADES = ("relevance", "rel", "grade", "label", "score")


class Side:
    """The hits or the judgments, with the paths to their two ids."""

    def __init__(self, role: str, frame: DataFrame, query: str, document: str) -> None:
        if frame.isStreaming:
            raise PlanError(f"The {role} are a stream. Write them to a table, and measure that.")
        self.role, self._frame, self._schema = role, frame, frame.schema
        self.paths = list(field_paths(self._schema))
        self.columns = {path[0].casefold(): path for path in self.paths if len(path) == 1}
        # Whether it is what `nearest` gives.
        self.is_search = any(path[0] == "match" for path in self.paths if len(path) > 1)
        self.query = self.find("query", query)
        self.document = self.find("document", f"match.{document}", document)
        if self.query == self.document:
            raise PlanError(
                f"query and document are the same column of the {role}, {query!r}. Name each side's own, as "
                'in document=("id", "docid").'
            )

    def find(self, option: str, *names: str) -> Path:
        """The path of the first of these names that the table has."""
        known = [".".join(path) for path in self.paths]
        for name in names:
            if name.casefold() in map(str.casefold, known):
                return find_field(name, self._schema)
        raise PlanError(
            f"The {self.role} have no column {name!r}, which {option} names. {suggest(name, known)}"
        )

    def column(self, path: Path) -> Column:
        return col(quoted(*path))

    def type(self, path: Path) -> DataType:
        return type_at(self._schema, path)

    def number(self, path: Path) -> Column:
        """As a double, and null for NaN, which Spark would rank above every number."""
        if (kind := self.type(path)).typeName() not in (*_NUMBERS, "boolean", "void"):
            raise DataError(
                f"The column {'.'.join(path)!r} of the {self.role} holds {kind.simpleString()}, not numbers. "
                "Cast it to double."
            )
        return functions.nanvl(self.column(path).cast("double"), functions.lit(None))

    def rows(self) -> DataFrame:
        """Those that name a query and a document. `nearest` keeps a row that it could not search for."""
        rows = self._frame.where(col("match").isNotNull()) if self.is_search else self._frame
        return rows.where(self.column(self.query).isNotNull() & self.column(self.document).isNotNull())


def merit_of(hits: Side) -> Column:
    """A number that is higher for a better hit."""
    if "score" in hits.columns:
        return hits.number(hits.columns["score"])
    if "rank" in hits.columns:
        return -hits.number(hits.columns["rank"])
    raise PlanError("The hits need a column 'score', where higher is better, or 'rank', where lower is.")


def grade_of(judgments: Side, hits: Side, relevance: str | bool | None) -> Column:
    if isinstance(relevance, str):
        return judgments.number(judgments.find("relevance", relevance))
    if relevance is not None and relevance is not False:
        raise PlanError(f"relevance must be the name of a column, or False, not {relevance!r:.80}.")
    name = None if relevance is False else _grade_column(judgments, hits)
    return judgments.number((name,)) if name else functions.lit(1.0)


def _grade_column(judgments: Side, hits: Side) -> str | None:
    """Text counts too, since a CSV file's numbers may have been read as text."""
    kinds = {
        name: judgments.type(path).typeName()
        for name, path in judgments.columns.items()
        if path not in (judgments.query, judgments.document)
    }
    numbers = [name for name, kind in kinds.items() if kind in (*_NUMBERS, "boolean")]
    return guess_grades(
        {name: judgments.columns[name][0] for name in kinds if name in numbers or kinds[name] in _TEXTS},
        searched={path[-1].casefold() for path in hits.paths},
        before_match=list(takewhile("match".__ne__, judgments.columns)) if judgments.is_search else None,
        numbers=numbers,
        doubt=lambda names: (
            f"The judgments may have their grades in {names}. Name that column with relevance=, or pass "
            "relevance=False if every row is a relevant pair."
        ),
    )


def guess_grades(
    columns: Mapping[str, str],
    *,
    searched: set[str],
    before_match: Collection[str] | None,
    numbers: Collection[str] = (),
    doubt: Callable[[str], str],
) -> str | None:
    """The judgments' column of grades, or None if every judged pair is relevant. All names are folded.

    Args:
        columns: Those that could hold grades, each with its own spelling.
        searched: The columns and fields of the hits.
        before_match: If the judgments are hits too, the queries' own columns. Grades come after `match`.
        numbers: Those known to hold numbers. A text that the hits have too is no grade.
        doubt: Words the error if the names do not settle it.
    """
    if "relevance" in columns:
        return columns["relevance"]
    if before_match is None:
        possible = [name for name in columns if name in (*_GRADES, *numbers) or name not in searched]
    else:
        possible = [
            name for name in columns if name not in (*searched.intersection(before_match), "score", "rank")
        ]
    usual = [name for name in possible if name in _GRADES]
    # Beside a rank, a score is more likely a search's than a grade.
    if len(usual) == 1 and not (usual == ["score"] and "rank" in columns):
        return columns[usual[0]]
    if possible:
        raise PlanError(doubt(" or ".join(repr(columns[name]) for name in usual or possible)))
    return None


def comparable_ids(hits: Side, judgments: Side) -> tuple[list[Column], list[Column]]:
    """The columns `query` and `document` of each side, in types that both sides share."""
    sides, ids = (hits, judgments), (list[Column](), list[Column]())
    for option in ("query", "document"):
        paths = [getattr(side, option) for side in sides]
        kinds = [side.type(path) for side, path in zip(sides, paths, strict=True)]
        for own, side, path in zip(ids, sides, paths, strict=True):
            own.append(_comparable(side.column(path), option, *kinds).alias(option))
    return ids


def _comparable(ids: Column, option: str, in_hits: DataType, in_judgments: DataType) -> Column:
    if in_hits.simpleString() == in_judgments.simpleString():
        return ids
    names = {in_hits.typeName(), in_judgments.typeName()}
    if "void" in names or names <= set(_TEXTS):
        return ids.cast("string")
    unlike = (
        f"The {option} ids are of the type {in_hits.simpleString()} in the hits, and "
        f"{in_judgments.simpleString()} in the judgments."
    )
    if not names <= {*_NUMBERS, *_TEXTS}:
        raise DataError(f"{unlike} Cast them to one type.")
    # So that 7, 7.0 and "007" are one id. Through text, since Spark would compare large ids as doubles.
    number = ids.cast("string").try_cast("decimal(38, 10)")
    refusal = to_wire(DataError(f"{unlike} Some are no numbers. Check the columns, or cast both to string."))
    return functions.when(number.isNull() & ids.isNotNull(), functions.raise_error(refusal)).otherwise(number)
