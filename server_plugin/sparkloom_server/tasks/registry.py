"""Finding a task: a module in this folder or one below, named as its field in the Task message."""

from __future__ import annotations

import importlib.util
import pkgutil
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

from sparkloom_protos.errors import PlanError
from sparkloom_protos.v1 import tasks_pb2
from sparkloom_server import tasks
from sparkloom_server.tasks.base import InferenceTask


@cache
def task_class(kind: str) -> type[InferenceTask[Any]]:
    folders = [each.name for each in pkgutil.iter_modules(tasks.__path__) if each.ispkg]
    names = (".".join([tasks.__name__, *folder, kind]) for folder in [(), *zip(folders)])
    return importlib.import_module(next(filter(importlib.util.find_spec, names))).TASK


def kind_of(message: tasks_pb2.Task) -> str:
    kind = message.WhichOneof("kind")
    if kind is None:
        raise PlanError("The plan names no task. Pass one, such as task=sl.TextClassification().")
    return kind


def embedder_of(message: tasks_pb2.Task) -> tasks_pb2.Task | None:
    """The task of the embedding model that this one is built on, if it has one."""
    spec = getattr(message, message.WhichOneof("kind") or "", message)
    kind = "embedder" in spec.DESCRIPTOR.oneofs_by_name and spec.WhichOneof("embedder")
    return tasks_pb2.Task(**{kind: getattr(spec, kind)}) if kind else None


def infer_task(
    config: Mapping[str, Any], file_names: list[str], read_json: Callable[[str], Any] = lambda _: None
) -> tasks_pb2.Task:
    """The task that a pretrained model was made for."""
    # sentence-transformers has moved its settings from this key of the config to a file of their own.
    if settings := read_json("config_sentence_transformers.json"):
        config = {**config, "sentence_transformers": settings}
    # Later tasks first: a sentence-transformers model may also name a plain architecture.
    for kind in reversed([field.name for field in tasks_pb2.Task.DESCRIPTOR.fields]):
        if task_class(kind).recognises(config, file_names):
            return tasks_pb2.Task(**{kind: {}})
    raise PlanError("The model's config does not say what it is for.", remedy="name_task")
