"""Turns the arguments of `train` into its protocol message, without the data."""

from __future__ import annotations

import numbers
import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from sparkloom.model import Model
from sparkloom.options.lora import LoRA
from sparkloom.options.messages import as_json, build, refuse_unknown
from sparkloom.options.optimizers import AdamW, Optimizer
from sparkloom.options.strategies import Strategy
from sparkloom.options.training_arguments import options_from
from sparkloom.options.user_code import to_code
from sparkloom.tasks import Task
from sparkloom.training_options import Hooks, HubOptions, ModelChanges, Settings, TrainOptions
from sparkloom_protos.errors import PlanError
from sparkloom_protos.v1 import models_pb2, tasks_pb2, training_pb2, user_code_pb2

TRAIN_OPTIONS = tuple(TrainOptions.__annotations__)
_OF_OPTIMIZER = {"learning_rate": "lr", "weight_decay": "weight_decay"}


def train_message(model: Any, options: Mapping[str, Any]) -> training_pb2.Train:
    refuse_unknown("train", options, TRAIN_OPTIONS)
    given = {name: value for name, value in options.items() if value is not None}
    if "training_arguments" in given:
        given = _over(options_from(given["training_arguments"]), given)
    if given.keys() & _OF_OPTIMIZER.keys():
        given["optimizer"] = _with_shorthands(given)
    if "bf16" in given:
        given["precision"] = _precision(given["bf16"], given.get("precision"))
    if "teacher" in given:
        given["teacher"] = _teacher(given["teacher"], given.get("teacher_options", {}))
    elif "teacher_options" in given:
        raise PlanError("teacher_options needs a teacher.")

    def among(group: Any) -> dict[str, Any]:
        return {name: given[name] for name in group.__annotations__ if name in given}

    if "optimizer" in given and "optimizer_fn" in given:
        raise PlanError("optimizer_fn creates the optimizer itself. Leave out optimizer and learning_rate.")
    if "task" not in given and not isinstance(model, Model):
        raise PlanError("train needs a task, such as task=sl.TextClassification(text='body', label='topic').")
    values = {
        "model": None if model is None else model_source(model, **among(HubOptions)),
        "task": task_message(given["task"]) if "task" in given else model._info.task,
        "name": given.get("name"),
        "options": _training_options(among(Settings), given.get("validation")),
        "model_options": _model_options(among(ModelChanges), among(HubOptions) | {"revision": None}),
        "hooks": user_code_pb2.Hooks(**{name: to_code(name, code) for name, code in among(Hooks).items()}),
    }
    return build(training_pb2.Train, values, owner="train")


def task_message(task: Any) -> tasks_pb2.Task:
    return _instance("task", task, Task, "sl.TextClassification()")._within(tasks_pb2.Task)


def columns_named_by(task: Any) -> set[str]:
    """The columns of local data that are worth sending; empty where only the server can tell."""
    return set(task._columns_in(task._message())) if isinstance(task, Task) else set()


def refuse_path(model: Any) -> None:
    if isinstance(model, os.PathLike) or (isinstance(model, str) and model.startswith((".", "/", "~"))):
        raise PlanError(
            f"{os.fspath(model)!r} is a path. Name a folder on the cluster by its URI, such as "
            "file:///models/bert.",
            remedy="upload_model",
        )


def model_source(
    model: Any,
    *,
    revision: str | None = None,
    token: str | None = None,
    trust_remote_code: bool | None = None,
) -> models_pb2.ModelSource:
    values: dict[str, Any] = {"trust_remote_code": trust_remote_code}
    refuse_path(model)
    if isinstance(model, str) and "://" not in model:
        values["hub"] = build(
            models_pb2.HubModel, {"id": model, "revision": revision, "token": token}, owner="model"
        )
    elif revision is not None:
        raise PlanError("Only a hub model has a revision. For a stored one, use loom.model('name:version').")
    elif isinstance(model, str):
        values["folder_uri"] = model
    elif isinstance(model, Model):
        values["stored"] = model._reference
    else:
        raise PlanError(
            f"A model is a hub id, a handle from loom.model, or a URI, not {type(model).__name__}."
        )
    return build(models_pb2.ModelSource, values, owner="model")


def _teacher(model: Any, options: Any) -> training_pb2.Teacher:
    _instance("teacher", model, Model, 'loom.model("large")')
    call = model._call("predict", dict(_instance("teacher_options", options, Mapping, '{"choices": [...]}')))
    return training_pb2.Teacher(model=call.model, options=call.options.SerializeToString())


def _over(arguments: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """An option passed by name overrides the TrainingArguments fields that conflict with it."""
    conflicts = {
        "optimizer": ("optimizer", *_OF_OPTIMIZER),
        "optimizer_fn": ("optimizer", *_OF_OPTIMIZER),
        "global_batch_size": ("batch_size",),
        "epochs": ("max_steps",),
        "precision": ("bf16",),
    }
    replaced = {other for name in given for other in conflicts.get(name, ())}
    return {name: value for name, value in arguments.items() if name not in replaced} | given


def _with_shorthands(given: dict[str, Any]) -> Optimizer:
    optimizer = _instance("optimizer", given.get("optimizer", AdamW()), Optimizer, "sl.AdamW(lr=2e-4)")
    for name, field in _OF_OPTIMIZER.items():
        if name in given:
            if getattr(optimizer, field) is not None:
                raise PlanError(f"Give {name}, or {field} in the optimizer, not both.")
            optimizer = replace(optimizer, **{field: given[name]})
    return optimizer


def _precision(bf16: Any, precision: Any) -> Any:
    """A quantized base computes in bf16, so bf16=True leaves "int8" and "int4" as they are."""
    if not isinstance(bf16, bool):
        raise PlanError(f"bf16 must be True or False, not {bf16!r}.")
    if precision == ("fp32" if bf16 else "bf16"):
        raise PlanError(f'bf16={bf16} and precision="{precision}" contradict each other. Leave one out.')
    return "bf16" if bf16 and precision in (None, "auto") else precision


def _training_options(values: dict[str, Any], validation: Any) -> training_pb2.TrainingOptions:
    if "optimizer" in values:
        optimizer = _instance("optimizer", values["optimizer"], Optimizer, "sl.AdamW(lr=2e-4)")
        values["optimizer"] = optimizer._within(training_pb2.Optimizer)
    if "strategy" in values:
        strategy = _instance("strategy", values["strategy"], Strategy, "sl.FedAvg()")
        values["strategy"] = strategy._within(training_pb2.Strategy)
    if isinstance(validation, numbers.Real):
        if validation <= 0 or not validation < 1:
            raise PlanError(f"validation must be a fraction between 0 and 1, or a table, not {validation!r}.")
        values["validation_fraction"] = validation
    return build(training_pb2.TrainingOptions, values, owner="train")


def _model_options(values: dict[str, Any], access: dict[str, Any]) -> training_pb2.ModelOptions:
    for name in values.keys() & {"config_overrides", "tokenizer_options"}:
        values[name] = as_json(name, values[name])
    if "tokenizer" in values:
        values["tokenizer"] = model_source(values["tokenizer"], **access)
    if "lora" in values:
        values["lora"] = _instance("lora", values["lora"], LoRA, "sl.LoRA(r=8)")._message()
    return build(training_pb2.ModelOptions, values, owner="train")


def _instance(name: str, value: Any, kind: Any, example: str) -> Any:
    if not isinstance(value, kind):
        raise PlanError(f"{name} must be an object such as {example}, not {value!r}.")
    return value
