"""Copying the rows of a plan into the store, so that its job needs neither the client nor its session."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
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
from sparkloom_server.coordinator.spark import plans
from sparkloom_server.coordinator.spark.sessions import Sessions
from sparkloom_server.coordinator.tenancy.identity import Caller
from sparkloom_server.coordinator.tenancy.job_parts import Snapshot
from sparkloom_server.executor.environment import Environment
from sparkloom_server.inference.cells import ROW_HASH, fingerprint
from sparkloom_server.store import codec
from sparkloom_server.store.class_names import class_names_of
from sparkloom_server.store.tables import Block, StoredTable, put_table
from sparkloom_server.tasks.base import TrainableTask
from sparkloom_server.tasks.columns import NULLABLE_ROLES, TEACHER
from sparkloom_server.tasks.label_summary import LabelSummary
from sparkloom_server.tasks.labels import Labels, class_type, listed, name_of
from sparkloom_server.training.data.snapshot import (
    CopiedPartition,
    CopyEveryRow,
    CopyPartition,
    check_class_count,
)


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
        columns = task.training_columns()
        tables = [plan.data, *([plan.validation] if plan.HasField("validation") else [])]
        taught = plan.model_options.HasField("teacher")
        teaching = Teaching(plan.model_options.teacher, task.input_columns()) if taught else None
        seed = plan.options.seed if shuffles(plan.options) else None
        with self._sessions.of_caller(caller) as session:
            frame = partial(self.frame, caller, session, task, columns, folder)
            (training, schema), *validation = frame(plan.data, teaching), *map(frame, tables[1:])
            check([schema, *(each for _, each in validation)])
            role, inputs = task.class_role(), split_roles(task, schema)
            copy = CopyPartition(self._environment, folder, role, task.packages, schema, inputs)
            snapshot = _copy(copy, "training", training, columns, seed)
            for rows, other_schema in validation:
                other = _copy(replace(copy, schema=other_schema), "validation", rows, columns, None)
                snapshot = _with_validation(snapshot, other, role)
        check_class_count(len(snapshot.classes))
        self._environment.store.delete_folder(f"{folder}/loaded")
        return replace(snapshot, classes=sorted(snapshot.classes))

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
            frame = plans.callers_frame(session, table.relation)
            class_names = {each.column: each.class_names for each in table.class_columns}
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


def _copy(
    copy: CopyPartition, purpose: str, frame: DataFrame, columns: dict[str, str], seed: int | None
) -> Snapshot:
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
    hash_sum = sum(part.hash_sum for part in parts)
    store, folder = copy.environment.store, copy.folder
    return Snapshot(
        folder,
        columns,
        copy.schema.serialize().to_pybytes(),
        replace(put_table(store, folder, blocks), fingerprint=fingerprint(hash_sum)),
        classes=list(classes.items()),
        skipped_rows=skipped,
        class_names=class_names_of(copy.schema.field(copy.class_role)) if copy.class_role else [],
        label_summary=sum((part.label_summary for part in parts), LabelSummary()),
        keys=put_table(store, folder, [block for part in parts for block in part.keys]),
        has_blanks=any(part.has_blanks for part in parts),
    )


def _with_validation(snapshot: Snapshot, other: Snapshot, role: str | None) -> Snapshot:
    if role and snapshot.classes and other.classes:
        known, more = (Counter(dict(each.classes)) for each in (snapshot, other))
        fields = (each.arrow_schema.field(role) for each in (snapshot, other))
        classes, names, warnings = with_unseen(known, more, *fields)
        snapshot = replace(snapshot, classes=list(classes.items()), class_names=names, warnings=warnings)
    skipped = snapshot.skipped_rows + other.skipped_rows
    return replace(snapshot, validation=other.training, validation_keys=other.keys, skipped_rows=skipped)


def with_unseen(
    classes: Counter[Any], more: Counter[Any], training: pa.Field, validation: pa.Field
) -> tuple[Counter[Any], list[str], list[str]]:
    """Adds, with a count of 0, the classes that only the validation table has. Also gives the names of the
    integers, which may have grown, and any warning."""
    names, other_names = class_names_of(training), class_names_of(validation)
    known = Labels(list(classes), class_type(training))
    if names:
        known = Labels([*range(len(names))], "int64", class_names=names)
    unseen: list[Any] = list(more)
    warnings = []
    if known.goes_by_name(other_names):
        unseen = [name_of(label, other_names) for label in unseen]
    elif names and other_names:
        warnings.append(
            f"The validation data's classes ({listed(other_names)}) are not named as the training data's "
            f"({listed(names)}), so they are matched by number. Check their order."
        )
    named = isinstance(unseen[0], str) and (names or other_names)
    if not named and type(unseen[0]) is not type(next(iter(classes))):
        raise DataError(
            f"The labels are {class_type(training)} in the training data and {class_type(validation)} "
            "in the validation data. Cast one to the other."
        )
    new = [label for label in unseen if known.id_of(label) is None]
    if names:
        ids = [number for label in unseen if (number := known.id_of(label)) is not None]
        names = [*names, *(new if named else ())]
        new = [*ids, *(range(len(known), len(names)) if named else new)]
    return Counter({**dict.fromkeys(new, 0), **classes}), names, warnings
