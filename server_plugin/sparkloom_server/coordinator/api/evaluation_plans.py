"""The Spark plans that evaluate one model, or several on the same rows."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
from pyspark.sql.connect import functions

from sparkloom_protos.errors import PlanError, suggest
from sparkloom_protos.v1.inference_pb2 import Evaluate, InferenceOptions
from sparkloom_server.config import Config
from sparkloom_server.coordinator.api.envelopes import Request
from sparkloom_server.coordinator.api.udfs import Udfs
from sparkloom_server.coordinator.ingest import row_order
from sparkloom_server.coordinator.ingest.snapshots import Snapshots, split_roles
from sparkloom_server.coordinator.spark import plans
from sparkloom_server.coordinator.spark.cluster import Cluster
from sparkloom_server.coordinator.tenancy import limits
from sparkloom_server.coordinator.tenancy.records import ModelRecord
from sparkloom_server.coordinator.training.splitting import seen_rows_of
from sparkloom_server.evaluation.intervals import GROUPS
from sparkloom_server.evaluation.texts import MAIN_TEXT_METRIC, TEXT_METRICS
from sparkloom_server.inference.cells import GROUP, INPUT_HASH, LONGEST_SLICE, ROW_HASH, SLICE
from sparkloom_server.inference.endpoints.bodies import check_options
from sparkloom_server.inference.evaluation import FinishEvaluation, ResampleTallies
from sparkloom_server.inference.functions import STEP_SCHEMA, EvaluationStep, Step
from sparkloom_server.inference.model_process.work import pack
from sparkloom_server.inference.pairing import JoinPartitions, PairRows
from sparkloom_server.inference.prediction import is_repeatable, predictor_for
from sparkloom_server.inference.tallying import TallyRows
from sparkloom_server.tasks.base import TrainableTask, trainable
from sparkloom_server.tasks.registry import kind_of
from sparkloom_server.training.data.seen_column import SeenColumn

_RUNNING = ("precision", "batch_size", "max_length")
# Rows reach the slots in this many parcels each, or more, so that every slot gets a like share.
_PARCELS_A_SLOT = 16


@dataclass(frozen=True)
class Reading:
    """Some rows, and how each of some models reads them."""

    records: Sequence[ModelRecord]
    tasks: list[TrainableTask[Any]]
    works: list[TallyRows]
    # Has the columns of both schemas, and each row's hash.
    frame: Any
    schema: pa.Schema
    # Has the one column to slice by, in its own type, or none.
    sliced: pa.Schema

    @property
    def columns(self) -> list[str]:
        return [*self.schema.names, *self.sliced.names, ROW_HASH]

    def main_metric(self, named: str) -> str:
        """A name that is sure to be wrong is refused before any model runs."""
        generates, names = self.works[0].generate is not None, self.tasks[0].metric_names()
        known = [*(names or ()), "loss", *(TEXT_METRICS if generates else ())]
        has_own = names is None or all(each.model_spec.hooks.HasField("metrics_fn") for each in self.records)
        if named and named not in known and not has_own:
            raise no_such_metric(named, known)
        return named or (MAIN_TEXT_METRIC if generates else known[0])


def no_such_metric(name: str, known: Sequence[str]) -> PlanError:
    return PlanError(f"These models do not all have the metric {name!r}. {suggest(name, known)}")


class EvaluationPlans:
    def __init__(self, cluster: Cluster, snapshots: Snapshots, udfs: Udfs) -> None:
        self._cluster = cluster
        self._snapshots = snapshots
        self._udfs = udfs

    def read(
        self, request: Request, records: Sequence[ModelRecord], wanted: Evaluate, session: Any, scratch: str
    ) -> Reading:
        tasks = [trainable(each.model_spec.plan(request.access.namespace.store)) for each in records]
        models = [self._udfs.on_executor(request.access.tenant, each, wanted.precision) for each in records]
        running = InferenceOptions(
            **{f.name: value for f, value in wanted.ListFields() if f.name in _RUNNING}
        )
        for record in records:
            for options in (running, wanted.generate):
                check_options(record.model_spec.endpoint, "predict", options)
        _refuse_unlike(records, [type(task.scorer) for task in tasks], "have different metrics")
        columns = _columns(records, tasks, wanted.columns) | ({SLICE: wanted.by} if wanted.by else {})
        frame, whole = self._snapshots.frame(request.caller, session, tasks[0], columns, scratch, wanted.data)
        schema = pa.schema(field for field in whole if field.name != SLICE)
        sliced = pa.schema(field for field in whole if field.name == SLICE)
        for task in tasks:
            task.settle(schema)
            # Refuses a task that has no such length.
            task.with_max_length(wanted.max_length)
        works = [
            TallyRows(
                model,
                schema,
                wanted.batch_size,
                _generating(request.access.config, task, wanted),
                wanted.max_length,
            )
            for model, task in zip(models, tasks, strict=True)
        ]
        frame = row_order.with_hashes(_with_slice_as_text(frame, sliced, wanted.by), schema, None)
        return Reading(records, tasks, works, frame, schema, sliced)

    def evaluation(
        self, request: Request, record: ModelRecord, wanted: Evaluate, session: Any, scratch: str
    ) -> Any:
        """A DataFrame whose one value is the Reply."""
        reading = self.read(request, [record], wanted, session, scratch)
        [work] = reading.works
        finish = EvaluationStep(
            pack(FinishEvaluation(work.model, reading.schema, reading.sliced)), whole=True
        )
        return _summed(reading.frame, reading.columns, EvaluationStep(pack(work)), finish)

    def comparison(self, request: Request, reading: Reading, *, only_new_rows: bool) -> Any:
        """A DataFrame whose one value is a `Paired`."""
        task, schema = reading.tasks[0], reading.schema
        inputs = split_roles(task, schema)
        trained_on = [
            SeenColumn(work.model.environment, seen, kind_of(record.model_spec.task), inputs)
            if (seen := seen_rows_of(request.access, record.reference))
            else None
            for record, work in zip(reading.records, reading.works, strict=True)
        ]
        works = [pack(work.for_pairing()) for work in reading.works]
        pair = PairRows(works, schema.names, inputs, trained_on, only_new_rows, task.scorer.most_rows)
        join = JoinPartitions([pack(ResampleTallies(work.model)) for work in reading.works])
        return _summed(self._in_groups(reading, inputs), [*reading.columns, INPUT_HASH, GROUP], pair, join)

    def _in_groups(self, reading: Reading, inputs: Sequence[str]) -> Any:
        """A group's rows come together, since a pass of a model can be tallied for only one cell."""
        key = functions.col(INPUT_HASH)
        frame = reading.frame.withColumn(INPUT_HASH, row_order.input_hash(reading.schema, inputs))
        frame = frame.withColumn(GROUP, functions.pmod(key, GROUPS))
        if reading.tasks[0].scorer.most_rows:
            return frame.repartition(1).sortWithinPartitions(INPUT_HASH, ROW_HASH)
        endpoints = filter(None, (each.model_spec.endpoint for each in reading.records))
        slots = max(1, min([self._cluster.slots, *(each.useful_slots for each in endpoints)]))
        parcel = functions.pmod(key, GROUPS * -(-slots * _PARCELS_A_SLOT // GROUPS))
        return frame.repartition(slots, parcel).sortWithinPartitions(GROUP, INPUT_HASH, ROW_HASH)


def _summed(frame: Any, columns: list[str], each: Step, finish: Step) -> Any:
    tallies = plans.map_in_arrow(frame, columns, each, STEP_SCHEMA).repartition(1)
    reply = plans.map_in_arrow(tallies, STEP_SCHEMA.names, finish, STEP_SCHEMA)
    return reply.selectExpr("IF(error IS NULL, result, raise_error(error)) AS result")


def _with_slice_as_text(frame: Any, sliced: pa.Schema, by: str) -> Any:
    for kind in sliced.types:
        if pa.types.is_nested(kind) or pa.types.is_binary(kind):
            raise PlanError(f"The column {by!r} holds {kind}. Slice by text, numbers, booleans or dates.")
        frame = frame.withColumn(SLICE, functions.col(SLICE).cast("string").substr(1, LONGEST_SLICE + 1))
    return frame


def _columns(
    records: Sequence[ModelRecord], tasks: Sequence[TrainableTask[Any]], named: Mapping[str, str]
) -> dict[str, str]:
    """From each role to the one column that all the models read for it."""
    known = dict.fromkeys(role for task in tasks for role in task.training_columns())
    for role in named:
        if role not in known:
            raise PlanError(f"evaluate has no option {role!r} for this model. {suggest(role, known)}")
    wanted = [task.evaluation_columns(named) for task in tasks]
    # Such as negatives, which only some of the models were trained with.
    spare = {role for task in tasks for role in task.nullable_roles - task.input_columns().keys()}
    _refuse_unlike(records, [each.keys() - spare for each in wanted], "do not read the same kinds of column")
    columns = {}
    for role in (role for role in wanted[0] if all(role in each for each in wanted)):
        # A model from elsewhere has the usual names only for want of others.
        chosen = [
            each[role] for each, one in zip(wanted, records, strict=True) if one.job_id or each[role] != role
        ]
        if len(set(map(str.casefold, chosen))) > 1:
            raise PlanError(
                f"The models read their {role} from different columns ({', '.join(dict.fromkeys(chosen))}). "
                "Name one for all of them.",
                option=role,
            )
        columns[role] = chosen[0] if chosen else role
    return columns


def _refuse_unlike(records: Sequence[ModelRecord], traits: Sequence[object], how: str) -> None:
    for record, trait in zip(records, traits, strict=True):
        if trait != traits[0]:
            raise PlanError(
                f"{records[0].title} and {record.title} {how}, so they cannot be compared. Open both with "
                "the same task."
            )


def _generating(config: Config, task: TrainableTask[Any], wanted: Evaluate) -> InferenceOptions | None:
    if not wanted.HasField("generate"):
        return None
    if not task.generates_text:
        raise PlanError(f"A {task.spec.DESCRIPTOR.name} model does not generate text. Leave out generate.")
    task.require_references()
    options = InferenceOptions()
    options.CopyFrom(wanted.generate)
    if options.HasField("template"):
        raise PlanError("evaluate reads prompts from a column. Make one with sl.prompt, and name it.")
    if wanted.batch_size:
        options.batch_size = wanted.batch_size
    if options.choices:
        options.text_only = True
    limits.cap_generation(config, task, options)
    if not is_repeatable(task, "generate", options):
        # So that the metrics do not depend on the partitions.
        options.seed = 0
    predictor_for(task, "generate", options)
    return options
