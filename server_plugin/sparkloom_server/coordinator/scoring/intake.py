"""Checking a scoring job's output, reserving it, and copying the rows that are to be scored."""

from __future__ import annotations

from dataclasses import dataclass

import pyarrow as pa
from msgspec.structs import replace
from pyspark.sql.connect.dataframe import DataFrame

from sparkloom_server.coordinator.ingest.snapshots import copy_every_row
from sparkloom_server.coordinator.jobs.kind import Services, Submission
from sparkloom_server.coordinator.scoring.failures import failed_rows
from sparkloom_server.coordinator.scoring.files import EarlierFiles, frame_of, keys_and_errors, types_of
from sparkloom_server.coordinator.scoring.inputs import refuse_input_in, refuse_unknown_input
from sparkloom_server.coordinator.scoring.keys import spark_columns
from sparkloom_server.coordinator.scoring.new_rows import copy_new_rows
from sparkloom_server.coordinator.scoring.output import Output
from sparkloom_server.coordinator.scoring.table import opened_table
from sparkloom_server.coordinator.tenancy.job_parts import Scoring
from sparkloom_server.coordinator.tenancy.job_records import last_scorings
from sparkloom_server.coordinator.tenancy.roots import Roots
from sparkloom_server.store.store import Store
from sparkloom_server.store.tables import StoredTable


@dataclass(frozen=True)
class Intake:
    """The job is announced before the output's keys are read, since that keeps other jobs from adding any."""

    services: Services
    submission: Submission
    part: Scoring
    # The key's columns, and then the model's inputs, in the caller's session.
    frame: DataFrame
    # The snapshot's.
    folder: str

    def for_folder(self, source: DataFrame, schema: pa.Schema) -> tuple[Scoring, StoredTable]:
        part, output = self.part, Output(Store(self.part.uri), self.part.to, self.part.id)
        output.require_folder()
        if part.incremental:
            return self._for_adding_to(output)
        if not part.overwrite:
            output.require_empty()
        elif output.holds_others():
            refuse_input_in(output, source)
        self._announce_with(output)
        table = copy_every_row(self.services.launcher.environment, self.folder, self.frame, schema)
        if part.overwrite and not table.rows:
            refuse_unknown_input(output, "the files of a query without rows")
        return part, table

    def for_table(self) -> tuple[Scoring, StoredTable]:
        part, session = self.part, self.frame.sparkSession
        columns = spark_columns(part.arrow_schema)
        with opened_table(self.services, self.submission.caller, part.to) as table:
            table.require_same_catalog(session)
            if existed := table.exists():
                table.require_fit(columns, overwrite=part.overwrite)
            self.submission.announce(part)
            if existed and not (part.incremental or part.overwrite):
                table.require_empty()
            # Asked again, since another job may have made and filled it before this one was announced.
            copied = self._copy_new([table.rows_in(session)] if part.incremental and table.exists() else [])
            if not existed:
                table.create(columns)
                table.require_fit(columns, overwrite=part.overwrite)
        return copied

    def _for_adding_to(self, output: Output) -> tuple[Scoring, StoredTable]:
        schema, slots = self.part.arrow_schema, self.services.cluster.slots
        earlier = EarlierFiles(output, schema)
        roots = Roots(self.services.config.for_tenant(self.submission.access.tenant))
        # One of them may be a link.
        for name in output.store.list("") if output.store.is_local else ():
            roots.writable_uri(output.store.within(name).uri)
        # First, so that a refusal takes the folder from nobody.
        earlier.look()
        self._announce_with(output)
        try:
            output.claim()
            earlier.look()
            known = frame_of(
                self.frame.sparkSession, output.store, earlier.names, keys_and_errors(schema), slots
            )
            part, table = self._copy_new([known] if earlier.names else [])
        except BaseException:
            output.give_up_claim()
            raise
        return replace(part, with_failures=earlier.with_failures), table

    def _announce_with(self, output: Output) -> None:
        with self.services.outputs.claiming_for_job(self.submission.access.tenant, output.store.uri):
            self.submission.announce(self.part)

    def _copy_new(self, earlier: list[DataFrame]) -> tuple[Scoring, StoredTable]:
        part, namespace = self.part, self.submission.access.namespace
        session, schema = self.frame.sparkSession, part.arrow_schema
        # Without the output, or with another, its last jobs say nothing of this one's rows.
        for last in last_scorings(namespace.jobs.readable()).get(part.place, ()) if earlier else ():
            if last.failures and last.schema and types_of(last.arrow_schema) == types_of(schema):
                earlier.append(failed_rows(session, namespace.store, last, keys_and_errors(schema)))
        environment = self.services.launcher.environment
        table, counts = copy_new_rows(environment, self.folder, self.frame, part.key, earlier)
        return replace(part, counts={**counts, "failed_again_rows": 0}), table
