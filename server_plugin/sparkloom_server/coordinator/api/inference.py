"""From a model call to a stock Spark plan. Spark may ask many times, so it is cheap and has no effects."""

from __future__ import annotations

from typing import Any

import msgspec

from sparkloom_protos.errors import PlanError, suggest
from sparkloom_protos.v1.inference_pb2 import Evaluate, InferenceOptions, ModelCall
from sparkloom_protos.v1.models_pb2 import ModelRef
from sparkloom_protos.v1.service_pb2 import Reply
from sparkloom_server.config import Config
from sparkloom_server.coordinator.api.request import Request
from sparkloom_server.coordinator.ingest import frames
from sparkloom_server.coordinator.spark import plans
from sparkloom_server.coordinator.spark.cluster import Cluster
from sparkloom_server.coordinator.spark.sessions import Sessions
from sparkloom_server.coordinator.tenancy import limits, policy
from sparkloom_server.coordinator.tenancy.access import Access
from sparkloom_server.coordinator.tenancy.records import ModelRecord
from sparkloom_server.executor.environment import Environment
from sparkloom_server.inference.evaluation import STEP_SCHEMA, FinishEvaluation, TallyPartition
from sparkloom_server.inference.loaded import ModelOnExecutor
from sparkloom_server.inference.prediction import Predict, check_argument_count, is_repeatable, predictor_for
from sparkloom_server.tasks.base import TrainableTask, trainable


class InferenceHandlers:
    def __init__(
        self, config: Config, cluster: Cluster, sessions: Sessions, environment: Environment
    ) -> None:
        self._cluster = cluster
        self._config = config
        self._sessions = sessions
        self._environment = environment

    def function(self, request: Request, call: ModelCall) -> Reply:
        return Reply(function=self._function(_usable(request.access, call.model), call).SerializeToString())

    def call(self, request: Request, call: ModelCall) -> bytes:
        record = _usable(request.access, call.model)
        if not call.arguments:
            raise PlanError("A model needs a column to read, such as model('text').")
        return plans.call_expression(
            self._function(record, call), record.name or "model", list(call.arguments)
        )

    def evaluate(self, request: Request, wanted: Evaluate) -> bytes:
        record = _usable(request.access, wanted.model)
        if not wanted.data.relation:
            raise PlanError(
                "evaluate takes a table. A HubDataset can be used for training and validation only."
            )
        task = trainable(record.model_spec.plan(self._environment.store))
        model, columns = self._on_executor(record, wanted.precision), task.training_columns()
        for role in wanted.columns:
            if role not in columns:
                raise PlanError(f"evaluate has no option {role!r} for this model. {suggest(role, columns)}")
        with self._sessions.of_caller(request.caller) as session:
            frame = plans.callers_frame(session, wanted.data.relation)
            frames.refuse_stream(frame)
            frame, schema = frames.by_role(
                frame, {**columns, **wanted.columns}, frames.class_names_in(wanted.data)
            )
            task.settle(schema)
            tally = TallyPartition(model, schema, wanted.batch_size, self._generating(task, wanted))
            tallies = plans.map_in_arrow(frame, schema.names, tally, STEP_SCHEMA).repartition(1)
            reply = plans.map_in_arrow(
                tallies, STEP_SCHEMA.names, FinishEvaluation(model, schema), STEP_SCHEMA
            )
            checked = reply.selectExpr("IF(error IS NULL, result, raise_error(error)) AS result")
            return plans.relation_of(checked).SerializeToString()

    def _generating(self, task: TrainableTask[Any], wanted: Evaluate) -> InferenceOptions | None:
        if not wanted.HasField("generate"):
            return None
        if not task.generates_text:
            raise PlanError(
                f"A {task.spec.DESCRIPTOR.name} model does not generate text. Leave out generate."
            )
        task.require_references()
        options = wanted.generate
        if options.HasField("template"):
            raise PlanError("evaluate reads prompts from a column. Make one with sl.prompt, and name it.")
        if wanted.batch_size:
            options.batch_size = wanted.batch_size
        limits.cap_generation(self._config, task, options)
        if not is_repeatable(task, "generate", options):
            # So that the metrics do not depend on the partitions.
            options.seed = 0
        predictor_for(task, "generate", options)
        return options

    def _function(self, record: ModelRecord, call: ModelCall) -> Any:
        task, method = record.model_spec.plan(self._environment.store), call.method or "predict"
        if method != "forward":
            limits.cap_generation(self._config, task, call.options)
        predictor = predictor_for(task, method, call.options)
        if call.arguments:
            check_argument_count(predictor, len(call.arguments))
        predict = Predict(self._on_executor(record, call.options.precision), method, call.options)
        udf = plans.column_function(predict, predictor.output_type, self._cluster.spark_version)
        # Otherwise a filter on a sample would test one draw and return another.
        udf.deterministic = is_repeatable(task, method, call.options)
        return udf

    def _on_executor(self, record: ModelRecord, precision: str) -> ModelOnExecutor:
        policy.check_model_spec(self._config, record.model_spec)
        return ModelOnExecutor(self._environment, record.id, record.model_spec, precision)


def _usable(access: Access, reference: ModelRef) -> ModelRecord:
    namespace, record = access.model(reference)
    if namespace is access.namespace:
        return record
    # Workers keep models by id, and another tenant's may equal one of the caller's.
    return msgspec.structs.replace(record, id=f"{namespace.owner}/{record.id}")
