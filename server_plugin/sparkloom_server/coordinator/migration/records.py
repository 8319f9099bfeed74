"""Each kind of record, from its JSON in format 1 to its JSON now."""

from __future__ import annotations

import base64
from contextlib import suppress
from typing import Any

import pyarrow as pa
from pyspark.errors import PySparkException
from pyspark.sql.connect.types import pyspark_types_to_proto_types
from pyspark.sql.types import MapType, StringType

from sparkloom_protos.errors import CorruptFileError
from sparkloom_server.coordinator.migration.job_data import with_current_data
from sparkloom_server.coordinator.scoring.keys import SPARK_SCHEMA, with_key_types
from sparkloom_server.spark_versions import spark_type
from sparkloom_server.store.layout import MODELS
from sparkloom_server.store.old_specs import current_spec
from sparkloom_server.store.store import Store

Json = dict[str, Any]

# Only format 1 has this key.
_SPEC = "blueprint"
_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "chat_template.json")
_STRATEGY_DEFAULTS: dict[str, Json] = {
    "allreduce": {},
    "fedavg": {"sync_every": 0, "lr_factor": 1.0},
    "diloco": {"sync_every": 16, "outer_lr": 1.0, "outer_momentum": 0.5},
    "fedadam": {"sync_every": 16, "outer_lr": 0.01, "betas": [0.9, 0.99], "tau": 1e-3},
}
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


def job_from_format_1(old: Json) -> Json:
    """The record and its one part each get every field. Decoding keeps those that belong there."""
    kind, part = ("score", _scoring(old)) if old.get("scoring") else ("train", _training(old))
    part["ended"] = old["status"] == "succeeded"
    return old | {"kind": kind, "person": old.get("person") or old["owner"], "parts": [part]}


def _scoring(old: Json) -> Json:
    if snapshot := old["snapshot"]:
        schema = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(snapshot["schema"])))
        # A key that has no type in Spark could not be written then either.
        with suppress(PySparkException):
            if SPARK_SCHEMA not in (schema.metadata or {}):
                key = dict(zip(old["scoring"]["key"], map(spark_type, schema.types), strict=False))
                snapshot["schema"] = with_key_types(schema, key).serialize().to_pybytes()
    return old | old["scoring"] | {"step": "scoring"}


def _training(old: Json) -> Json:
    options, settings, hooks = old["options"], old["settings"], old["model_spec"].get("hooks", {})
    if {"causal_lm", "preference"} & old["model_spec"]["task"].keys():
        # With these, a vision-language model would now open whole, and no longer fit the job's checkpoints.
        for name in _PROCESSOR_FILES:
            old["model_spec"]["files"].pop(name, None)
    if not old.get("profile"):
        old["profile"] = {"own_loss": "loss_fn" in hooks or "collate_fn" in hooks}
        _fix_defaults(old)
    if options.get("strategy") and not settings:
        _fix_strategy(options, own_optimizer="optimizer_fn" in hooks)
    for each in filter(None, (options, settings)):
        if each.pop("bf16", False) and each.get("precision") not in ("int8", "int4"):
            each["precision"] = "bf16"
    if settings:
        settings.setdefault("precision", "fp32")
    if old["prepared"]:
        later = "In the later rows that were used: "
        old["prepared"]["counted_later_rows"] = any(note.startswith(later) for note in old["notes"])
    return old | {"step": "training"}


def _fix_defaults(old: Json) -> None:
    """The first release had fixed ones. As options, they are never chosen anew."""
    options, workers = old["options"], old["workers"]
    options |= {"precision": "fp32", "epochs": options.get("epochs") or 3}
    [(name, optimizer)] = (options.get("optimizer") or {"adamw": {}}).items()
    options["optimizer"] = {name: {"lr": 1e-2 if name == "sgd" else 5e-5} | optimizer}
    if old["snapshot"] and not (options.get("batch_size") or options.get("global_batch_size")):
        rows = old["snapshot"]["training"]["rows"] * (1 - options.get("validation_fraction", 0))
        seen = options["epochs"] * old["counts"].get("examples", rows)
        steps = seen / (32 * workers * options.get("gradient_accumulation_steps", 1))
        options["batch_size"] = 32 if steps >= 2000 and "max_steps" not in options else max(1, 32 // workers)


def _fix_strategy(options: Json, *, own_optimizer: bool) -> None:
    """A named strategy had fixed defaults, and changed nothing else. A waiting job keeps those."""
    [(name, strategy)] = options["strategy"].items()
    options["strategy"] = {name: _STRATEGY_DEFAULTS[name] | strategy}
    options.setdefault("lr_scaling", "none")
    [(name, optimizer)] = (options.get("optimizer") or {"adamw": {}}).items()
    if name in ("adam", "adamw"):
        options["optimizer"] = {name: {"betas": [0.9, 0.999]} | optimizer}
    if "lr" in optimizer or name == "sgd" or own_optimizer:
        options.setdefault("warmup_steps", 0)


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
