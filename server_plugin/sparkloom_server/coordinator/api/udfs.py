"""A model and its options as a stock Spark function."""

from __future__ import annotations

from typing import Any

from pyspark.sql.connect import proto
from pyspark.sql.connect.types import proto_schema_to_pyspark_data_type

from sparkloom_protos.errors import SparkloomError, to_wire
from sparkloom_protos.v1.inference_pb2 import InferenceOptions, ModelCall
from sparkloom_server.config import Config
from sparkloom_server.coordinator.spark import plans
from sparkloom_server.coordinator.spark.cluster import Cluster
from sparkloom_server.coordinator.tenancy import limits, policy
from sparkloom_server.coordinator.tenancy.aliases import Signature
from sparkloom_server.coordinator.tenancy.records import ModelRecord
from sparkloom_server.executor.environment import Environment
from sparkloom_server.inference.endpoints.bodies import check_options
from sparkloom_server.inference.functions import ModelColumn, Refusal, check_no_pair, could_take_pair
from sparkloom_server.inference.loaded import ModelOnExecutor
from sparkloom_server.inference.loans import loan_of
from sparkloom_server.inference.model_process.work import pack
from sparkloom_server.inference.prediction import Predict, check_argument_count, is_repeatable, predictor_for
from sparkloom_server.spark_versions import arrow_type
from sparkloom_server.tasks.columns import NULLABLE_ROLES


class Udfs:
    def __init__(self, config: Config, cluster: Cluster, environment: Environment) -> None:
        self._config = config
        self._cluster = cluster
        self._environment = environment

    def for_call(self, tenant: str, record: ModelRecord, call: ModelCall) -> Any:
        task, method = record.model_spec.plan(self._environment.store), call.method or "predict"
        check_options(record.model_spec.endpoint, method, call.options)
        if record.model_spec.endpoint:
            # It would be no faster, and Spark would ask twice for two functions that differ only in this.
            call.options.ClearField("text_only")
        if method != "forward":
            limits.cap_generation(self._config, task, call.options)
        predictor = predictor_for(task, method, call.options)
        if call.arguments:
            check_argument_count(predictor, len(call.arguments))
        predict = Predict(
            self.on_executor(tenant, record, call.options.precision),
            method,
            call.options,
            record.title,
            call.reported,
        )
        function = ModelColumn(pack(predict))
        if could_take_pair(predictor.roles, task.input_columns()):
            if not call.arguments:
                function = ModelColumn(function.work, refuses_pairs=True)
            # Whether a model from elsewhere learned from pairs, only its user knows.
            elif record.job_id:
                check_no_pair(len(call.arguments))
        udf = plans.column_function(function, predict.type_with(predictor), self._cluster.spark_version)
        # Otherwise a filter on a sample would test one draw and return another.
        udf.deterministic = is_repeatable(task, method, call.options)
        return udf

    def refusal(self, returns: bytes, error: SparkloomError) -> Any:
        """Of the type that the function had, so that queries get to run it."""
        kind = arrow_type(proto_schema_to_pyspark_data_type(proto.DataType.FromString(returns)))
        return plans.column_function(Refusal(to_wire(error)), kind, self._cluster.spark_version)

    def signature(self, tenant: str, record: ModelRecord, options: InferenceOptions) -> Signature:
        """Raises if the model cannot be called with these options."""
        udf = self.for_call(tenant, record, ModelCall(options=options))
        inputs = record.model_spec.plan(self._environment.store).input_columns()
        needed = {role: column for role, column in inputs.items() if role not in NULLABLE_ROLES}
        returns = proto_schema_to_pyspark_data_type(udf.python_udf.output_type).simpleString()
        return Signature({} if options.template else needed, returns)

    def on_executor(self, tenant: str, record: ModelRecord, precision: str) -> ModelOnExecutor:
        policy.check_model_spec(self._config.for_tenant(tenant), record.model_spec)
        loan = loan_of(self._config, self._environment, tenant, record.id, record.title)
        return ModelOnExecutor(
            self._environment,
            record.id,
            record.model_spec,
            precision,
            tenant,
            loan,
            title=record.title,
        )
