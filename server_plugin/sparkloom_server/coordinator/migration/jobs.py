"""A job's record, from its JSON in format 1 to its JSON now."""

from __future__ import annotations

import base64
from contextlib import suppress
from typing import Any

import pyarrow as pa
from pyspark.errors import PySparkException

from sparkloom_server.coordinator.scoring.keys import SPARK_SCHEMA, with_key_types
from sparkloom_server.spark_versions import spark_type

Json = dict[str, Any]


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
    if not old.get("profile"):
        old["profile"] = {"own_loss": "loss_fn" in hooks or "collate_fn" in hooks}
        _fix_defaults(old)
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
