from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sparkloom.options.user_code import to_code
from sparkloom.tasks.base import Task, input_column, training_column
from sparkloom.transport.spark import DataType
from sparkloom_protos.errors import PlanError
from sparkloom_protos.v1 import user_code_pb2

Columns = str | Sequence[str]


@dataclass(frozen=True, kw_only=True)
class CustomTask(Task):
    """Any torch module, on columns of numbers, arrays or Spark ML vectors.

    A function may be a callable, which is sent to the cluster, or "module:function", installed there.

    Attributes:
        model_fn: Makes the module, without arguments. Required.
        loss: "cross_entropy", "binary_cross_entropy", "mse", "l1", or a function from the module's
            output and the target to their mean loss. Required for training and evaluation.
        features: What the module is called with: a column, a list of columns to set side by side in one
            matrix, or a dict from each of forward's keywords to either.
        label: The column of targets. With None the target is the input, as for an autoencoder.
        output_schema: The type of a prediction, in Spark's DDL or as a DataType. By default it is a label
            and its score under "cross_entropy", and otherwise array<float>.
        output_fn: Turns the module's output for a batch into what `output_schema` describes.
    """

    model_fn: str | Callable[[], Any] | None = None
    loss: str | Callable[[Any, Any], Any] | None = None
    features: Columns | Mapping[str, Columns] = input_column("features", cells="numbers")  # noqa: RUF009
    label: str | None = training_column("label", cells="target")
    output_schema: str | DataType | None = None
    output_fn: str | Callable[[Any], Any] | None = None

    _message_type = user_code_pb2.CustomTask
    _kind = "custom_task"
    _has_base_model = False

    def _values(self) -> dict[str, Any]:
        made_already = hasattr(self.model_fn, "state_dict") and not isinstance(self.model_fn, type)
        if self.model_fn is None or made_already:
            raise PlanError("CustomTask needs model_fn, a function that makes the torch module when called.")
        named = self.features if isinstance(self.features, Mapping) else {None: self.features}
        if not named:
            raise PlanError("features must name at least one column.")
        schema = self.output_schema
        return {
            "model_fn": to_code("model_fn", self.model_fn),
            "features": [_argument(name, columns) for name, columns in named.items()],
            "label": self.label,
            **self._loss(),
            "output_schema": schema.simpleString() if isinstance(schema, DataType) else schema,
            "output_fn": None if self.output_fn is None else to_code("output_fn", self.output_fn),
        }

    @classmethod
    def _columns_in(cls, spec: Any) -> dict[str, str]:
        features = {column: "features" for argument in spec.features for column in argument.columns}
        return features | ({spec.label: "label"} if spec.HasField("label") else {})

    def _loss(self) -> dict[str, Any]:
        if self.loss is None or (isinstance(self.loss, str) and ":" not in self.loss):
            return {"loss_name": self.loss}
        return {"loss_code": to_code("loss", self.loss)}

    @classmethod
    def _prepare_inputs(cls, values: Sequence[Any]) -> Sequence[Any]:
        """Arrays of different number types do not make one column, but lists do."""
        return [value.tolist() if hasattr(value, "tolist") else value for value in values]


def _argument(name: Any, columns: Any) -> user_code_pb2.ModuleArgument:
    joined = isinstance(columns, list | tuple)
    names = list(columns) if joined else [columns]
    if not names or not all(isinstance(column, str) and column for column in names):
        raise PlanError(f"features must be a column's name, a list of them, or a dict, not {columns!r}.")
    if name is not None and not (isinstance(name, str) and name.isidentifier()):
        raise PlanError(f"The keys of features must be keywords of the module's forward, not {name!r}.")
    return user_code_pb2.ModuleArgument(name=name, columns=names, joined=joined)
