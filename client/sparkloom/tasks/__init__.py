"""Each task is a class in any module here. `TASKS` finds it by its name on the command line."""

import importlib
import pkgutil
from typing import Any

from sparkloom.display.summaries import task_name
from sparkloom.tasks.base import Task
from sparkloom_protos.v1 import tasks_pb2

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")

TASKS = {kind.replace("_", "-"): task for kind, task in sorted(Task._kinds().items())}


def class_of(task: tasks_pb2.Task) -> type[Task]:
    """The class that has the task's traits. A task of a newer server has the usual ones."""
    return TASKS.get(task_name(task), Task)._for(spec_of(task))


def spec_of(task: tasks_pb2.Task) -> Any:
    return getattr(task, task.WhichOneof("kind") or "", None)


def roles_of(task: tasks_pb2.Task) -> dict[str, str]:
    """From each column that training reads to its role."""
    return class_of(task)._columns_in(spec_of(task))
