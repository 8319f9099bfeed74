"""What an MLflow model needs beside its weights: a signature, our code, and the packages that it imports.

The server makes these, because a client may have another release, and has no torch to take a version from.
"""

from __future__ import annotations

import io
import json
import platform
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import pyarrow as pa
from packaging.requirements import Requirement
from packaging.version import Version

import sparkloom_protos
import sparkloom_server
from sparkloom_protos.errors import SetupError
from sparkloom_protos.v1.inference_pb2 import InferenceOptions
from sparkloom_server.inference import mlflow_entry
from sparkloom_server.tasks.base import InferenceTask
from sparkloom_server.tasks.columns import NULLABLE_ROLES, is_list, is_text

FILE_ROLES = ("image", "audio")
_ENTRY = "sparkloom_mlflow_entry"
_ANY = {"type": "any"}
_CHAT = {"type": "array", "items": _ANY}
# A CustomTask's features may be numbers, lists or texts, and its record does not say which.
_INPUTS: dict[str, dict[str, Any]] = {
    **{role: {"type": "string"} for role in ("text", "text_pair", "question", "context")},
    **{role: {"type": "binary"} for role in FILE_ROLES},
    "messages": _CHAT,
}
_SCALARS = (
    (is_text, "string"),
    (pa.types.is_boolean, "boolean"),
    (pa.types.is_integer, "long"),
    (pa.types.is_floating, "double"),
    (pa.types.is_binary, "binary"),
    (pa.types.is_temporal, "datetime"),
)
# These run no model.
_LEFT_OUT = ("__pycache__", "coordinator", "gateway", "jvm", "launch")


def kit_for(task: InferenceTask[Any]) -> bytes:
    """A zip archive of kit.json and the folder `code`. The same contents give the same bytes."""
    description = {
        "loader_module": _ENTRY,
        "python": platform.python_version(),
        "requirements": _requirements(task),
        "signature": {"inputs": json.dumps(_inputs(task)), "outputs": json.dumps(_outputs(task))},
    }
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, data in (("kit.json", json.dumps(description).encode()), *_code()):
            archive.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


def _code() -> Iterator[tuple[str, bytes]]:
    yield f"code/{_ENTRY}.py", Path(mlflow_entry.__file__).read_bytes()
    for package in (sparkloom_protos, sparkloom_server):
        folder = Path(package.__path__[0])
        for file in sorted(folder.rglob("*")):
            name = file.relative_to(folder.parent)
            if file.is_file() and file.suffix != ".pyi" and set(name.parts).isdisjoint(_LEFT_OUT):
                yield f"code/carried/{name.as_posix()}", file.read_bytes()


def _requirements(task: InferenceTask[Any]) -> list[str]:
    extras = ["server"]
    extras += ["audio"] if "audio" in task.input_columns() else []
    extras += ["quantization"] if "quantization_config" in task.folder.config else []
    try:
        declared = list(map(Requirement, metadata.requires("sparkloom") or ()))
    except metadata.PackageNotFoundError:
        raise SetupError("The server cannot list Sparkloom's packages. Install it there with pip.") from None
    wanted = {
        each.name: str(each.specifier)
        for each in (*declared, Requirement("numpy"), Requirement("pandas"), Requirement("tokenizers"))
        if not each.marker or any(each.marker.evaluate({"extra": extra}) for extra in extras)
    }
    del wanted["pyspark"]
    for name in wanted:
        with suppress(metadata.PackageNotFoundError):
            # No index has a local version, such as 2.13.0+cpu, under its plain name.
            wanted[name] = f"=={Version(metadata.version(name)).public}"
    return sorted(name + versions for name, versions in wanted.items())


def _inputs(task: InferenceTask[Any]) -> list[dict[str, Any]]:
    usual = {} if task.reads_any_type else _INPUTS
    return [
        {**usual.get(role, _ANY), "name": column, "required": role not in NULLABLE_ROLES}
        for role, column in task.input_columns().items()
    ]


def _outputs(task: InferenceTask[Any]) -> list[dict[str, Any]]:
    kind = task.predictor(InferenceOptions()).output_type
    if pa.types.is_struct(kind):
        return [{**_described(field.type), "name": field.name, "required": True} for field in kind]
    return [{**_described(kind), "required": True}]


def _described(kind: pa.DataType) -> dict[str, Any]:
    """As MLflow writes the type of the Python values that the loader returns."""
    if is_list(kind):
        return {"type": "array", "items": _described(kind.value_type)}
    if pa.types.is_struct(kind):
        fields = {field.name: {**_described(field.type), "required": True} for field in kind}
        return {"type": "object", "properties": fields}
    return next(({"type": name} for fits, name in _SCALARS if fits(kind)), _ANY)
