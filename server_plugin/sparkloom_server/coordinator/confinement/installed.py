"""Facts about the Spark that runs, each asked of it once."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, lru_cache
from typing import Any

from pyspark.errors import AnalysisException, PySparkException
from pyspark.sql.connect import proto
from pyspark.sql.connect.session import SparkSession

from sparkloom_server.coordinator.spark import plans
from sparkloom_server.coordinator.spark.sessions import Sessions, explain
from sparkloom_server.tokens import OWN_USER


class Installed:
    def __init__(self, sessions: Sessions, version: str) -> None:
        self._sessions = sessions
        self.version = version
        self.has_internal_function = lru_cache(maxsize=4096)(self._has_internal_function)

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

    @cached_property
    def has_default_checkpoints(self) -> bool:
        return self._rows("SET spark.sql.streaming.checkpointLocation")[0]["value"] != "<undefined>"

    def _has_internal_function(self, name: str) -> bool:
        """Spark lists them nowhere, so one is called without arguments, and only analysed."""
        call = {"unresolved_function": {"function_name": name, "is_internal": True}}
        plan = proto.Plan(root={"project": {"expressions": [call]}})
        with self._session() as session:
            try:
                session.client.schema(plan)
            except AnalysisException as error:
                return error.getCondition() != "UNRESOLVED_ROUTINE"
        return True

    def _rows(self, query: str) -> list[dict[str, Any]]:
        with self._session() as session:
            return plans.collect(session.sql(query))

    @contextmanager
    def _session(self) -> Iterator[SparkSession]:
        self._sessions.check(OWN_USER)
        try:
            with self._sessions.for_jobs(OWN_USER) as session:
                yield session
        except PySparkException as error:
            raise explain(error) from None
