"""Each file sorts the names of one kind, of every supported Spark, into allowed and refused."""

from __future__ import annotations

from functools import cache
from importlib.resources import files
from typing import Any

import tomllib


@cache
def load(name: str) -> dict[str, Any]:
    return tomllib.loads(files(__package__).joinpath(f"{name}.toml").read_text(encoding="utf-8"))
