"""The tasks, and `TASKS`, which finds each by its name on the command line."""

from sparkloom.tasks.base import Task
from sparkloom.tasks.text_classification import TextClassification

TASKS: dict[str, type[Task]] = {task._kind.replace("_", "-"): task for task in Task.__subclasses__()}

__all__ = ["TASKS", "Task", "TextClassification"]
