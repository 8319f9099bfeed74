"""Facts about the Spark that runs, each asked of it once."""

from __future__ import annotations

from functools import cached_property
from typing import Any

from pyspark.errors import PySparkException

from sparkloom_server.coordinator.spark import plans
from sparkloom_server.coordinator.spark.sessions import Sessions, explain
from sparkloom_server.tokens import OWN_USER


class Installed:
    def __init__(self, sessions: Sessions, version: str) -> None:
        self._sessions = sessions
        self.version = version

    @cached_property
    def functions(self) -> frozenset[str]:
        """The built-in ones, table functions too."""
        return frozenset(row["function"].lower() for row in self._rows("SHOW SYSTEM FUNCTIONS"))

    @cached_property
    def default_source(self) -> str:
        return self._rows("SET spark.sql.sources.default")[0]["value"]

    @cached_property
    def default_file_system(self) -> str:
        """Where a path without a scheme leads. SET alone also reads Hadoop's settings."""
        return self._rows("SET fs.defaultFS")[0]["value"]

    def _rows(self, query: str) -> list[dict[str, Any]]:
        self._sessions.check(OWN_USER)
        try:
            with self._sessions.for_jobs(OWN_USER) as session:
                return plans.collect(session.sql(query))
        except PySparkException as error:
            raise explain(error) from None
