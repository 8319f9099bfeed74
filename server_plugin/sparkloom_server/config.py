"""The operator's settings: Spark properties under `spark.sparkloom.`, listed in docs/operations.md."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

import msgspec

from sparkloom_protos.errors import SetupError, suggest

PREFIX = "spark.sparkloom."

Positive = Annotated[float, msgspec.Meta(gt=0)]
NotNegative = Annotated[float, msgspec.Meta(ge=0)]
Count = Annotated[int, msgspec.Meta(ge=0)]


def default_store() -> str:
    data_home = Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local" / "share")
    return os.environ.get("SPARKLOOM_STORE") or str(data_home / "sparkloom")


class Config(msgspec.Struct, frozen=True, rename="camel"):
    store: str = msgspec.field(default_factory=default_store)
    python: str = ""
    allow_user_code: bool = False
    allow_remote_code: bool = False
    # Comma-separated folders or URIs that plans may read models and data sets from.
    allowed_roots: str = ""
    checkpoint_seconds: NotNegative = 30
    gang_start_seconds: Positive = 30
    stall_seconds: Positive = 120
    max_retries: Count = 5
    retention_hours: NotNegative = 168

    @classmethod
    def from_spark(cls, properties: Mapping[str, str]) -> Config:
        values = {
            key.removeprefix(PREFIX): value for key, value in properties.items() if key.startswith(PREFIX)
        }
        known = cls.__struct_encode_fields__
        for name in values:
            if name not in known:
                raise SetupError(f"There is no setting {PREFIX}{name}. {suggest(name, known)}")
        try:
            return msgspec.convert(values, cls, strict=False)
        except msgspec.ValidationError as error:
            raise SetupError(f"A setting is wrong: {str(error).replace('$.', PREFIX)}.") from None
