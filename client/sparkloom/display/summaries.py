"""Summaries of jobs and models, as plain values for terminals, notebooks and model cards."""

from __future__ import annotations

import json
from collections.abc import Mapping
from datetime import datetime, timezone
from typing import Any

from google.protobuf.message import Message

from sparkloom.options.messages import as_dict
from sparkloom_protos.v1.jobs_pb2 import JobInfo, LogLine
from sparkloom_protos.v1.models_pb2 import ModelInfo
from sparkloom_protos.v1.tasks_pb2 import Task


def moment(seconds: float) -> datetime:
    return datetime.fromtimestamp(round(seconds), timezone.utc)


def task_name(task: Task) -> str:
    return str(task.WhichOneof("kind")).replace("_", "-")


def model_title(model: ModelInfo) -> str:
    return f"{model.name}:{model.version}" if model.name else model.base_model


def full_name(model: ModelInfo) -> str:
    """The name under which other tenants open it. A server without tokens has no owners."""
    return f"{model.owner}/{model_title(model)}".removeprefix("/")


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
        "status": job.status,
        "step": job.step,
        "total_steps": job.total_steps,
        "loss": job.loss if job.HasField("loss") else None,
        "created_at": moment(job.created_at),
    }


def job_details(job: JobInfo) -> dict[str, Any]:
    return {
        **job_row(job),
        "finished_at": moment(job.finished_at) if job.HasField("finished_at") else None,
        "activity": job.activity,
        "failure": job.failure.message or None,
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
    }


def model_details(model: ModelInfo) -> dict[str, Any]:
    return {
        **model_row(model),
        "job_id": model.job_id or None,
        "input_columns": list(model.input_columns),
        "labels": json.loads(model.labels or "[]"),
        "aliases": list(model.aliases),
        "shared_with": list(model.shared_with),
        "has_adapter": model.has_adapter,
        "metrics": dict(sorted(model.metrics.items())),
    }


def without_lone_owner(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Also without the person, where that only repeats the owner."""
    needless = {
        "owner": len({row["owner"] for row in rows}) < 2,
        "person": all(row.get("person") == row["owner"] for row in rows),
    }
    return [{name: value for name, value in row.items() if not needless.get(name)} for row in rows]


def round_row(entry: Mapping[str, Any]) -> dict[str, Any]:
    """From an entry of `Job.history`."""
    shown = {name: entry[name] for name in ("step", "epoch", "loss", "examples_per_second")}
    return shown | {f"eval_{name}": value for name, value in entry["metrics"].items()}
