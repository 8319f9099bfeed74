"""Facts about the Spark that runs. Those that cannot change are asked of it once."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, cached_property, lru_cache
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
        self.setting = cache(self._setting)
        self.has_internal_function = lru_cache(maxsize=4096)(self._has_internal_function)

    @cached_property
    def functions(self) -> frozenset[str]:
        """The built-in ones, table functions too."""
        return frozenset(row["function"].lower() for row in self._rows("SHOW SYSTEM FUNCTIONS"))

    @property
    def default_source(self) -> str:
        return self.setting("spark.sql.sources.default")

    @cached_property
    def default_file_system(self) -> str:
        """Where a path without a scheme leads."""
        return self.setting("fs.defaultFS")

    def set_among(self, keys: Sequence[str]) -> list[str]:
        """Asked each time, since a gateway's upstream may restart with other settings."""
        with self._session() as session:
            found = session.client.config(proto.ConfigRequest.Operation(get_option={"keys": keys}))
        return [key for key, value in found.pairs if value is not None]

    def _setting(self, key: str) -> str:
        """As a new session has it, or "". Only SET also reads Hadoop's settings."""
        return self._rows(f"SET {key}")[0]["value"].replace("<undefined>", "")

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
