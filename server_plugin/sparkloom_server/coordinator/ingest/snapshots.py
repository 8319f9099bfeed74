"""Copying the rows of a plan into the store, so that its job needs neither the client nor its session."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import pyarrow as pa
from pyspark.sql.connect.dataframe import DataFrame
from pyspark.sql.connect.session import SparkSession

from sparkloom_protos.errors import DataError, PlanError
from sparkloom_protos.rules import shuffles
from sparkloom_protos.v1.training_pb2 import Table, Train
from sparkloom_server.config import Config
from sparkloom_server.coordinator.ingest import frames, hub_datasets, row_order, small_tables
from sparkloom_server.coordinator.ingest.teaching import Teaching
from sparkloom_server.coordinator.ingest.validation_classes import with_unseen
from sparkloom_server.coordinator.spark import plans
from sparkloom_server.coordinator.spark.sessions import Sessions
from sparkloom_server.coordinator.tenancy.identity import Caller
from sparkloom_server.coordinator.tenancy.job_records import Snapshot
from sparkloom_server.executor.environment import Environment
from sparkloom_server.store import codec
from sparkloom_server.store.class_names import class_names_of
from sparkloom_server.store.tables import Block, StoredTable, put_table
from sparkloom_server.tasks.base import TrainableTask
from sparkloom_server.tasks.columns import NULLABLE_ROLES, TEACHER
from sparkloom_server.tasks.label_summary import LabelSummary
from sparkloom_server.training.data.snapshot import (
    ROW_HASH,
    CopiedPartition,
    CopyEveryRow,
    CopyPartition,
    check_class_count,
)


@dataclass(frozen=True)
class _Copied:
    table: StoredTable
    keys: StoredTable
    classes: Counter[Any]
    skipped_rows: int
    label_summary: LabelSummary
    has_blanks: bool


class Snapshots:
    def __init__(self, config: Config, sessions: Sessions, environment: Environment) -> None:
        self._config = config
        self._sessions = sessions
        self._environment = environment

    def take(
        self,
        caller: Caller,
        plan: Train,
        task: TrainableTask[Any],
        folder: str,
        check: Callable[[list[pa.Schema]], None],
    ) -> Snapshot:
        """`check` gets the schema of the training table and of any validation table, before a row is read."""
        store, columns = self._environment.store, task.training_columns()
        tables = [plan.data, *([plan.validation] if plan.HasField("validation") else [])]
        taught = plan.model_options.HasField("teacher")
        teaching = Teaching(plan.model_options.teacher, task.input_columns()) if taught else None
        seed = plan.options.seed if shuffles(plan.options) else None
        with self._sessions.of_caller(caller) as session:
            frame = partial(self.frame, caller, session, task, columns, folder)
            training, *validation = frame(plan.data, teaching), *map(frame, tables[1:])
            check([schema for _, schema in (training, *validation)])
            role = task.class_role()
            inputs = split_roles(task, training[1])
            copy = CopyPartition(self._environment, folder, role, task.packages, training[1], inputs)
            copied = _copy(copy, "training", training[0], seed)
            classes = copied.classes
            names = class_names_of(training[1].field(role)) if role else []
            other, warnings = None, list[str]()
            for frame, schema in validation:
                other = _copy(replace(copy, schema=schema), "validation", frame, None)
                if role and classes and other.classes:
                    classes, names, warnings = with_unseen(
                        classes, other.classes, training[1].field(role), schema.field(role)
                    )
        check_class_count(len(classes))
        store.delete_folder(f"{folder}/loaded")
        serialized = training[1].serialize().to_pybytes()
        return Snapshot(
            folder,
            columns,
            serialized,
            copied.table,
            other.table if other else None,
            sorted(classes.items()),
            copied.skipped_rows + (other.skipped_rows if other else 0),
            names,
            copied.label_summary,
            warnings,
            keys=copied.keys,
            validation_keys=other.keys if other else None,
            has_blanks=copied.has_blanks,
        )

    def frame(
        self,
        caller: Caller,
        session: SparkSession,
        task: TrainableTask[Any],
        columns: dict[str, str],
        folder: str,
        table: Table,
        teaching: Teaching | None = None,
    ) -> tuple[DataFrame, pa.Schema]:
        """A data set's rows are kept in `folder`."""
        class_names: Mapping[str, Sequence[str]]
        optional = {task.training_columns()[role] for role in task.optional_roles()}
        if table.HasField("hub_dataset"):
            frame, class_names = hub_datasets.load(
                caller.own_config(self._config),
                self._environment,
                session,
                table.hub_dataset,
                teaching.columns_read if teaching else columns.values(),
                f"{folder}/loaded",
                optional,
            )
        elif table.relation:
            frame, class_names = plans.callers_frame(session, table.relation), frames.class_names_in(table)
            frames.refuse_stream(frame)
        else:
            raise PlanError("The plan has no data.")
        absent = optional.difference(map(str.casefold, frame.columns)) if optional else optional
        columns = {role: name for role, name in columns.items() if name not in absent}
        if teaching:
            frame, columns = teaching.label(frame)
        return frames.by_role(frame, columns, class_names, nullable=task.nullable_roles)


