"""Asking the upstream's catalog, in the caller's session. No question lists or opens a file."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import ExitStack
from functools import cached_property
from typing import Any
from urllib.parse import unquote
from weakref import WeakKeyDictionary

from pyspark.errors import AnalysisException
from pyspark.sql.connect import proto
from pyspark.sql.connect.session import SparkSession

from sparkloom_server.coordinator.confinement.installed import Installed
from sparkloom_server.coordinator.confinement.rules import Confinement
from sparkloom_server.coordinator.confinement.sql.tokens import Name, quoted
from sparkloom_server.coordinator.spark import plans
from sparkloom_server.coordinator.spark.sessions import Sessions

SESSION_CATALOG = "spark_catalog"
# In JSON, a column's name or a comment cannot pass for the table's location.
Description = dict[str, Any]
_fixed_settings = WeakKeyDictionary[Installed, dict[str, str]]()


class Catalog:
    def __init__(self, rules: Confinement, sessions: Sessions, resources: ExitStack) -> None:
        self._open = lambda: resources.enter_context(sessions.of_caller(rules.caller))
        self._installed = rules.installed
        self._added: dict[str, bool] = {}

    @cached_property
    def _session(self) -> SparkSession:
        return self._open()

    @cached_property
    def current(self) -> Name:
        """The catalog, and then the database if that is Spark's own catalog."""
        # Spark 4.0 fails on SHOW CURRENT NAMESPACE once anything is cached. With VALUES it runs no task.
        [[catalog, database]] = self._rows("SELECT current_catalog(), current_schema() FROM VALUES (1)")
        return (catalog, database.strip("`")) if catalog == SESSION_CATALOG else (catalog,)

    def is_added(self, catalog: str) -> bool:
        if catalog not in self._added:
            could_be = catalog.lower() != SESSION_CATALOG and "." not in catalog
            self._added[catalog] = could_be and bool(self._setting(f"spark.sql.catalog.{catalog}"))
        return self._added[catalog]

    def fixed_setting(self, key: str) -> str:
        """One that no confined tenant can change, in lower case."""
        known = _fixed_settings.setdefault(self._installed, {})
        if key not in known:
            known[key] = self._setting(key).lower()
        return known[key]

    def _setting(self, key: str) -> str:
        request = proto.ConfigRequest.Operation(get_option={"keys": [key]})
        return self._session.client.config(request).pairs[0][1] or ""

    def table(self, name: Name, *, is_likely: bool = True) -> Description | None:
        """Or a view. Of an added catalog's table there is no description."""
        # A failure is slow, and both sides log it.
        if not is_likely and not self._session.catalog.tableExists(quoted(name)):
            return None
        try:
            return self._describe(quoted(name))
        except AnalysisException as error:
            if error.getCondition() == "TABLE_OR_VIEW_NOT_FOUND":
                return None
            if error.getCondition() == "NOT_SUPPORTED_COMMAND_FOR_V2_TABLE":
                return {}
            raise

    def partitions(self, name: Name) -> list[str]:
        return [partition for [partition] in self._rows(f"SHOW PARTITIONS {quoted(name)}")]

    def partition_location(self, name: Name, partition: str) -> str:
        pairs = (map(unquote, each.split("=")) for each in partition.split("/"))
        values = ", ".join(f"{quoted((column,))} = '{''.join(_escaped(value))}'" for column, value in pairs)
        return self._describe(f"{quoted(name)} PARTITION ({values})").get("location", "")

    def database_location(self, name: Name) -> str | None:
        if not self._session.catalog.databaseExists(quoted(name)):
            return None
        return next(
            (value for key, value in self._rows(f"DESCRIBE DATABASE {quoted(name)}") if key == "Location"), ""
        )

    def tables_in(self, database: Name) -> list[Name]:
        rows = self._rows(f"SHOW TABLES IN {quoted(database)}")
        return [(*database, table) for _, table, is_temporary in rows if not is_temporary]

    def functions_in(self, database: Name) -> set[str]:
        """A temporary one is listed too, but without a database."""
        rows = self._rows(f"SHOW USER FUNCTIONS IN {quoted(database)}")
        return {name.rpartition(".")[2].strip("`").lower() for [name] in rows if "." in name}

    def _describe(self, what: str) -> Description:
        [[text]] = self._rows(f"DESCRIBE TABLE EXTENDED {what} AS JSON")
        return json.loads(text)

    def _rows(self, query: str) -> list[list[Any]]:
        return [list(row.values()) for row in plans.quick_query(self._session, query)]


def _escaped(value: str) -> Iterator[str]:
    return (each if each not in "'\\$" else f"\\u{ord(each):04x}" for each in value)
