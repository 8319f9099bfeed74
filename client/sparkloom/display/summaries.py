"""Summaries of jobs and models, as plain values for terminals, notebooks and model cards."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from datetime import datetime, timezone
from typing import Any

from google.protobuf.message import Message

from sparkloom.display.text import amount, cell, duration, one_line
from sparkloom.options.messages import as_dict
from sparkloom_protos.v1.jobs_pb2 import JobInfo, LogLine
from sparkloom_protos.v1.models_pb2 import ModelInfo, Storage, StoredPart
from sparkloom_protos.v1.tasks_pb2 import Task

_FAILURE_WIDTH, _METRICS_SHOWN = 80, 2
_COMMIT = re.compile(r"@([0-9a-f]{7})[0-9a-f]{33}$")


def moment(seconds: float) -> datetime:
    return datetime.fromtimestamp(round(seconds), timezone.utc)


def task_name(task: Task) -> str:
    return str(task.WhichOneof("kind")).replace("_", "-")


def model_title(model: ModelInfo) -> str:
    return f"{model.name}:{model.version}" if model.name else model.base_model


def full_name(model: ModelInfo) -> str:
    """The name under which other tenants open it. A server without tokens has no owners."""
    return f"{model.owner}/{model_title(model)}".removeprefix("/")


def short_commit(source: str) -> str:
    return _COMMIT.sub(r"@\1", source)


def without_commit(source: str) -> str:
    return _COMMIT.sub("", source)


def settings_of(settings: Message) -> dict[str, Any]:
    """With the optimizer and the strategy each as its `name` and its options."""
    values = as_dict(settings)
    for key in ("optimizer", "strategy"):
        for name, options in values.get(key, {}).items():
            values[key] = {"name": name, **options}
    return values


def step_unit(job: JobInfo) -> str:
    if job.HasField("cascade") and not job.cascade.HasField("spared_rows"):
        return "prediction"
    return "row" if job.output else "step"


def job_row(job: JobInfo) -> dict[str, Any]:
    return {
        "id": job.id,
        "name": job.name,
        "owner": job.owner,
        "person": job.person,
        "kind": job.kind,
        "status": job.status,
        "step": job.step,
        "total_steps": job.total_steps,
        "loss": job.loss if job.HasField("loss") else None,
        "created_at": moment(job.created_at),
        "run_seconds": job.run_seconds if job.HasField("run_seconds") else None,
        "failure": job.failure.message or None,
    }


def job_line(job: JobInfo) -> dict[str, Any]:
    """Its row, for a person to read in a table."""
    row = job_row(job)
    return {
        **{name: row[name] for name in ("id", "name", "owner", "person", "status")},
        "progress": f"{job.step}/{job.total_steps}" if job.total_steps else "",
        "loss": row["loss"],
        "created_at": row["created_at"],
        "duration": duration(job.run_seconds) if job.HasField("run_seconds") else "",
        "failure": one_line(job.failure.message, _FAILURE_WIDTH),
    }


def job_details(job: JobInfo) -> dict[str, Any]:
    return {
        **job_row(job),
        "finished_at": moment(job.finished_at) if job.HasField("finished_at") else None,
        "activity": job.activity,
        "base_model": job.base_model,
        "model": model_title(job.model) if job.HasField("model") else None,
        "metrics": dict(sorted(job.model.metrics.items())),
        "counts": dict(sorted(job.counts.items())),
        "exchange": job.exchange,
        **({"output": job.output} if job.output else {}),
    }


def log_line(line: LogLine) -> str:
    return f"{moment(line.at):%Y-%m-%d %H:%M:%S} {line.source}: {line.text}"


def model_row(model: ModelInfo) -> dict[str, Any]:
    return {
        "name": model.name,
        "version": model.version or None,
        "owner": model.owner,
        "task": task_name(model.task),
        "size_bytes": model.size_bytes,
        "created_at": moment(model.created_at),
        "base_model": model.base_model,
        "aliases": list(model.aliases),
        "metrics": dict(sorted(model.metrics.items())),
    }


def model_line(model: ModelInfo) -> dict[str, Any]:
    """Its row, for a person to read in a table."""
    row = model_row(model)
    # The loss says least about a model, so it is the first to go.
    names = sorted(model.metrics, key=lambda name: (name == "loss", name))
    metrics = [f"{name} {cell(model.metrics[name])}" for name in names[:_METRICS_SHOWN]]
    return {
        **{name: row[name] for name in ("name", "version", "owner")},
        "aliases": cell(row["aliases"]),
        "task": row["task"],
        "metrics": ", ".join(metrics + ["..."] * (len(names) > _METRICS_SHOWN)),
        "size": amount(model.size_bytes),
        "created_at": row["created_at"],
        "base_model": short_commit(model.base_model),
    }


def model_details(model: ModelInfo) -> dict[str, Any]:
    return {
        **model_row(model),
        "job_id": model.job_id or None,
        "input_columns": list(model.input_columns),
        "labels": json.loads(model.labels or "[]"),
        "shared_with": list(model.shared_with),
        "has_adapter": model.has_adapter,
    }


def storage_values(storage: Storage) -> dict[str, Any]:
    def values(part: StoredPart) -> dict[str, Any]:
        return {"kind": part.kind, "name": part.name or None, "size_bytes": part.size_bytes}

    return {
        "stored_bytes": sum(part.size_bytes for part in storage.parts),
        "quota_bytes": storage.quota_bytes or None,
        "parts": list(map(values, storage.parts)),
        "uncounted": list(map(values, storage.uncounted)),
    }


def without_needless_columns(lines: list[dict[str, Any]], *, owners: bool = False) -> list[dict[str, Any]]:
    """Those that are empty, a lone owner unless `owners` are wanted, and a person who repeats the owner."""
    needed = {name for line in lines for name, value in line.items() if value not in (None, "")}
    if not owners and len({line["owner"] for line in lines}) < 2:
        needed.discard("owner")
    if all(line.get("person") == line["owner"] for line in lines):
        needed.discard("person")
    return [{name: value for name, value in line.items() if name in needed} for line in lines]


def round_row(entry: Mapping[str, Any]) -> dict[str, Any]:
    """From an entry of `Job.history`."""
    shown = {name: entry[name] for name in ("step", "epoch", "loss", "examples_per_second")}
    return shown | {f"eval_{name}": value for name, value in entry["metrics"].items()}
