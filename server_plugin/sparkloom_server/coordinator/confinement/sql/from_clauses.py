"""Finding where a FROM clause or a join may name a table.

Spark reserves almost no keyword: in `FROM a where, b`, `where` is an alias and `b` a table. So an automaton
follows every reading of one level of brackets at once. It accepts all that Spark's grammar does, and more.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cache

from sparkloom_server.coordinator.confinement.sql.tokens import Token, at, words

_JOINS = "ANTI ASOF CROSS FULL INNER LEFT NATURAL OUTER RIGHT SEMI"
_UNITS = "NANOSECOND MICROSECOND MILLISECOND SECOND MINUTE HOUR DAY WEEK MONTH YEAR "
# From each state, the words and the kinds of token that lead to each other state.
_STEPS = {
    "relation": {"relation": "LATERAL STREAM", "operand": "VALUES", "source": "name ("},
    "source": {
        "source": "( AS BERNOULLI CHANGES EXCLUDE EXCLUSIVE FOR FROM INCLUDE INCLUSIVE NULLS ORDINALITY "
        "REPEATABLE SYSTEM SYSTEM_TIME SYSTEM_VERSION TABLESAMPLE TIMESTAMP TO VERSION WITH",
        "operand": "OF SYSTEM_TIME SYSTEM_VERSION TIMESTAMP VERSION WATERMARK",
        "by": "IDENTIFIED",
        "alias": "name",
    },
    "alias": {
        "alias": f"( APPROX EXACT {_JOINS}",
        "source": "DELAY MATCH_CONDITION PIVOT UNPIVOT USING",
        "operand": "ON",
        "by": "BIN NEAREST",
        "relation": ",",
    },
    "by": {"by": "number", "after by": "BY"},
    "after by": {"operand": "DISTANCE SIMILARITY", "source": "name ("},
    "operand": {
        "operand": "symbol CASE DISTINCT FROM INTERVAL NOT WHEN",
        "value": "name string number group * ?",
    },
    "value": {
        # A name with dots may start with a keyword, as in `END.field`.
        "value": "string number group dotted ? ! END EXCEPT FILTER IGNORE LOCAL NOT NULLS RESPECT TIME TO "
        f"WITH WITHOUT ZONE {_UNITS} {_UNITS.replace(' ', 'S ')}",
        "operand": "symbol , AND BETWEEN COLLATE DIV ELSE ESCAPE ILIKE IN IS LIKE OR OVER REGEXP "
        "RLIKE THEN WHEN",
        "quantifier": "ILIKE LIKE",
        "within": "WITHIN",
        "cast": "::",
    },
    "quantifier": {"operand": "ALL ANY SOME"},
    "within": {"operand": "GROUP"},
    "cast": {"type": "ARRAY MAP STRUCT"},
    "type": {"type": "name string number group symbol ,", "value": ">"},
}
_LABELS = {state: {to: words(text) for to, text in steps.items()} for state, steps in _STEPS.items()}
_KNOWN = frozenset(label for steps in _LABELS.values() for labels in steps.values() for label in labels)
# What may follow the first of these may follow the second.
_ALSO = (("value", "source"), ("source", "alias"))
_BEFORE_OPERAND = words("ALL AND COLLATE DISTINCT DIV FROM ILIKE LIKE NOT OR OVER REGEXP RLIKE SELECT")
_NOWHERE: frozenset[str] = frozenset()


def after_keywords(tokens: Sequence[Token], *, is_query: bool) -> Iterator[int]:
    """The places at which a relation may start. Outside a query, FROM is as in `trim(a FROM b)`."""
    states = _NOWHERE
    for place, token in enumerate(tokens):
        if states:
            if "relation" in states:
                yield place
            states = _step(states, token)
        if token.word == "JOIN" or (token.word == "FROM" and is_query and not _compares(tokens, place)):
            states |= {"relation"}


def in_brackets(tokens: Sequence[Token]) -> list[int]:
    """As for `FROM (a JOIN b)`, up to the first join. There are none if the tokens are something else."""
    states = words("relation")
    places: list[int] = []
    for place, token in enumerate(tokens):
        if "relation" in states:
            places.append(place)
        if token.word == "JOIN" and "alias" in states:
            return places
        states = _step(states, token) - ({"relation"} if token.word == "," else _NOWHERE)
    return places if "alias" in states else []


def _step(states: frozenset[str], token: Token) -> frozenset[str]:
    kind = "dotted" if len(token.parts) > 1 else "" if token.word in (",", "|>") else token.kind
    return _next_states(states, kind, token.word if token.word in _KNOWN else "")


@cache
def _next_states(states: frozenset[str], kind: str, word: str) -> frozenset[str]:
    labels = {kind, word, "name"} if kind == "dotted" else {kind, word}
    reached = {to for state in states for to, wanted in _LABELS[state].items() if labels & wanted}
    for state, implied in _ALSO:
        if state in reached:
            reached.add(implied)
    return frozenset(reached)


def _compares(tokens: Sequence[Token], place: int) -> bool:
    """Whether this FROM is surely in IS DISTINCT FROM. In `SELECT is distinct FROM t` it is not."""
    operand, first, second = (at(tokens, place - back) for back in (3, 2, 1))
    if second.word != "DISTINCT":
        return False
    if first.word in ("NOT", "!"):
        return operand.word == "IS" and _ends_value(at(tokens, place - 4))
    return first.word == "IS" and _ends_value(operand)


def _ends_value(token: Token) -> bool:
    return token.word == "?" or (token.kind not in ("symbol", "end") and token.word not in _BEFORE_OPERAND)
