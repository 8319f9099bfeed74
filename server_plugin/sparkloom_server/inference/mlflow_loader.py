"""Runs a model that `to_mlflow` registered, with the server's own code. Such models name this module."""

from __future__ import annotations

import base64
import json
import warnings
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from sparkloom_protos.columns import find_column
from sparkloom_protos.errors import DataError
from sparkloom_protos.v1.inference_pb2 import InferenceOptions
from sparkloom_server.inference.finite import CheckedEngine
from sparkloom_server.inference.loaded import with_engine
from sparkloom_server.inference.mlflow_kit import FILE_ROLES
from sparkloom_server.inference.prediction import predict_rows
from sparkloom_server.models.engine import Engine
from sparkloom_server.models.model_folder import ModelFolder
from sparkloom_server.models.precision import Precision
from sparkloom_server.store import codec
from sparkloom_server.store.old_specs import current_spec
from sparkloom_server.tasks.base import InferenceTask
from sparkloom_server.tasks.columns import NULLABLE_ROLES
from sparkloom_server.tasks.model_spec import SPEC_FILE, ModelSpec
from sparkloom_server.tasks.opening import with_user_code
from sparkloom_server.tasks.text.local_backend import LocalBackend


class _Model:
    def __init__(self, folder: Path) -> None:
        stored = current_spec(json.loads((folder / SPEC_FILE).read_bytes()))
        spec: ModelSpec = codec.decode(codec.encode(stored), ModelSpec)

        @cache
        def load(precision: Precision) -> tuple[InferenceTask[Any], Engine]:
            files = ModelFolder.on_disk(folder, trust_remote_code=spec.trust_remote_code)
            return with_engine(with_user_code(spec.task_in(files)), "cpu", precision)

        self._task, engine = load(Precision.AUTO)
        self._backend = LocalBackend(self._task, CheckedEngine(engine, lambda: load(Precision.FP32)[1]))

    def predict(self, model_input: Any, params: dict[str, Any] | None = None) -> Any:
        """A DataFrame with the prediction's fields, or else an array with a row for each input."""
        predictions, errors, cut = predict_rows(
            self._task, self._backend, "predict", InferenceOptions(), self._inputs(model_input)
        )
        if cut.true_count:
            warnings.warn(
                f"{cut.true_count:,} row(s) were cut to fit the model's length limit.", stacklevel=2
            )
        if faults := errors.drop_null().to_pylist():
            warnings.warn(f"{len(faults):,} row(s) failed. For example: {faults[0]}", stacklevel=2)
        if pa.types.is_struct(predictions.type):
            fields = (each.to_pylist() for each in predictions.flatten())
            return pd.DataFrame(dict(zip(predictions.type.names, fields, strict=True)))
        values = predictions.to_pylist()
        try:
            return np.array(values)
        except ValueError:  # The rows differ in length, or some are null.
            return np.fromiter(values, object)

    def _inputs(self, given: Any) -> tuple[pa.Array, ...]:
        table, columns = _as_table(given), self._task.input_columns()
        names = list(map(str, table.columns))
        if len(names) > 1 and not isinstance(table.columns, pd.RangeIndex):
            present = set(map(str.casefold, names))
            wanted = [
                find_column(name, names)
                for role, name in columns.items()
                if role not in NULLABLE_ROLES or name.casefold() in present
            ]
            table = table.set_axis(names, axis=1)[wanted]
        if not columns.keys().isdisjoint(FILE_ROLES):
            table = table.astype(object).map(_as_file)
        return tuple(pa.array(column.astype(object), from_pandas=True) for _, column in table.items())


def _as_table(given: Any) -> pd.DataFrame:
    """A text, a file's bytes, a chat, a tuple of inputs or a dict of them is one row."""
    if isinstance(given, pd.DataFrame):
        return given
    if isinstance(given, dict) and not all(map(_is_one_value, given.values())):
        return pd.DataFrame(given)
    rows = [given] if isinstance(given, dict) or _is_one_value(given) else list(given)
    if rows and all(isinstance(row, dict | tuple) for row in rows):
        return pd.DataFrame(rows)
    return pd.DataFrame({0: rows})


def _as_file(value: Any) -> Any:
    """In JSON, as MLflow's server takes it, bytes are base64."""
    try:
        return base64.b64decode("".join(value.split()), validate=True) if isinstance(value, str) else value
    except ValueError:
        raise DataError("The model takes the bytes of a file, or those bytes in base64.") from None


def _is_one_value(value: Any) -> bool:
    if isinstance(value, list):
        return bool(value) and all(isinstance(each, dict) and "role" in each for each in value)
    return isinstance(value, str | bytes) or np.isscalar(value)


def _load_pyfunc(path: str) -> _Model:
    return _Model(Path(path))
