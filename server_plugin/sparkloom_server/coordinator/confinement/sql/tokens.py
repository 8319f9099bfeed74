"""SQL text as Spark's lexer splits it. What its versions or settings could split otherwise is refused."""

from __future__ import annotations

import re
from collections.abc import Container, Sequence
from dataclasses import dataclass, field

Name = tuple[str, ...]

_TOKEN = re.compile(
    r"""
    (?P<space>[ \t-\r\xa0\u1680\u2000-\u200a\u2028\u202f\u205f\u3000]+
        | --(?:\\\n|[^\r\n])*
        | /\*(?!\+)(?:(?!/\*|\*/).)*\*/)
    | (?P<raw>[Rr]'[^']*' | [Rr]"[^"]*")
    | (?P<string>'(?:[^'\\]|\\.|'')*' | "(?:[^"\\]|\\.|"")*")
    | (?P<quoted>`(?:[^`]|``)*`)
    | (?P<number>(?:\d+\.\d*|\.\d+|\d+)(?:[Ee][+-]?\d+)?(?:[FfDd]|[Bb][Dd])?(?!\w) | \d+[LlSsYy](?!\w))
    | (?P<word>(?!\d+[Ee][+-]\d)\w+)
    | (?P<open>[(\[])
    | (?P<close>[)\]])
    | (?P<symbol>/\*\+ | \*/ | \|[|>] | :: | :(?!//) | /(?!\*) | [-+*%~&|^<>=!?,.;])
    """,
    re.VERBOSE | re.DOTALL | re.ASCII,
)
_MARKER = re.compile(r"\?|:(\w*)", re.ASCII)
_APART = frozenset(" \t\r\n()[],=<>+*|;:")
_CLOSES = {"(": ")", "[": "]"}


class UncheckableError(Exception):
    """Its arguments are those of `Confinement.refusal`."""


@dataclass(slots=True)
class Token:
    # "name", "string", "number", "symbol", or "group" for brackets and all that is in them.
    kind: str
    # A symbol, an opening bracket, or in capitals a name that could be a keyword.
    word: str = ""
    # A string's value. It is None if there are escapes, whose meaning depends on a setting.
    text: str | None = None
    parts: list[str] = field(default_factory=list)
    inner: list[Token] = field(default_factory=list)


END = Token("end")


def tokenize(text: str, *, double_quotes_name: bool = False) -> list[Token]:
    refuse_variables(text)
    groups, place = [Token("group")], 0
    while place < len(text):
        match = _TOKEN.match(text, place)
        if not match or (double_quotes_name and text[place] == '"'):
            raise UncheckableError(
                f"SQL with {text[place : place + 20]!r}",
                "Close its quotes, do not nest comments, and put unusual names in backticks.",
            )
        kind, found, place, tokens = match.lastgroup, match[0], match.end(), groups[-1].inner
        match kind:
            case "word":
                _add_name(tokens, found, found.upper())
            case "quoted":
                _add_name(tokens, found[1:-1].replace("``", "`"), "")
            case "raw":
                tokens.append(Token("string", text=found[2:-1]))
            case "string":
                is_plain = "\\" not in found and found[0] not in found[1:-1]
                tokens.append(Token(kind, text=found[1:-1] if is_plain else None))
            case "number":
                tokens.append(Token(kind, text=found))
            case "symbol":
                tokens.append(Token(kind, found))
            case "open":
                tokens.append(Token("group", found))
                groups.append(tokens[-1])
            case "close" if _CLOSES.get(groups.pop().word) != found:
                raise UncheckableError(f"SQL with a {found!r} that closes nothing")
    if len(groups) > 1:
        raise UncheckableError(f"SQL with a {groups[-1].word!r} that is not closed")
    return groups[0].inner


def _add_name(tokens: list[Token], part: str, word: str) -> None:
    before = at(tokens, len(tokens) - 1).word
    if before == "." and at(tokens, len(tokens) - 2).kind == "name":
        tokens.pop()
        tokens[-1].word = ""
        tokens[-1].parts.append(part)
    else:
        tokens.append(Token("name", "" if before in (".", ":") else word, parts=[part]))


def crowded_markers(text: str, names: Container[str]) -> bool:
    """Whether a `?`, or a `:name` of these, could run into its neighbour once it is replaced."""
    place = 0
    while match := _TOKEN.match(text, place):
        start, place = match.span()
        marker = _MARKER.match(text, start) if match[0] in ("?", ":") else None
        if not marker or (marker[1] and marker[1].lower() not in names):
            continue
        neighbours = text[start - 1 : start] + text[marker.end() : marker.end() + 1]
        if marker[0] == ":" or not _APART.issuperset(neighbours):
            return True
    return False


def refuse_variables(text: str) -> None:
    """Spark fills them in before it parses, from any setting and from its environment."""
    if "${" in text:
        raise UncheckableError("A variable ${...} in SQL or in a name", "Pass the value as a parameter.")


def at(tokens: Sequence[Token], place: int) -> Token:
    return tokens[place] if 0 <= place < len(tokens) else END


def split(tokens: Sequence[Token]) -> list[list[Token]]:
    """At the commas."""
    pieces: list[list[Token]] = [[]] if tokens else []
    for token in tokens:
        if token.word == ",":
            pieces.append([])
        else:
            pieces[-1].append(token)
    return pieces


def words(text: str) -> frozenset[str]:
    return frozenset(text.split())


def name_in(text: str) -> Name:
    """Of a table, a function or a database that is given outside SQL."""
    tokens = tokenize(text)
    if [token.kind for token in tokens] != ["name"]:
        raise UncheckableError(f"The name {text!r}", "Put its unusual parts in backticks.")
    return tuple(tokens[0].parts)


def quoted(name: Name) -> str:
    return ".".join("`" + part.replace("`", "``") + "`" for part in name)
