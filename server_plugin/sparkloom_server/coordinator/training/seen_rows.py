"""Handing a job the rows that its base was trained on, so that none of them validates it."""

from __future__ import annotations

from msgspec.structs import replace

from sparkloom_protos.rules import TASK_FILE
from sparkloom_protos.v1.training_pb2 import Train
from sparkloom_server.coordinator.tenancy.access import Access
from sparkloom_server.coordinator.tenancy.job_records import Snapshot, Training
from sparkloom_server.coordinator.tenancy.namespace import Namespace
from sparkloom_server.coordinator.tenancy.records import ModelRecord
from sparkloom_server.store.store import Files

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
        copied = namespace.store.put(snapshot.folder, namespace.store.stream(base.seen_rows))
        return replace(part, base_seen_rows=copied)
    if plan.options.validation_fraction:
        return replace(part, label_warnings=[*part.label_warnings, _UNKNOWN_ROWS])
    return part


def _downloaded_from(namespace: Namespace, files: Files) -> ModelRecord | None:
    weights = _weights(files)
    for model in namespace.models.readable() if weights else ():
        if model.seen_rows and not model.deleted_at and weights in map(_weights, model.every_files):
            return model
    return None


def _weights(files: Files) -> set[str]:
    """With any adapter's, so that a model is never taken for its base."""
    return {file.sha256 for name, file in files.items() if name.endswith(".safetensors")}
