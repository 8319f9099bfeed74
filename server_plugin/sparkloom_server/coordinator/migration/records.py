"""Each kind of record, from its JSON in format 1 to its JSON now."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from pyspark.sql.connect.types import pyspark_types_to_proto_types
from pyspark.sql.types import MapType, StringType

from sparkloom_protos.errors import CorruptFileError
from sparkloom_server.coordinator.migration.job_data import with_current_data
from sparkloom_server.coordinator.migration.jobs import job_from_format_1
from sparkloom_server.store.layout import MODELS
from sparkloom_server.store.old_specs import current_spec
from sparkloom_server.store.store import Store

Json = dict[str, Any]

# Only format 1 has this key.
_SPEC = "blueprint"
# A query may select any field of this, and so gets as far as hearing why the function has no model.
_ANY_FIELDS = pyspark_types_to_proto_types(MapType(StringType(), StringType())).SerializeToString()


def job(store: Store, folder: str, old: Json) -> Json:
    return job_from_format_1(with_current_data(store, _with_spec(old))) if _SPEC in old else old


def model(store: Store, folder: str, old: Json) -> Json:
    if _SPEC not in old:
        return old
    # These, and "merged", may lack settings or be merged in too few bits. They are made again when needed.
    exports = {
        name: files for name, files in old.get("exports", {}).items() if name not in ("onnx", "mlflow")
    }
    return _with_spec(old) | {"exports": exports}


def alias(store: Store, folder: str, old: Json) -> Json:
    """Only its owner could change it."""
    owner = _owner(store, folder)
    changes = [
        each | {key: each.get(key) or owner for key in ("tenant", "person")} for each in old["history"]
    ]
    return old | {"history": changes}


def function(store: Store, folder: str, old: Json) -> Json:
    return old | {"returns": old.get("returns") or _ANY_FIELDS}


def _with_spec(old: Json) -> Json:
    old["model_spec"] = current_spec(old.pop(_SPEC))
    return old


def _owner(store: Store, folder: str) -> str:
    """The folder's name holds only a hash of it."""
    for name in store.list(f"{folder}/{MODELS}"):
        with suppress(CorruptFileError):
            if owner := store.read_json(f"{folder}/{MODELS}/{name}", Json).get("owner"):
                return owner
    return ""
