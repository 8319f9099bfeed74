"""Each file sorts the names of one kind, of every supported Spark, into allowed and refused."""

from __future__ import annotations

from functools import cache
from importlib.resources import files
from typing import Any

import tomllib


@cache
def load(name: str) -> dict[str, Any]:
    return tomllib.loads(files(__package__).joinpath(f"{name}.toml").read_text(encoding="utf-8"))


@cache
def names(name: str, group: str) -> frozenset[str]:
    """In lower case, for kinds of name whose case Spark ignores."""
    return frozenset(load(name)[group].lower().split())
