"""The table that a scoring job fills, through Spark's catalog and with its tenant's rights.

Rows are only ever appended, which every format can do. An append may be cut short, or succeed unheard. So
each one leaves out the keys that the table has by then, and may be repeated.
"""

from __future__ import annotations

import random
import re
import threading
from collections.abc import Iterator
from concurrent.futures import wait
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

from pyspark.errors import AnalysisException, PySparkException
from pyspark.sql.connect import functions
from pyspark.sql.connect.dataframe import DataFrame
from pyspark.sql.connect.session import SparkSession
from pyspark.sql.types import StructType

from sparkloom_protos.columns import quoted
from sparkloom_protos.errors import DataError, PlanError, UnreachableError, from_wire
from sparkloom_protos.spark_errors import summary
from sparkloom_server.coordinator.jobs.kind import Services
from sparkloom_server.coordinator.scoring.keys import require_columns
from sparkloom_server.coordinator.spark import plans
from sparkloom_server.coordinator.spark.background import in_background
from sparkloom_server.coordinator.spark.stages import Interrupted
from sparkloom_server.coordinator.tenancy.identity import Caller

_PART = r"`(?:[^`]|``)+`|\w+"
_OWN_CATALOG, _CATALOGS = "spark_catalog", "spark.sql.catalog."
_VIEW = "sparkloom_scored"
_MOST_BROADCAST = 100_000
_POOL = "spark.scheduler.pool"
_NOT_ANALYSED = "Error occurred during query planning"


def full_name(session: SparkSession, name: str) -> str:
    """What `name` means in this session, so that it means the same in any other."""
    # Spark would put a setting's value in place of ${...}, even in backticks.
    if not re.fullmatch(rf"(?:{_PART})(?:\.(?:{_PART}))*", name := name.strip()) or "${" in name:
        raise PlanError(
            f"to_table must be a table's name, such as support.scored, not {name[:200]!r}. Put a part with "
            "other characters in backticks."
        )
    parts, catalog = _parts(name), session.catalog.currentCatalog()
    if len(parts) == 1:
        parts = [catalog, *_parts(session.catalog.currentDatabase()), *parts]
    elif parts[0].lower() != _OWN_CATALOG and session.conf.get(_CATALOGS + parts[0], None) is None:
        parts = [catalog, *parts]
    return ".".join(part if re.fullmatch(r"[A-Za-z_]\w*", part, re.ASCII) else quoted(part) for part in parts)


def _parts(name: str) -> list[str]:
    return [part[1:-1].replace("``", "`") if part[0] == "`" else part for part in re.findall(_PART, name)]


@contextmanager
def opened_table(services: Services, caller: Caller, name: str) -> Iterator[CatalogTable]:
    with services.launcher.sessions.as_tenant(caller, services.config) as session:
        yield CatalogTable(services, replace(caller, session=session.session_id), session, name)