def copy_every_row(environment: Environment, folder: str, frame: DataFrame, schema: pa.Schema) -> StoredTable:
    """Only the blocks of the attempts that Spark counts are listed, so any frame gives each row once."""
    copy = CopyEveryRow(environment, folder)
    if (table := small_tables.read_if_small(frame)) is not None:
        return put_table(environment.store, folder, copy.copy(table.to_batches()))
    parts = plans.collect(plans.map_in_arrow(frame, schema.names, copy, plans.RESULT_COLUMN))
    blocks = [block for part in parts for block in codec.decode(part["result"], list[Block])]
    return put_table(environment.store, folder, blocks)


def split_roles(task: TrainableTask[Any], schema: pa.Schema) -> tuple[str, ...]:
    wanted = task.split_roles or task.input_columns()
    inputs = [role for role in wanted if role in schema.names and role not in NULLABLE_ROLES]
    return tuple(inputs or schema.names)


def _copy(copy: CopyPartition, purpose: str, frame: DataFrame, seed: int | None) -> _Copied:
    """In the order that `seed` gives, or else in the frame's own."""
    # A teacher's probabilities differ in their last digits from one run to the next.
    hashed = pa.schema(field for field in copy.schema if field.name != TEACHER)
    frame = row_order.with_hashes(frame, hashed, seed)
    if (table := small_tables.read_if_small(frame)) is not None:
        parts = [copy.copy(0, (table if seed is None else row_order.shuffle_table(table)).to_batches())]
    else:
        ordered = frame if seed is None else row_order.shuffle_frame(frame)
        rows = plans.collect(
            plans.map_in_arrow(ordered, [*copy.schema.names, ROW_HASH], copy, plans.RESULT_COLUMN)
        )
        parts = [codec.decode(row["result"], CopiedPartition) for row in rows]
    parts.sort(key=lambda part: part.partition)
    blocks = [block for part in parts for block in part.blocks]
    skipped = sum(part.skipped_rows for part in parts)
    if not blocks:
        reason = f"All {skipped:,} rows have a null in a needed column" if skipped else "It has no rows"
        raise DataError(f"The {purpose} data is empty. {reason}; check the source and any filter.")
    classes = Counter[Any]()
    for part in parts:
        classes.update(dict(part.classes))
    fingerprint = f"{sum(part.hash_sum for part in parts) % 2**64:016x}"
    stored = put_table(copy.environment.store, copy.folder, blocks)
    return _Copied(
        replace(stored, fingerprint=fingerprint),
        put_table(copy.environment.store, copy.folder, [block for part in parts for block in part.keys]),
        classes,
        skipped,
        sum((part.label_summary for part in parts), LabelSummary()),
        any(part.has_blanks for part in parts),
    )
