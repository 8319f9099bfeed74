"""How a model was trained, kept with the model since its job may be deleted."""

from __future__ import annotations

import json
from typing import Any

from google.protobuf.message import Message

from sparkloom_server.coordinator.tenancy.job_records import Training


def provenance(part: Training, why_wider: str) -> str:
    """The JSON of ModelInfo.provenance."""
    data: dict[str, Any] = {}
    if part.snapshot:
        data["fingerprint"] = part.snapshot.training.fingerprint
        if part.snapshot.validation:
            data["validation_fingerprint"] = part.snapshot.validation.fingerprint
    return json.dumps(
        {
            "data": data | dict(sorted(part.counts.items())),
            "settings": _set_fields(part.settings or part.options),
            "model_options": _set_fields(part.model_spec.options),
            **({"why_wider": why_wider} if why_wider else {}),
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
