"""What a query or an expression may use: functions, tables and options. It errs towards finding too much."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Sequence
from dataclasses import dataclass, field

from sparkloom_server.coordinator.confinement.rules import Argument
from sparkloom_server.coordinator.confinement.sql import from_clauses
from sparkloom_server.coordinator.confinement.sql.tokens import (
    Name,
    Token,
    UncheckableError,
    at,
    split,
    words,
)

QUERY_STARTS = frozenset({"SELECT", "FROM", "WITH", "TABLE", "VALUES", "("})
# Where one of these could name a table, it almost never does.
KEYWORDS = QUERY_STARTS | words("LATERAL STREAM NULL TRUE FALSE CURRENT_DATE CURRENT_TIMESTAMP CURRENT_USER")
_AFTER_TABLE = frozenset({",", "|>", "|"})
_BEFORE_BRACKETS = QUERY_STARTS | words(
    "ALL AS BY CUBE DISTINCT ELSE EXCEPT HAVING INTERSECT JOIN LATERAL ON OVER PIVOT ROLLUP SETS TABLESAMPLE "
    "THEN TRY_CAST UNION UNPIVOT USING VARCHAR WHERE"
)
_DEEPEST = 200


@dataclass
class Uses:
    # Every word before a bracket, and those names among them that can be a function's.
    calls: list[tuple[str, list[Argument]]] = field(default_factory=list)
    functions: set[Name] = field(default_factory=set)
    options: list[dict[str, str]] = field(default_factory=list)
    # With whether it surely means a table, and so must exist.
    tables: dict[Name, bool] = field(default_factory=dict)


@dataclass(frozen=True)
class _Level:
    tokens: Sequence[Token]
    is_query: bool
    is_relation: bool = False
    # By their lower case, the names that WITH has given, and how many expressions each is inside.
    named: ChainMap[str, tuple[str, int]] = field(default_factory=ChainMap)
    expressions: int = 0
    depth: int = 0


def uses_of(tokens: Sequence[Token], *, is_query: bool) -> Uses:
    uses = Uses()
    _scan(_Level(tokens, is_query), uses)
    return uses


def common_tables(tokens: Sequence[Token]) -> tuple[dict[int, str], int]:
    """The name for each place where a leading WITH has a query, and the place after the last."""
    names: dict[int, str] = {}
    place = 0
    if at(tokens, 0).word != "WITH":
        return {}, 0
    if at(tokens, 1).word == "RECURSIVE" and at(tokens, 2).kind == "name":
        place = 1
    while not names or at(tokens, place).word == ",":
        name, place = at(tokens, place + 1), place + 2
        follow = [token.word for token in tokens[place : place + 3]]
        length = 3 if follow == ["(", "AS", "("] else 2 if follow[:2] == ["AS", "("] else 0
        if len(name.parts) != 1 or not length:
            return {}, 0
        place += length
        names[place - 1] = name.parts[0]
    return names, place


def _scan(level: _Level, uses: Uses) -> None:
    if level.depth > _DEEPEST:
        raise UncheckableError(f"SQL with over {_DEEPEST} levels of brackets")
    tokens = level.tokens
    starts = set(from_clauses.after_keywords(tokens, is_query=level.is_query))
    if level.is_relation:
        starts.update(from_clauses.in_brackets(tokens))
    definitions, body = common_tables(tokens)
    if level.depth and at(tokens, body).word not in QUERY_STARTS:
        definitions = {}
    named = level.named.new_child() if definitions else level.named
    for place, token in enumerate(tokens):
        before, after = at(tokens, place - 1).word, at(tokens, place + 1)
        if token.kind == "name":
            _look_at_name(token, after, uses)
            if after.word == "(" and before not in ("AS", "(") and token.word not in _BEFORE_BRACKETS:
                uses.functions.add(tuple(token.parts))
            if before == "TABLE" or (place in starts and _may_follow_table(after)):
                _note_table(token, named, level.expressions, uses)
        elif token.kind == "group":
            is_relation = place in starts or before == "TABLE"
            if place in definitions and tokens[1].word == "RECURSIVE":
                named[definitions[place].lower()] = "", -1
            inside = level.expressions + (place not in starts and place not in definitions)
            is_query = at(token.inner, 0).word in QUERY_STARTS
            _scan(_Level(token.inner, is_query, is_relation, named, inside, level.depth + 1), uses)
            if place in definitions:
                named[definitions[place].lower()] = definitions[place], level.expressions


def _may_follow_table(token: Token) -> bool:
    return token.kind in ("name", "end") or token.word in _AFTER_TABLE


def _note_table(token: Token, named: ChainMap[str, tuple[str, int]], expressions: int, uses: Uses) -> None:
    name, is_sure = tuple(token.parts), token.word not in KEYWORDS
    if len(name) == 1:
        # Spark overlooks WITH in some expressions, such as a named window's, and may be minding case.
        if named.get(name[0].lower()) == (name[0], expressions):
            return
        is_sure = is_sure and name[0].lower() not in named
    uses.tables[name] = is_sure or uses.tables.get(name, False)


def _look_at_name(token: Token, after: Token, uses: Uses) -> None:
    if token.word == "USING" and after.word != "(":
        raise UncheckableError("Running a script with USING")
    if token.word == "INSERT" and after.word in ("INTO", "OVERWRITE", "WITH"):
        raise UncheckableError("INSERT after FROM", "Start the statement with INSERT.")
    if after.word != "(":
        return
    if token.parts[-1].upper() == "IDENTIFIER":
        raise UncheckableError("IDENTIFIER()", "Write the name itself.")
    if token.word == "WITH":
        uses.options.append(properties(after))
    else:
        uses.calls.append((token.parts[-1], [_argument(each) for each in split(after.inner)]))


def _argument(tokens: Sequence[Token]) -> Argument:
    first = at(tokens, 0)
    if len(tokens) == 1 and first.kind == "string":
        return first.text
    if len(tokens) != 2 or tokens[1].word != "(":
        return None
    if first.word in ("SCHEMA_OF_CSV", "SCHEMA_OF_JSON", "SCHEMA_OF_XML"):
        return ""
    pieces = split(tokens[1].inner) if first.word == "MAP" else [[]]
    if len(pieces) % 2 or any([token.kind for token in piece] != ["string"] for piece in pieces):
        return None
    return _options([(key[0], value[0]) for key, value in zip(pieces[::2], pieces[1::2], strict=True)])


def properties(group: Token) -> dict[str, str]:
    """Of OPTIONS (key 'value', ...) and its like."""
    pairs = [[token for token in piece if token.word != "="] for piece in split(group.inner)]
    if group.word == "(" and all(len(pair) == 2 and _is_property(*pair) for pair in pairs):
        options = _options([(key, value) for key, value in pairs])
        if options is not None:
            return options
    raise UncheckableError("An option that is computed or repeated", "Write each as key = 'value'.")


def _is_property(key: Token, value: Token) -> bool:
    is_key = key.kind == "string" or (key.kind == "name" and bool(key.word or key.parts[1:]))
    return is_key and (value.kind in ("string", "number") or value.word in ("TRUE", "FALSE"))


def _options(pairs: Sequence[tuple[Token, Token]]) -> dict[str, str] | None:
    options = {_value(key): _value(value) for key, value in pairs}
    return options if len(options) == len(pairs) else None


def _value(token: Token) -> str:
    """A string with escapes counts as one backslash, which is no key, path, list of paths or codec."""
    return ".".join(token.parts) if token.parts else "\\" if token.text is None else token.text
