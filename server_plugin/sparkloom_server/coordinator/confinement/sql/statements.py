"""The statements that are allowed, by their first words."""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import partial
from itertools import product

from sparkloom_server.coordinator.confinement.sql import databases, definitions, names
from sparkloom_server.coordinator.confinement.sql.functions import check_function
from sparkloom_server.coordinator.confinement.sql.queries import QUERY_STARTS, common_tables
from sparkloom_server.coordinator.confinement.sql.reading import Reader
from sparkloom_server.coordinator.confinement.sql.tables import Tables
from sparkloom_server.coordinator.confinement.sql.tokens import Token, UncheckableError, at, tokenize

# Spark too reads these from the text, comments and all, and not from the tokens.
_SETTING = re.compile(r"\s*(SET|RESET)\s+(\w+\.[\w.]+)\s*(?:=([^;`]*))?;*", re.IGNORECASE | re.ASCII)
_JOIN = Token("name", "JOIN", parts=["JOIN"])


def check_statement(text: str, tables: Tables, *, has_parameters: bool) -> None:
    tokens = _tokens(text, tables)
    if not has_parameters and (setting := _SETTING.fullmatch(text.rstrip())):
        verb, key, value = setting.groups()
        if value is None and verb.upper() == "SET":
            tables.rules.get_setting(key)
        else:
            names.keep_case_rule(key)
            tables.rules.set_setting(key, value and value.strip())
        return
    while at(tokens, len(tokens) - 1).word == ";":
        tokens.pop()
    reader = Reader(tokens, tables, has_parameters=has_parameters)
    if reader.takes("EXPLAIN"):
        reader.takes("CODEGEN", "COST", "EXTENDED", "FORMATTED")
    _statement(reader)


def check_expression(text: str, tables: Tables) -> None:
    Reader(_tokens(text, tables), tables).rest(is_query=False)


def _tokens(text: str, tables: Tables) -> list[Token]:
    names_too = (
        '"' in text and tables.catalog.fixed_setting("spark.sql.ansi.doubleQuotedIdentifiers") == "true"
    )
    return tokenize(text, double_quotes_name=names_too)


def _statement(reader: Reader) -> None:
    if reader.next.word == "WITH":
        _, length = common_tables(reader.tokens[reader.place :])
        if not length:
            raise UncheckableError("This form of WITH", "Write WITH name AS (...).")
        reader.head, reader.place = reader.tokens[reader.place : reader.place + length], reader.place + length
    if reader.next.word in QUERY_STARTS:
        reader.query()
        return
    # The longest phrase first, so that no keyword is taken for a name.
    for length in range(6, 0, -1):
        phrase = " ".join(token.word or "?" for token in reader.tokens[reader.place : reader.place + length])
        if phrase in _STATEMENTS and reader.takes(phrase):
            _STATEMENTS[phrase](reader)
            return
    reader.place += 1
    raise reader.unknown()


def _insert(reader: Reader) -> None:
    name = reader.name()
    if reader.takes("PARTITION"):
        reader.check([reader.take("group")])
    # So that the names which a WITH gives are known.
    if not reader.takes("BY NAME") and at(reader.tokens, reader.place + 1).word == "WITH":
        reader.check([reader.take("group")])
    reader.rest(is_query=True, writing=True)
    reader.tables.change(name)


def _change(reader: Reader) -> None:
    name = reader.name()
    reader.rest(is_query=False, writing=True)
    reader.tables.change(name)


def _merge(reader: Reader) -> None:
    name = reader.name()
    if not reader.takes("USING"):
        reader.takes("AS")
        reader.name()
        if not reader.takes("USING"):
            raise reader.unknown()
    reader.rest(is_query=False, start=[_JOIN])
    reader.tables.change(name)


def _insert_directory(reader: Reader) -> None:
    path = reader.string()
    if not reader.takes("USING"):
        raise reader.unknown()
    source = names.shown(reader.name())
    reader.query()
    reader.rules.source(source, {"path": path}, writing=True)


def _alter_table(reader: Reader) -> None:
    name = reader.name()
    if not reader.takes("ADD COLUMN", "ADD COLUMNS", "RECOVER PARTITIONS"):
        raise reader.unknown()
    reader.rest(is_query=False)
    reader.tables.change(name)


def _drop_table(reader: Reader) -> None:
    name = reader.name()
    reader.takes("PURGE")
    reader.end()
    reader.tables.drop(name)


def _drop_view(reader: Reader) -> None:
    name = reader.name()
    reader.end()
    reader.tables.drop_view(name)


