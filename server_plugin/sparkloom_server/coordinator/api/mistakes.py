"""The plan of `mistakes`: one function judges each row's label, and one says if it was trained on."""

from __future__ import annotations

from functools import partial
from typing import Any

import pyarrow as pa
from pyspark.sql.connect import functions as F
from pyspark.sql.connect.column import Column
from pyspark.sql.connect.dataframe import DataFrame

from sparkloom_protos.columns import find_field, quoted
from sparkloom_protos.errors import PlanError, suggest
from sparkloom_protos.v1.mistakes_pb2 import JudgeLabels
from sparkloom_server.coordinator.api.envelopes import Request
from sparkloom_server.coordinator.api.operators import operator_plan
from sparkloom_server.coordinator.api.udfs import Udfs
from sparkloom_server.coordinator.ingest import frames
from sparkloom_server.coordinator.ingest.snapshots import split_roles
from sparkloom_server.coordinator.spark import plans
from sparkloom_server.coordinator.spark.cluster import Cluster
from sparkloom_server.coordinator.spark.sessions import Sessions
from sparkloom_server.coordinator.tenancy.records import ModelRecord
from sparkloom_server.coordinator.training.splitting import seen_rows_of
from sparkloom_server.inference.functions import ModelColumn
from sparkloom_server.inference.mistakes import JudgeRows
from sparkloom_server.inference.model_process.work import pack
from sparkloom_server.store.class_names import class_names_of
from sparkloom_server.tasks.base import InferenceTask, trainable
from sparkloom_server.tasks.registry import kind_of
from sparkloom_server.training.data.seen_column import SeenColumn

_JUDGED = "_sparkloom_judged"


class MistakeHandlers:
    def __init__(self, cluster: Cluster, sessions: Sessions, udfs: Udfs) -> None:
        self._cluster = cluster
        self._sessions = sessions
        self._udfs = udfs

    def judge_labels(self, request: Request, wanted: JudgeLabels) -> bytes:
        record = request.access.usable_model(wanted.model)
        task = record.model_spec.plan(request.access.namespace.store)
        columns = _columns(task, wanted)
        return operator_plan(
            self._sessions, request, wanted, partial(self._judged, request, wanted, record, task, columns)
        )

    def _judged(
        self,
        request: Request,
        wanted: JudgeLabels,
        record: ModelRecord,
        task: Any,
        columns: dict[str, str],
        rows: DataFrame,
    ) -> DataFrame:
        class_names = {each.column: each.class_names for each in wanted.rows.class_columns}
        schema = frames.by_role(rows, columns, class_names)[1]
        task.settle(schema)
        read = {role: F.col(quoted(*find_field(name, rows.schema))) for role, name in columns.items()}
        model = self._udfs.on_executor(request.access.tenant, record, wanted.options.precision)
        work = JudgeRows(model, pa.schema([schema.field("label")]), wanted.options)
        judged = self._apply(ModelColumn(pack(work)), work.output_type(task), "mistakes", *read.values())
        trained_on = F.lit(None).cast("boolean")
        if seen_rows := seen_rows_of(request.access, wanted.model):
            roles = split_roles(task, schema)
            function = SeenColumn(model.environment, seen_rows, kind_of(record.model_spec.task), roles)
            trained_on = self._apply(function, pa.bool_(), "trained_on", *(read[role] for role in roles))
        answer, names = F.col(_JUDGED), class_names_of(schema.field("label"))
        notes = {
            "error": answer["error"],
            "truncated": answer["truncated"],
            "unknown": answer["value"]["unknown"],
            "warning": F.lit(task.labels.numbering_warning(names) if task.labels else None).cast("string"),
        }
        added = {
            "suggested_label": answer["value"]["suggested"],
            "mistake_score": answer["value"]["score"],
            "trained_on": trained_on,
            "_sparkloom_notes": F.struct(*(column.alias(name) for name, column in notes.items())),
        }
        both = rows.select("*", judged.alias(_JUDGED))
        return both.select("*", *(column.alias(name) for name, column in added.items())).drop(_JUDGED)

    def _apply(self, function: Any, gives: pa.DataType, name: str, *arguments: Column) -> Column:
        udf = plans.column_function(function, gives, self._cluster.spark_version)
        # So that Spark calls it once, however many of its fields are read.
        udf.deterministic = False
        return plans.applied(udf, name, *arguments)


def _columns(task: InferenceTask[Any], wanted: JudgeLabels) -> dict[str, str]:
    """By role, in the order of the judge's arguments."""
    if not task.judges_labels:
        raise PlanError(
            f"This {task.spec.DESCRIPTOR.name} model cannot judge labels. mistakes needs a model that gives "
            "each text, word or image its classes, or each row one number."
        )
    usual = trainable(task).training_columns()
    for role in wanted.columns:
        if role not in usual:
            raise PlanError(f"mistakes has no option {role!r} for this model. {suggest(role, usual)}")
    return {role: wanted.columns.get(role, usual[role]) for role in (*task.input_columns(), "label")}
