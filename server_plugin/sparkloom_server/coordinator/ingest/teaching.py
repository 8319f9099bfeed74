"""Rows that a teacher labels while they are copied into the store, and so only once."""

from __future__ import annotations

from collections.abc import Mapping

from pyspark.errors import PySparkException
from pyspark.sql.connect import functions
from pyspark.sql.connect.dataframe import DataFrame

from sparkloom_protos.columns import find_field, quoted
from sparkloom_protos.errors import PlanError
from sparkloom_protos.spark_errors import translate
from sparkloom_protos.templates import PromptTemplate
from sparkloom_protos.v1.inference_pb2 import InferenceOptions, ModelCall
from sparkloom_protos.v1.training_pb2 import Teacher
from sparkloom_server.coordinator.spark import plans
from sparkloom_server.tasks.columns import TEACHER

_ANSWER = "sparkloom_teacher"


class Teaching:
    def __init__(self, teacher: Teacher, inputs: Mapping[str, str]) -> None:
        """`inputs` are the student's columns, by role. Without a template, the teacher reads them too."""
        options = InferenceOptions.FromString(teacher.options)
        options.all_scores = True
        self._call, self._inputs = ModelCall(model=teacher.model, options=options), inputs
        named = PromptTemplate(options.template).columns if options.template else inputs.values()
        self._arguments = [name.replace("`", "") for name in named]

    @property
    def columns_read(self) -> list[str]:
        return [*self._inputs.values(), *self._arguments]

    def label(self, frame: DataFrame) -> tuple[DataFrame, dict[str, str]]:
        """The frame with the teacher's answers, and its columns by role."""
        arguments = [functions.col(quoted(*find_field(name, frame.schema))) for name in self._arguments]
        if self._call.options.template:
            arguments = [each.cast("string") for each in arguments]
        answered = plans.with_model_column(frame, _ANSWER, self._call, arguments)
        try:
            _ = answered.schema
        except PySparkException as failure:
            if not isinstance(error := translate(failure), PlanError):
                raise
            raise PlanError(
                f"A teacher must be a classifier, or a language model with choices. {error}"
            ) from None
        best = "text" if self._call.options.choices else "label"
        return answered, {**self._inputs, "label": f"{_ANSWER}.{best}", TEACHER: f"{_ANSWER}.scores"}
