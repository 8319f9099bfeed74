"""Splitting a job's rows, so that none which it or its base is trained on validates it."""

from __future__ import annotations

from functools import partial

from msgspec.structs import replace

from sparkloom_protos.errors import DataError, NotFoundError
from sparkloom_protos.rules import TASK_FILE
from sparkloom_protos.v1.models_pb2 import ModelRef
from sparkloom_protos.v1.training_pb2 import Train
from sparkloom_server.coordinator.spark.stages import Stages
from sparkloom_server.coordinator.tenancy.access import Access
from sparkloom_server.coordinator.tenancy.job_parts import Snapshot, Training
from sparkloom_server.coordinator.tenancy.namespace import Namespace
from sparkloom_server.coordinator.tenancy.records import ModelRecord
from sparkloom_server.coordinator.training.progress import Progress
from sparkloom_server.executor.channel import Channel
from sparkloom_server.store.store import Files, StoredFile
from sparkloom_server.tasks.registry import kind_of
from sparkloom_server.training.data.split import RowsToSplit, Split, split_rows

# More are left to an executor, as their keys are sorted in memory. With these, a stage would take longer.
_MOST_OWN_ROWS = 1_000_000
_SEEN_ROW_BYTES = 16
_UNKNOWN_ROWS = (
    "The base model comes from another tenant, another store or an earlier release, which has kept no record "
    "of its rows for you. If it was trained on some of this table, the validation metrics may be too good. "
    "Pass a table of new rows as validation."
)


def with_seen_rows(part: Training, access: Access, plan: Train, snapshot: Snapshot) -> Training:
    """Not those of another tenant's model, whose rows a job's counts would then give away."""
    if plan.model_options.from_scratch:
        return part
    files, namespace = part.model_spec.files, access.namespace
    home, stored = access.model(plan.model.stored) if plan.model.HasField("stored") else (None, None)
    if stored and stored.job_id:
        base = stored if home is namespace else None
    elif TASK_FILE in files:
        base = _downloaded_from(namespace, files)
    else:
        return part
    if base and base.seen_rows:
        copied = namespace.store.copy(base.seen_rows, snapshot.folder)
        return replace(part, base_seen_rows=copied)
    if plan.options.validation_fraction:
        return replace(part, label_warnings=[*part.label_warnings, _UNKNOWN_ROWS])
    return part


def seen_rows_of(access: Access, reference: ModelRef) -> StoredFile | None:
    """None if they are not known to the caller. Another tenant's model must not give its rows away."""
    home, model = access.model(reference)
    if model.job_id:
        return model.seen_rows if home is access.namespace else None
    original = _downloaded_from(access.namespace, model.model_spec.files)
    return original.seen_rows if original else None


def _downloaded_from(namespace: Namespace, files: Files) -> ModelRecord | None:
    weights = _weights(files)
    for model in namespace.models.readable() if weights else ():
        if model.seen_rows and not model.deleted_at and weights in map(_weights, model.every_files):
            return model
    return None


def _weights(files: Files) -> set[str]:
    """With any adapter's, so that a model is never taken for its base."""
    return {file.sha256 for name, file in files.items() if name.endswith(".safetensors")}


def split_snapshot(step: Progress, stages: Stages, snapshot: Snapshot, folder: str) -> Split:
    if snapshot.keys is None:
        raise NotFoundError("That job's data cannot be used again. Submit the data itself.")
    part, labels = step.part, step.part.model_spec.labels
    multi_hot = bool(labels and labels.multi_hot and snapshot.label_summary.ones)
    wanted = RowsToSplit(
        snapshot.keys,
        part.options.validation_fraction,
        kind_of(part.model_spec.task),
        snapshot.validation_keys,
        part.base_seen_rows,
        list(enumerate(snapshot.label_summary.ones)) if multi_hot else snapshot.classes if labels else [],
        multi_hot,
    )
    rows = sum(table.rows for table in (snapshot.keys, snapshot.validation_keys) if table)
    rows += part.base_seen_rows.size // _SEEN_ROW_BYTES if part.base_seen_rows else 0
    if rows <= _MOST_OWN_ROWS:
        split = split_rows(wanted, folder, step.store)
    else:
        step.job.activity = "splitting the data"
        [split] = stages.run([partial(_split_on_executor, wanted, folder)], Split)
    if wanted.fraction and not split.held_rows:
        reason = "The base model was trained on every row" if split.known_rows else "All the rows are equal"
        raise DataError(
            f"{reason}, so none can be held out for validation. Add new rows, pass a table of other rows as "
            "validation, or leave validation out."
        )
    return split


def _split_on_executor(wanted: RowsToSplit, folder: str, channel: Channel) -> Split:
    return split_rows(wanted, folder, channel.store)


def split_notes(split: Split, snapshot: Snapshot, fraction: float) -> tuple[list[str], list[str]]:
    """Notes, and warnings."""
    if split.overlap and snapshot.validation:
        return [], [
            f"{split.overlap:,} of the {snapshot.validation.rows:,} validation rows have the same input as a "
            "row that this model or its base is trained on, so the validation metrics may be too good. "
            "Remove them from the validation table."
        ]
    if not fraction:
        return [], []
    rows = snapshot.training.rows
    text = f"Held out {split.held_rows:,} of {rows:,} rows for validation."
    if split.known_rows:
        text += f" The {split.known_rows:,} that the base model was trained on stay in training."
    if split.held_rows < int(fraction * rows / 2):
        return [], [f"{text} That is less than half of what validation={fraction:g} asks for."]
    return [text], []