class CatalogTable:
    def __init__(self, services: Services, caller: Caller, session: SparkSession, name: str) -> None:
        self._services, self._caller, self.session = services, caller, session
        self._shown, self._name = name, quoted(*_parts(name))
        settings = {
            _POOL: f"sparkloom-{caller.user}",
            "spark.sql.variable.substitute": "false",
            "spark.sql.sources.partitionOverwriteMode": "static",
            # Hadoop commits all that lies in an attempt's folder, even what a killed write has left there.
            "mapreduce.job.application.attempt.id": str(random.SystemRandom().randrange(1, 2**31)),
        }
        for setting in settings.items():
            with suppress(AnalysisException):  # A service may forbid it, and then has a format with a log.
                session.conf.set(*setting)

    def require_same_catalog(self, callers: SparkSession) -> None:
        prefix = _CATALOGS + (catalog := _parts(self._name)[0])
        theirs, ours = (
            {key: value for key, value in each.conf.getAll.items() if f"{key}.".startswith(f"{prefix}.")}
            for each in (callers, self.session)
        )
        if theirs != ours:
            raise PlanError(
                f"The catalog {catalog} is set up in your session, which a job outlives. Ask the operator to "
                f"put {prefix} in the server's settings."
            )

    def exists(self) -> bool:
        with suppress(PlanError):  # A gateway's word for a table that is missing.
            self._services.check_sql(self._caller, f"SELECT * FROM {self._name}")
        return self.session.catalog.tableExists(self._name)

    def create(self, columns: StructType) -> None:
        """In the catalog's own default format."""
        statement = f"CREATE TABLE IF NOT EXISTS {self._name} ({_ddl(columns)})"
        self._services.check_sql(self._caller, statement)
        try:
            self.session.sql(statement)
        except PySparkException as error:
            if "LOCATION_ALREADY_EXISTS" not in str(error):
                raise
            folder = re.search(r"location ('.+?')", str(error))
            raise PlanError(
                f"Spark's catalog has no table {self._shown}, but its folder holds files. Without a "
                "metastore, a server forgets its tables when it stops. To go on with these files, run: "
                f"CREATE TABLE {self._shown} USING parquet LOCATION {folder[1] if folder else '...'}"
            ) from None

    def require_fit(self, columns: StructType, *, overwrite: bool) -> None:
        """Its types and the tenant's rights, so that neither is found wrong after the work."""
        found, wanted = (
            {field.name.lower(): field.dataType.simpleString() for field in each}
            for each in (self._schema(), columns)
        )
        listed = ", ".join(map(quoted, wanted if wanted.keys() <= found.keys() else found))
        self._rehearse(f"INSERT INTO {self._name} ({listed}) SELECT {listed} FROM {self._name}")
        require_columns(self._shown, found, wanted, may_have_more=True)
        # They may be someone's data, or the job's own input.
        if overwrite and (others := found.keys() - wanted.keys()):
            raise PlanError(
                f"overwrite would delete the other columns of {self._shown} ({', '.join(sorted(others))}). "
                "Choose another table, or empty this one yourself."
            )

    def _rehearse(self, statement: str) -> None:
        self._services.check_sql(self._caller, statement)
        plan = "\n".join(row["plan"] for row in plans.collect(self.session.sql(f"EXPLAIN {statement}")))
        if _NOT_ANALYSED in plan:
            reason = plan.partition(_NOT_ANALYSED)[2].lstrip(": \n")
            raise from_wire(reason) or PlanError(f"Spark cannot write to {self._shown}: {summary(reason)}")

    def require_empty(self) -> None:
        if plans.collect(self.session.table(self._name).limit(1).select(functions.lit(1))):
            raise PlanError(f"{self._shown} is not empty, and nothing was changed.", remedy="add_or_replace")

    def rows_in(self, callers: SparkSession) -> DataFrame:
        # A session remembers a table's files, and would not see those of the last job.
        callers.catalog.refreshTable(self._name)
        return callers.table(self._name)

    def write(self, rows: DataFrame, count: int, cancelled: threading.Event, *, overwrite: bool) -> None:
        """Returns once the table has each of the `count` keys exactly once."""
        *key, _ = columns = rows.columns
        types = {field.name.lower(): field.dataType for field in self._schema().toNullable()}
        typed = {name: functions.col(quoted(name)).cast(types[name.lower()]) for name in key}
        # For a key's collation, which a file does not keep.
        rows.withColumns(typed).createOrReplaceTempView(_VIEW)
        same = " AND ".join(f"fresh.{quoted(name)} <=> kept.{quoted(name)}" for name in key)
        # Few rows are looked for in one scan of the table, with no shuffle of its keys.
        join = "BROADCAST" if count <= _MOST_BROADCAST else "MERGE"
        matched = f"{self._name} kept LEFT SEMI JOIN {_VIEW} fresh ON {same}"
        written = f"(SELECT /*+ {join}(fresh) */ * FROM {matched}) kept"
        lacking = "" if overwrite else f" LEFT ANTI JOIN {written} ON {same}"
        listed, mode = ", ".join(map(quoted, columns)), "OVERWRITE" if overwrite else "INTO"
        insert = f"INSERT {mode} {self._name} ({listed}) SELECT {listed} FROM {_VIEW} fresh{lacking}"
        self._services.check_sql(self._caller, insert)
        self._run(insert, cancelled)
        found = self._run(f"SELECT count(*) AS n FROM {written}", cancelled)[0]["n"]
        if found < count:
            raise UnreachableError(
                f"{self._shown} has only {found:,} of the {count:,} rows that were written"
            )
        if found > count:
            raise DataError(
                f"Something else wrote to {self._shown} at the same time as this job, and {found - count:,} "
                "key(s) are there twice. Remove the copies, and let only one server write to the table."
            )

    def _schema(self) -> StructType:
        return self.session.table(self._name).schema

    def _run(self, query: str, cancelled: threading.Event) -> list[dict[str, Any]]:
        """A cancelled job waits until Spark has stopped, so that no later job writes beside it."""
        result = in_background(lambda: plans.collect(self.session.sql(query)))
        while wait([result], timeout=1).not_done:
            with suppress(PySparkException):
                if cancelled.is_set():
                    self.session.interruptAll()
                # To Spark, a session whose query is running is idle, and may expire.
                self.session.conf.get(_POOL, "")
        try:
            return result.result()
        except PySparkException as error:
            if cancelled.is_set():
                raise Interrupted from None
            if isinstance(error, AnalysisException) or from_wire(str(error)):
                raise
            raise UnreachableError(f"Spark could not write to {self._shown}: {summary(str(error))}") from None


def _ddl(columns: StructType) -> str:
    return ", ".join(f"{quoted(field.name)} {_type_ddl(field.dataType)}" for field in columns)


def _type_ddl(kind: Any) -> str:
    """simpleString does not quote names, and toDDL keeps NOT NULL, which some formats refuse."""
    if isinstance(kind, StructType):
        return f"STRUCT<{_ddl(kind)}>"
    if hasattr(kind, "elementType"):
        return f"ARRAY<{_type_ddl(kind.elementType)}>"
    if hasattr(kind, "valueType"):
        return f"MAP<{_type_ddl(kind.keyType)}, {_type_ddl(kind.valueType)}>"
    return kind.simpleString()