def _drop_database(reader: Reader) -> None:
    if_exists = reader.takes("IF EXISTS")
    name = reader.name()
    reader.takes("CASCADE", "RESTRICT")
    reader.end()
    databases.drop(reader.tables, name, if_exists=if_exists)


def _use(reader: Reader) -> None:
    name = (reader.string(),) if reader.next.kind == "string" else reader.name()
    reader.end()
    databases.use(reader.tables, name)


def _read_table(reader: Reader) -> None:
    name = reader.name()
    reader.end()
    reader.tables.read(name)


def _describe(reader: Reader) -> None:
    if reader.next.word in QUERY_STARTS:
        reader.query()
        return
    name = reader.name()
    # What starts as `DESCRIBE TABLE t` can go on as a query.
    reader.rest(is_query=True)
    reader.tables.read(name)


def _describe_database(reader: Reader) -> None:
    name = reader.name()
    reader.end()
    databases.read(reader.tables, name)


def _describe_function(reader: Reader) -> None:
    rest = reader.tokens[reader.place :]
    if not all(token.kind == "symbol" for token in rest):
        name = reader.take("name").parts if reader.next.kind == "name" else reader.string().split(".")
        reader.end()
        check_function(reader.tables, tuple(name))


def _show_names(reader: Reader) -> None:
    if reader.takes("FROM", "IN"):
        names.of_database(reader.tables.catalog, reader.name())
    reader.takes("LIKE")
    if reader.next.kind in ("string", "name"):
        reader.place += 1
    reader.end()


def _set_time_zone(reader: Reader) -> None:
    reader.rules.set_setting("spark.sql.session.timeZone", "" if reader.takes("LOCAL") else reader.string())
    reader.end()


def _refuse(error: Callable[[], UncheckableError], _: Reader) -> None:
    raise error()


_DATABASE, _DESCRIBE = "DATABASE|SCHEMA|NAMESPACE", "DESC|DESCRIBE"
_LASTING_VIEW = partial(UncheckableError, "A lasting view", "Use a temporary view, or a table.")
# Words with | between them are choices, an empty one too, and _ joins the words of one choice.
_FORMS: dict[str, Callable[[Reader], None]] = {
    "INSERT INTO|OVERWRITE TABLE|": _insert,
    "INSERT OVERWRITE DIRECTORY": _insert_directory,
    "DELETE_FROM|UPDATE|TRUNCATE_TABLE|ANALYZE_TABLE|REPAIR_TABLE|MSCK_REPAIR_TABLE": _change,
    "MERGE WITH_SCHEMA_EVOLUTION| INTO": _merge,
    "CREATE|CREATE_EXTERNAL|CREATE_OR_REPLACE|REPLACE TABLE": definitions.create_table,
    "CREATE OR_REPLACE| TEMP|TEMPORARY VIEW": definitions.create_view,
    "CREATE OR_REPLACE| GLOBAL": partial(_refuse, names.global_views),
    "CREATE OR_REPLACE| VIEW": partial(_refuse, _LASTING_VIEW),
    f"CREATE {_DATABASE}": definitions.create_database,
    "ALTER TABLE": _alter_table,
    "DROP TABLE IF_EXISTS|": _drop_table,
    "DROP VIEW IF_EXISTS|": _drop_view,
    f"DROP {_DATABASE}": _drop_database,
    f"USE {_DATABASE}|": _use,
    "SET CATALOG": _use,
    "SET TIME ZONE": _set_time_zone,
    "CACHE LAZY| TABLE": definitions.cache_table,
    "UNCACHE TABLE IF_EXISTS|": definitions.cache_table,
    "REFRESH_TABLE|SHOW_CREATE_TABLE|SHOW_COLUMNS_IN|SHOW_COLUMNS_FROM": _read_table,
    "SHOW PARTITIONS|TBLPROPERTIES": _describe,
    f"{_DESCRIBE} TABLE| EXTENDED|FORMATTED|": _describe,
    f"{_DESCRIBE} QUERY": Reader.query,
    f"{_DESCRIBE} {_DATABASE} EXTENDED|": _describe_database,
    f"{_DESCRIBE} FUNCTION EXTENDED|": _describe_function,
    "SHOW CATALOGS|COLLATIONS|DATABASES|NAMESPACES|SCHEMAS|TABLES|VIEWS": _show_names,
    "SHOW ALL|SYSTEM|USER| FUNCTIONS": _show_names,
    f"SHOW CURRENT {_DATABASE}": Reader.end,
}
_STATEMENTS = {
    " ".join(filter(None, choice)).replace("_", " "): check
    for form, check in _FORMS.items()
    for choice in product(*(words.split("|") for words in form.split()))
}
