"""Stages for a `pyspark.ml.Pipeline` over Spark Connect. They work in the session of their DataFrame."""

from __future__ import annotations

from typing import Any

from sparkloom import plans
from sparkloom.connection import connect
from sparkloom.display import summaries
from sparkloom.model import Model
from sparkloom.options.inference import inference_options
from sparkloom.options.messages import refuse_unknown
from sparkloom.transport.spark import DataFrame, col
from sparkloom_protos.columns import find_column, quoted
from sparkloom_protos.errors import PlanError

# isort: split
# After ours, which says what to install if there is no pyspark.
from pyspark import ml
from pyspark.ml.param import Param, Params
from pyspark.ml.util import DefaultParamsReader, DefaultParamsWriter, MLReadable, MLWritable

__all__ = ["Estimator", "Transformer"]

# The token is not a Param, because Spark prints Params.
_TRAIN_OPTIONS = tuple(name for name in plans.TRAIN_OPTIONS if name != "token")


def _param(name: str, meaning: str) -> Param:
    return Param(Params._dummy(), name, meaning)


class _Output(Params):
    model = _param("model", "The model.")
    input_columns = _param("input_columns", "The columns to read. By default, those that it was trained on.")
    output_column = _param("output_column", "The column to add.")
    output_field = _param("output_field", 'Keeps only this field of each prediction, such as "label".')
    inference_options = _param("inference_options", "The options of `Model.transform`, as a dict.")

    def _take(self, **values: Any) -> None:
        refuse_unknown(type(self).__name__, values, (param.name for param in self.params))
        inference_options(values.get("inference_options") or {}, owner="inference_options")
        self._setDefault(output_column="prediction")
        self._set(**{name: value for name, value in values.items() if value is not None})

    def _given(self, *names: str) -> dict[str, Any]:
        return {name: self.getOrDefault(name) for name in names if self.isDefined(name)}


class Transformer(ml.Model, _Output, MLWritable, MLReadable):
    """Adds a column of predictions.

    Args:
        model: A model's handle, or a stored model's name such as "topics:2".
        **options: input_columns, output_column, output_field and inference_options.
    """

    def __init__(self, model: Model | str | None = None, **options: Any) -> None:
        super().__init__()
        if isinstance(model, Model) and model.name:
            model = summaries.full_name(model._info)
        self._take(model=model, **options)

    def _transform(self, dataset: DataFrame) -> DataFrame:
        model, name = self._given("model").get("model"), self.getOrDefault("output_column")
        if model is None:
            raise PlanError("A Transformer needs a model: a handle, or a name such as 'topics:2'.")
        with connect(dataset.sparkSession) as loom:
            scored = (model if isinstance(model, Model) else loom.model(model)).transform(
                dataset,
                **self._given("input_columns", "output_column"),
                **self._given("inference_options").get("inference_options", {}),
            )
        if not self.isDefined("output_field"):
            return scored
        names = getattr(scored.schema[name].dataType, "names", [])
        field = find_column(self.getOrDefault("output_field"), names)
        return scored.withColumn(name, col(quoted(name))[field])

    def write(self) -> DefaultParamsWriter:
        """Saves the model's name and version. The weights stay in the server's store."""
        if isinstance(self._given("model").get("model"), Model):
            raise PlanError("Only a stored model can be saved. Download this one, and upload it with a name.")
        return DefaultParamsWriter(self)

    @classmethod
    def read(cls) -> DefaultParamsReader:
        return DefaultParamsReader(cls)


class Estimator(ml.Estimator, _Output):
    """Trains a model on the DataFrame, stores it, and gives a Transformer for that version.

    Args:
        model: As in `Loom.train`.
        **options: Those of `Loom.train` and of Transformer. Each is a Param, and so can be tuned.
    """

    def __init__(self, model: Model | str | None, *, token: str | None = None, **options: Any) -> None:
        super().__init__()
        self._token = token
        self._take(model=model, **options)
        plans.train_message(model, self._given(*_TRAIN_OPTIONS))

    def _fit(self, dataset: DataFrame) -> Transformer:
        with connect(dataset.sparkSession) as loom:
            base = self._given("model").get("model")
            model = loom.train(base, dataset, token=self._token, **self._given(*_TRAIN_OPTIONS)).wait()
        return Transformer(
            model, **self._given("input_columns", "output_column", "output_field", "inference_options")
        )


for _name in _TRAIN_OPTIONS:
    setattr(Estimator, _name, _param(_name, "As in `Loom.train`."))
