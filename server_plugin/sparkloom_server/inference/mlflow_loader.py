"""Runs a model that `to_mlflow` registered, with the server's own code. Such models name this module."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from sparkloom_protos.columns import find_column
from sparkloom_protos.v1.inference_pb2 import InferenceOptions
from sparkloom_server.inference.engines.precisions import DEFAULT_PRECISION
from sparkloom_server.inference.loaded import with_engine
from sparkloom_server.inference.prediction import predict_rows
from sparkloom_server.models.model_folder import ModelFolder
from sparkloom_server.store import codec
from sparkloom_server.tasks.model_spec import SPEC_FILE, ModelSpec
from sparkloom_server.tasks.opening import with_user_code


class _Model:
    def __init__(self, folder: Path) -> None:
        spec: ModelSpec = codec.decode((folder / SPEC_FILE).read_bytes(), ModelSpec)
        files = ModelFolder.on_disk(folder)
        files.trust_remote_code = spec.trust_remote_code
        task = with_user_code(spec.task_in(files))
        self._task, self._engine = with_engine(task, "cpu", DEFAULT_PRECISION)

    def predict(self, model_input: Any, params: dict[str, Any] | None = None) -> Any:
        """A DataFrame with the prediction's fields, or a matrix of vectors."""
        predictions = predict_rows(
            self._task, self._engine, "predict", InferenceOptions(), self._inputs(model_input)
        )
        if pa.types.is_struct(predictions.type):
            return pd.DataFrame(
                dict(
                    zip(
                        predictions.type.names,
                        (each.to_pylist() for each in predictions.flatten()),
                        strict=True,
                    )
                )
            )
        return np.array(predictions.to_pylist(), object if predictions.null_count else None)

    def _inputs(self, given: Any) -> tuple[pa.Array, ...]:
        table = pd.DataFrame(given if isinstance(given, pd.DataFrame | dict) else {0: list(given)})
        if len(table.columns) > 1:
            names = list(map(str, table.columns))
            wanted = (find_column(name, names) for name in self._task.input_columns().values())
            table = table.set_axis(names, axis=1)[list(wanted)]
        return tuple(pa.array(column.astype(object), from_pandas=True) for _, column in table.items())


def _load_pyfunc(path: str) -> _Model:
    return _Model(Path(path))
