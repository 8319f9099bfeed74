"""The classes that a job's model will have, or else the scale of its targets."""

from __future__ import annotations

from typing import Any

import pyarrow as pa

from sparkloom_server.coordinator.labels.data_labels import data_labels, doubts_about
from sparkloom_server.coordinator.labels.head_matching import LabelChoice, match_head, match_one_output
from sparkloom_server.coordinator.labels.target_scale import for_regression, unscaled_warnings
from sparkloom_server.coordinator.tenancy.job_parts import Snapshot
from sparkloom_server.tasks.base import TrainableTask
from sparkloom_server.tasks.heads.kinds import MULTI_LABEL, REGRESSION, SINGLE_LABEL
from sparkloom_server.tasks.labels import Labels, class_type


def choose_labels(
    task: TrainableTask[Any], stored: Labels | None, snapshot: Snapshot, given: Any
) -> LabelChoice:
    """`stored` are the base model's, if it is a stored one. `given` is the task's message as the user sent
    it. This settles what the labels' values, rather than their type, decide in `task.spec`."""
    schema, summary = snapshot.arrow_schema, snapshot.label_summary
    head, counts = _head_labels(task, stored), dict(snapshot.classes)
    problem, head_problem = getattr(task.spec, "problem_type", ""), task.folder.config.get("problem_type")
    one_output = bool(problem and head and len(head) == 1 and head_problem != MULTI_LABEL)
    if problem == REGRESSION:
        undecided = one_output and not given.problem_type and not head_problem
        floats = pa.types.is_floating(schema.field("label").type)
        if not (undecided and floats and summary.count and summary.only_0_and_1):
            return for_regression(summary, None if one_output else head, inferred=not given.problem_type)
        # A cross-encoder's labels are often the floats 0.0 and 1.0.
        task.spec.problem_type = problem = SINGLE_LABEL
        counts = {0.0: summary.count - int(summary.total), 1.0: int(summary.total)}
    role = task.class_role()
    if role is None:
        return LabelChoice(warnings=unscaled_warnings(task, summary))

    _drop_outgrown_label_names(task, head, snapshot)
    found = data_labels(
        counts,
        class_type(schema.field(role)),
        snapshot.class_names,
        list(getattr(task.spec, "label_names", ())),
        summary if problem == MULTI_LABEL else None,
        per_token=getattr(task, "logits_per_token", False),
    )
    if one_output:
        choice = match_one_output(found, stored, single_label=problem == SINGLE_LABEL)
    else:
        # Without label_names, as in a CustomTask, the user would have no way to keep the labels.
        trusted = bool(head and head.counts) or not hasattr(given, "label_names")
        choice = match_head(found, _numbered(head, found.labels) if stored else head, keep_if_any=trusted)
    if choice.labels and choice.labels.multi_hot and choice.labels.are_bare_numbers:
        choice.notes.append("The labels are multi-hot, so each position is a class. label_names names them.")
    choice.warnings += [*snapshot.warnings, *doubts_about(found)]
    return choice


def _head_labels(task: TrainableTask[Any], stored: Labels | None) -> Labels | None:
    """None if the base model has no head for this task."""
    config = task.folder.read_json("config.json") or {}
    comparable = task.architectures and config.get("architectures")
    has_head = task.recognises(config, task.folder.names) if comparable else "id2label" in config
    if not has_head or task.folder.options.from_scratch:
        return None
    labels = Labels.from_config(config)
    # Only the record knows their type.
    return stored if stored and len(stored) == len(labels) else labels


def _numbered(head: Labels | None, data: Labels) -> Labels | None:
    """An uploaded head's LABEL_0 and LABEL_1 are the data's 0 and 1, unless the data counts from 1."""
    if head and head.are_placeholders and data.numbers and data.numbers != list(range(1, len(head) + 1)):
        return Labels([*range(len(head))], "int64")
    return head


def _drop_outgrown_label_names(task: TrainableTask[Any], head: Labels | None, snapshot: Snapshot) -> None:
    """A stored model's task brings its label_names along. They must not stop the data from adding one."""
    label_names = getattr(task.spec, "label_names", ())
    if head and label_names and set(label_names) == set(head.names):
        named = snapshot.class_names if head.goes_by_name(snapshot.class_names) else []
        if {*named, *(label for label, _ in snapshot.classes if isinstance(label, str))} - set(label_names):
            task.spec.ClearField("label_names")
