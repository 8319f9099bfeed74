"""Taking a statement's tokens from the front, and checking the queries and expressions among them."""

from __future__ import annotations

from collections.abc import Sequence

from sparkloom_server.coordinator.confinement.sql.functions import check_function
from sparkloom_server.coordinator.confinement.sql.queries import QUERY_STARTS, uses_of
from sparkloom_server.coordinator.confinement.sql.tables import Tables
from sparkloom_server.coordinator.confinement.sql.tokens import Name, Token, UncheckableError, at, words

# Where a name is due, Spark may take one of these for more of the statement's own words.
_NO_NAMES = QUERY_STARTS | words(
    "DATABASE DIRECTORY EXTENDED FORMATTED FUNCTION IF LOCAL NAMESPACE PROCEDURE QUERY SCHEMA"
)


class Reader:
    def __init__(self, tokens: Sequence[Token], tables: Tables, *, has_parameters: bool = False) -> None:
        self.tokens, self.place = tokens, 0
        self.tables, self.rules, self.has_parameters = tables, tables.rules, has_parameters
        # What a leading WITH defines.
        self.head: Sequence[Token] = ()

    @property
    def next(self) -> Token:
        return at(self.tokens, self.place)

    def takes(self, *phrases: str) -> bool:
        """Whether one of them comes next. If so, it is passed."""
        for phrase in phrases:
            wanted = phrase.split()
            if [token.word for token in self.tokens[self.place : self.place + len(wanted)]] == wanted:
                self.place += len(wanted)
                return True
        return False

    def take(self, kind: str) -> Token:
        if (token := self.next).kind != kind:
            raise self.unknown()
        self.place += 1
        return token

    def name(self) -> Name:
        if self.next.word in _NO_NAMES:
            raise self.unknown()
        name = tuple(self.take("name").parts)
        if name[-1].upper() == "IDENTIFIER" and self.next.word == "(":
            raise UncheckableError("IDENTIFIER()", "Write the name itself.")
        if self.next.word in ("-", "."):
            raise self.unknown()
        return name

    def string(self) -> str:
        text = self.take("string").text
        if text is None:
            raise UncheckableError("A location or a name with an escape in it", "Write it as r'...'.")
        return text

    def end(self) -> None:
        if self.next.kind != "end":
            raise self.unknown()

    def rest(self, *, is_query: bool, writing: bool = False, start: Sequence[Token] = ()) -> None:
        """Passes all that is left, whatever its form."""
        rest, self.place = self.tokens[self.place :], len(self.tokens)
        self.check([*self.head, *start, *rest], is_query=is_query, writing=writing)

    def query(self) -> None:
        if self.next.word not in QUERY_STARTS:
            raise self.unknown()
        self.rest(is_query=True)

    def check(self, tokens: Sequence[Token], *, is_query: bool = False, writing: bool = False) -> None:
        uses = uses_of(tokens, is_query=is_query)
        for word, arguments in uses.calls:
            self.rules.function(word, arguments)
        for name in uses.functions:
            check_function(self.tables, name)
        for options in uses.options:
            self.rules.options(options, writing)
        for name, is_sure in uses.tables.items():
            self.tables.read(name, is_sure=is_sure)

    def unknown(self) -> UncheckableError:
        seen = self.tokens[: self.place + 1][-8:]
        shown = (token.word or ".".join(token.parts) or "..." for token in seen)
        return UncheckableError(f"SQL of the form {' '.join(shown)}".replace("(", "(...)"))
