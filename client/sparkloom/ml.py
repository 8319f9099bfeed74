"""Stages for a `pyspark.ml.Pipeline` over Spark Connect. They work in the session of their DataFrame."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from typing_extensions import TypedDict, Unpack

from sparkloom import plans
from sparkloom.connection import connect
from sparkloom.display import summaries
from sparkloom.inference_options import PredictOptions
from sparkloom.model import Model
from sparkloom.options.descriptions import described, spells_out_options
from sparkloom.options.inference import inference_options
from sparkloom.options.messages import refuse_unknown
from sparkloom.training_options import TrainOptions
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


class OutputOptions(TypedDict, total=False):
    """How a stage adds its predictions."""

    input_columns: str | Sequence[str] | None
    """The columns to read. By default, those that the model was trained on."""
    output_column: str | None
    """The column to add. By default "prediction"."""
    output_field: str | None
    """Keeps only this field of each prediction, such as "label". Spark's evaluators read no struct."""
    inference_options: PredictOptions | None
    """The options of `Model.transform`, as a dict."""


class EstimatorOptions(TrainOptions, OutputOptions):
    """Each but `token` is a Param, and so can be tuned."""


class _Output(Params):
    model = Param(Params._dummy(), "model", "The model.")

    if TYPE_CHECKING:

        def __getattr__(self, option: str) -> Param[Any]: ...

    def _take(self, **values: Any) -> None:
        refuse_unknown(type(self).__name__, values, (param.name for param in self.params))
        inference_options(values.get("inference_options") or {}, owner="inference_options")
        self._setDefault(output_column="prediction")
        self._set(**{name: value for name, value in values.items() if value is not None})

    def _given(self, *names: str) -> dict[str, Any]:
        return {name: self.getOrDefault(name) for name in names if self.isDefined(name)}


@spells_out_options
class Transformer(ml.Model, _Output, MLWritable, MLReadable):
    """Adds a column of predictions.

    Args:
        model: A model's handle, or a stored model's name such as "topics:2".
    """

    def __init__(self, model: Model | str | None = None, **options: Unpack[OutputOptions]) -> None:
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
        """Reads what `write` saved."""
        return DefaultParamsReader(cls)


@spells_out_options
class Estimator(ml.Estimator, _Output):
    """Trains a model on the DataFrame, stores it, and gives a Transformer for that version.

    Args:
        model: As in `Loom.train`.
    """

    def __init__(self, model: Model | str | None, **options: Unpack[EstimatorOptions]) -> None:
        super().__init__()
        self._token = options.pop("token", None)
        self._take(model=model, **options)
        # A teacher may be a name, which only a server can look up.
        plans.train_message(model, self._given(*_TRAIN_OPTIONS) | {"teacher": None, "teacher_options": None})

    def _fit(self, dataset: DataFrame) -> Transformer:
        with connect(dataset.sparkSession) as loom:
            base = self._given("model").get("model")
            model = loom.train(base, dataset, token=self._token, **self._given(*_TRAIN_OPTIONS)).wait()
        return Transformer(model, **self._given(*OutputOptions.__annotations__))


for _stage, _names in ((_Output, OutputOptions.__annotations__), (Estimator, _TRAIN_OPTIONS)):
    for _name in _names:
        setattr(_stage, _name, Param(Params._dummy(), _name, described(EstimatorOptions).get(_name, "")))
