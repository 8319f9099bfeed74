"""How a model was trained, kept with the model since its job may be deleted."""

from __future__ import annotations

import json
from typing import Any

from google.protobuf.message import Message

from sparkloom_server.coordinator.tenancy.job_records import JobRecord


def provenance(job: JobRecord, known: str = "") -> str:
    """The JSON of ModelInfo.provenance. `known` is JSON too, of what was found in storing the model."""
    data: dict[str, Any] = {}
    if job.snapshot:
        data["fingerprint"] = job.snapshot.training.fingerprint
        if job.snapshot.validation:
            data["validation_fingerprint"] = job.snapshot.validation.fingerprint
    return json.dumps(
        {
            "data": data | dict(sorted(job.counts.items())),
            "settings": _set_fields(job.settings or job.options),
            "model_options": _set_fields(job.model_spec.options),
            **json.loads(known or "{}"),
        }
    )


def _set_fields(value: Any) -> Any:
    """Unlike protobuf's own JSON, which writes 64-bit integers as strings."""
    if not isinstance(value, Message):
        return value if isinstance(value, str | int | float) else list(value)
    fields = {
        field.name: _set_fields(item) for field, item in value.ListFields() if not isinstance(item, bytes)
    }
    if value.DESCRIPTOR.name in ("Optimizer", "Strategy"):
        return next(({"name": name, **options} for name, options in fields.items()), {})
    return fields
