"""The task and the labels that travel with a model, into a download and into further training."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from sparkloom_protos import rules
from sparkloom_protos.errors import PlanError
from sparkloom_protos.rules import TASK_FILE
from sparkloom_protos.v1.tasks_pb2 import Task
from sparkloom_protos.v1.user_code_pb2 import Code
from sparkloom_server.models.model_folder import ModelFolder
from sparkloom_server.store import codec
from sparkloom_server.tasks.labels import Labels
from sparkloom_server.tasks.registry import embedder_of, kind_of, task_class

# The fields of tasks' messages that shape a prediction, unlike columns and the options of training.
_SHAPING = {
    *("max_length", "stride", "split_on_whitespace", "max_answer_length", "allow_no_answer"),
    *("prefix", "chat", "pooling", "normalize", "text_prompt", "pair_prompt", "truncate_dim"),
    *("language", "image_size", "max_image_size", "output_schema"),
}
# Those that name the outputs of a head, and so hold only as long as it is not trained further.
_NAMING = {"problem_type", "label_names", "labels"}


@dataclass(frozen=True)
class SavedTask:
    """The content of a download's TASK_FILE."""

    task: Task = field(default_factory=Task)
    labels: Labels | None = None
    # As in config.json. Someone may go on to save another model into the same folder.
    architectures: list[str] | None = None
    id2label: dict[str, Any] | None = None

    def task_for(self, given: Task) -> Task:
        """For a model that is used as it is. It has no kind if neither names one that can be used."""
        if given.WhichOneof("kind") is None:
            kind = self.task.WhichOneof("kind")
            # The file holds no code to build a module with.
            return self.task if kind and task_class(kind).has_base_model else given
        if embedder_of(self.task) and kind_of(given) == kind_of(self.task):
            # Only its columns can be changed.
            (task := copy.deepcopy(self.task)).MergeFrom(given)
            return task
        task = inheriting(given, self.task)
        if self._names_alike(given):
            own, saved = _spec(task), _spec(self.task)
            own.MergeFrom(type(own)(**_among(saved, _NAMING - _among(own, _NAMING).keys())))
            for argument, trained in zip(
                *(getattr(each, "features", ()) for each in (own, saved)), strict=False
            ):
                argument.dtype = argument.dtype or trained.dtype
        return task

    def labels_for(self, task: Task) -> Labels | None:
        return self.labels if self._names_alike(task) else None

    def _names_alike(self, task: Task) -> bool:
        if task.WhichOneof("kind") != self.task.WhichOneof("kind"):
            return False
        saved = _spec(self.task)
        return all(value == getattr(saved, name) for name, value in _among(_spec(task), _NAMING).items())


def saved_text(task: Task, labels: Labels | None, config: Mapping[str, Any]) -> str:
    """It tells nothing of the data but its labels."""
    labels = labels and replace(labels, counts=[])
    saved = SavedTask(_without_code(task), labels, config.get("architectures"), config.get("id2label"))
    return codec.encode(saved).decode()


def read_saved(folder: ModelFolder) -> SavedTask:
    """Empty if the folder has none, or has one of another model."""
    if TASK_FILE not in folder.names:
        return SavedTask()
    try:
        saved: SavedTask = codec.decode(folder.read(TASK_FILE), SavedTask)
        rules.check(saved.task)
        kind_of(saved.task)
        if saved.labels is not None:
            saved.labels.decode([0])
    except (ValueError, TypeError, IndexError, PlanError) as error:
        raise PlanError(f"The model's {TASK_FILE} cannot be read: {error}") from None
    config = folder.read_json("config.json") or {}
    if saved.architectures != config.get("architectures"):
        return SavedTask()
    # Anyone may have written the file, and a model's files never bring code by themselves.
    task = _without_code(saved.task)
    if saved.id2label == config.get("id2label"):
        return SavedTask(task, saved.labels)
    for name in _among(_spec(task), {"problem_type", "label_names"}):
        _spec(task).ClearField(name)
    return SavedTask(task)


def inheriting(given: Task, earlier: Task) -> Task:
    """`given`, with what shaped the earlier model's predictions wherever it names nothing itself."""
    merged, earlier = copy.deepcopy(given), embedder_of(earlier) or earlier
    if kind_of(given) == earlier.WhichOneof("kind"):
        own = _spec(merged)
        for name, value in shaping_settings(earlier).items():
            if not own.HasField(name):
                setattr(own, name, value)
    return merged


def shaping_settings(task: Task) -> dict[str, Any]:
    # Without such an option, max_length was only the size of a job's examples.
    unused = set() if task_class(kind_of(task)).length_option else {"max_length"}
    return _among(_spec(task), _SHAPING - unused)


def _spec(task: Task) -> Any:
    return getattr(task, kind_of(task))


def _among(spec: Any, names: set[str]) -> dict[str, Any]:
    return {each.name: value for each, value in spec.ListFields() if each.name in names}


def _without_code(task: Task) -> Task:
    plain = copy.deepcopy(task)
    for part in list(rules.walk(plain)):
        for each, value in part.ListFields():
            if isinstance(value, Code):
                part.ClearField(each.name)
    return plain
