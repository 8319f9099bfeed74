"""The one way to a task that can run the user's code. Only executors take it."""

from __future__ import annotations

from typing import Any, cast

from sparkloom_server.store.store import Store
from sparkloom_server.tasks.base import InferenceTask, trainable
from sparkloom_server.tasks.custom.hooks import HookedTask
from sparkloom_server.tasks.custom.unpickling import UserFunction
from sparkloom_server.tasks.model_spec import ModelSpec


def open_task(model_spec: ModelSpec, store: Store) -> InferenceTask[Any]:
    """No code is unpickled or imported until it is first called."""
    task = with_user_code(model_spec.plan(store))
    hooks = {field.name: UserFunction(field.name, code) for field, code in model_spec.hooks.ListFields()}
    return cast(InferenceTask[Any], HookedTask(trainable(task), **hooks)) if hooks else task


def with_user_code(task: InferenceTask[Any]) -> InferenceTask[Any]:
    task.open_code = UserFunction
    return task
