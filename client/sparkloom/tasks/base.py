from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from sparkloom.options import Options


class Task(Options):
    """What a model is for, and which columns it reads."""

    @classmethod
    def _prepare_inputs(cls, values: Sequence[Any]) -> Sequence[Any]:
        """One column of what `predict` was given, as values that Arrow can hold."""
        return values
