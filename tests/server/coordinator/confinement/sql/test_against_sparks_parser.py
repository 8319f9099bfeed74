"""Spark's own lexer and parser are the reference for how a gateway reads SQL."""

import random
import re
from contextlib import suppress

import pytest
from py4j.java_gateway import GatewayParameters, JavaGateway, launch_gateway

from sparkloom_server.coordinator.confinement.sql.queries import uses_of
from sparkloom_server.coordinator.confinement.sql.tokens import UncheckableError, tokenize
from tests.servers import QUICK_JVM, spark_home

pytestmark = pytest.mark.slow

PIECES = [
    *"'\"`\\\n\r rRe1.d-+*/:|x",
    "/*",
    "*/",
    "--",
    "''",
    "/*+",
    "\xa0",
    "\u017f",
    "1e+1",
    "a",
    "$$",
    "://",
]
KEYWORDS = (
    "select from where group by order is distinct not join table with values on lateral end over t t t t"
)
GRAMMAR = {
    "QUERY": ["select VALUE ALIAS from SOURCES TAIL", "from SOURCES select VALUE , VALUE", "table NAME"],
    "SOURCES": ["SOURCE", "SOURCE , SOURCE", "SOURCE left join SOURCE on VALUE , SOURCE"],
    "SOURCE": [
        *["NAME ALIAS"] * 4,
        "NAME . NAME ALIAS",
        "( QUERY ) ALIAS",
        "( NAME ALIAS join NAME )",
        "values VALUE ALIAS",
        "NAME timestamp as of VALUE ALIAS",
        "NAME tablesample ( 1 rows ) ALIAS",
    ],
    "VALUE": [
        *["NAME", "1"] * 3,
        "VALUE and VALUE",
        "VALUE is distinct from VALUE",
        "VALUE ! like VALUE",
        "NAME :: map < int , int >",
        "NAME ( VALUE ) over NAME",
        "case when VALUE then 1 end . NAME",
        "interval 1 day 2 hours",
        "( QUERY )",
    ],
    "TAIL": ["", "", "where VALUE", "group by VALUE , VALUE", "union QUERY"],
    "ALIAS": ["", "NAME", "as NAME ( NAME )"],
    "NAME": KEYWORDS.split(),
}


@pytest.fixture(scope="module")
def spark():
    """Functions from a text to Spark's lexer and to its parser."""
    jars = spark_home() / "jars"
    port, token, process = launch_gateway(
        jarpath=str(next(jars.glob("py4j-*.jar"))),
        classpath=f"{jars}/*",
        javaopts=QUICK_JVM,
        die_on_exit=True,
        enable_auth=True,
        return_proc=True,
    )
    gateway = JavaGateway(gateway_parameters=GatewayParameters(port=port, auth_token=token))
    antlr, package = gateway.jvm.org.antlr.v4.runtime, gateway.jvm.org.apache.spark.sql.catalyst.parser
    stream_of, in_capitals = antlr.CharStreams.fromString, package.UpperCaseCharStream
    Lexer, Parser, Tokens = package.SqlBaseLexer, package.SqlBaseParser, antlr.CommonTokenStream
    yield (lambda text: Lexer(in_capitals(stream_of(text)))), (lambda lexer: Parser(Tokens(lexer)))
    gateway.shutdown()
    process.kill()
    process.wait()


def test_what_is_code_to_spark_is_code_to_the_gateway(spark):
    """A `?` may be inside a string, a name or a comment, and so may a word."""
    lexer_of, _ = spark
    choose, compared = random.Random(0), 0
    while compared < 1500:
        text = "".join(choose.choices([*PIECES, " ? ", " ? ", "from "], k=choose.randint(3, 12)))
        try:
            ours = [token.parts[-1] if token.parts else token.word for token in tokenize(text)]
        except UncheckableError:
            continue
        theirs = re.findall(r"='(\?|from)',<\d+>,\d", lexer_of(text).getAllTokens().toString())
        assert [each for each in ours if each in ("?", "from")] == theirs, text
        compared += 1


def sentence(choose, symbol):
    if symbol not in GRAMMAR:
        return [symbol]
    return [word for each in choose.choice(GRAMMAR[symbol]).split() for word in sentence(choose, each)]


def test_every_table_that_spark_sees_is_found(spark):
    lexer_of, parser_of = spark
    choose, compared = random.Random(0), 0
    while compared < 250:
        words = sentence(choose, "QUERY")
        text = " ".join(f"t{place}" if word == "t" else word for place, word in enumerate(words))
        if len(words) > 22:
            continue
        parser = parser_of(lexer_of(text))
        parser.removeErrorListeners()
        tree = parser.singleStatement().toStringTree(parser)
        if parser.getNumberOfSyntaxErrors():
            continue
        # Of each name, the first part.
        theirs = set(re.findall(r"\(identifierReference (?:\(\w+ )+(\w+)", tree))
        with suppress(UncheckableError):
            assert theirs <= {name[0] for name in uses_of(tokenize(text), is_query=True).tables}, text
            compared += bool(theirs)


@pytest.mark.parametrize(
    ("query", "tables"),
    [
        ("SELECT a, b FROM t x, u y WHERE x.from = y.join GROUP BY (a), left(b, 1), c ORDER BY 1, d", "t u"),
        (
            "SELECT a FROM t JOIN (SELECT b, c FROM u) v ON a IS NOT NULL UNION ALL SELECT d, e FROM w",
            "t u w",
        ),
        ("SELECT trim(BOTH 'x' FROM a), substring(b FROM c), a IS NOT DISTINCT FROM d FROM t", "t"),
        ("SELECT * FROM VALUES (1, DATE '2020'), (NULL, CAST(1 AS DATE)) AS v(a, b) ORDER BY a, b", ""),
        ("WITH c AS (TABLE t), d (x) AS (SELECT * FROM c) SELECT * FROM (SELECT * FROM c), d", "t"),
        ("FROM t |> JOIN u ON a = b |> SELECT c, d |> ORDER BY c, d", "t u"),
    ],
)
def test_nothing_else_is_looked_up_in_a_usual_query(query, tables):
    assert sorted(uses_of(tokenize(query), is_query=True).tables) == [(name,) for name in tables.split()]
