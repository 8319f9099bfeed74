"""Telling transformers' own models, whose code we know, from users' classes and remote code."""

from __future__ import annotations

from collections.abc import Container
from typing import Any


def is_stock(model: Any, model_types: Container[str]) -> bool:
    # A subclass keeps its parent's model type, whatever it computes.
    return type(model).__module__.startswith("transformers.") and model.config.model_type in model_types
