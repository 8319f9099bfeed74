"""The SQL of --query. Spark runs a command such as DROP as soon as it gets it, so none may reach it."""

from __future__ import annotations

import re

from pyspark.errors import ParseException

from sparkloom.transport.spark import DataFrame, SparkSession
from sparkloom_protos.errors import PlanError
from sparkloom_protos.spark_errors import summary

_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|`[^`]*`"""
_COMMENT = r"--[^\n]*|/\*.*?\*/"
_TOKEN = re.compile(rf"{_COMMENT}|({_QUOTED}|\S)", re.DOTALL)


def query_frame(session: SparkSession, text: str) -> DataFrame:
    """In Spark's grammar, a statement that begins with a parenthesis can only be a query."""
    query = _without_semicolon(text)
    try:
        return session.sql(f"({query}\n)")
    except ParseException as error:
        reason = plain(summary(str(error))).replace(": missing ')'", "")
        if f"(line {query.count(chr(10)) + 2}," in str(error):
            reason = "It ends too early."
        raise PlanError(f"this is not a single query, such as SELECT, so it was not run. {reason}") from None


def _without_semicolon(text: str) -> str:
    """A script's query ends in one, perhaps before a comment."""
    tokens = [token for token in _TOKEN.finditer(text) if token[1]]
    while tokens and tokens[-1][1] == ";":
        text = text[: tokens.pop().start()]
    return text


def plain(problem: str) -> str:
    """Spark's message, without the codes and the advice that are meant for programmers."""
    message = re.sub(r"^(Spark refused the plan: )?\[[A-Z_.\d]+\] ", "", problem)
    return re.split(r" SQLSTATE: | Verify the spelling", message)[0]
