"""A function that is kept in a database is a class, or SQL that may read any table."""

from __future__ import annotations

from sparkloom_server.coordinator.confinement import lists
from sparkloom_server.coordinator.confinement.sql.catalog import SESSION_CATALOG
from sparkloom_server.coordinator.confinement.sql.names import shown
from sparkloom_server.coordinator.confinement.sql.tables import Tables
from sparkloom_server.coordinator.confinement.sql.tokens import Name, UncheckableError


def check_function(tables: Tables, name: Name) -> None:
    word, history = name[-1].lower(), tables.history
    if len(name) > 1:
        if shown(name[:-1]).lower() != "system.builtin" and not tables.catalog.is_added(name[0]):
            raise _refusal(name)
    elif not (_is_built_in(tables, word) or word in history.cleared):
        history.bare_functions.add(word)
        for database in {tables.catalog.current, *history.shared_databases}:
            _check_among(tables, {word}, database)
        history.cleared[word] = True


def enter(tables: Tables, database: Name) -> None:
    """It is about to be the session's current one, perhaps before Spark has looked for a function."""
    if tables.history.bare_functions:
        _check_among(tables, tables.history.bare_functions, database)


def _is_built_in(tables: Tables, word: str) -> bool:
    return word in lists.names("functions", "allowed") or word in tables.rules.installed.functions


def _check_among(tables: Tables, words: set[str], database: Name) -> None:
    if database[0] == SESSION_CATALOG and (kept := words & tables.catalog.functions_in(database)):
        raise _refusal((database[1], min(kept)))


def _refusal(name: Name) -> UncheckableError:
    return UncheckableError(f"The function {shown(name)}, which is kept in a database,")
