"""Column names, which are always whole names: a dot or a backtick in one is just a character."""

from __future__ import annotations

from collections.abc import Sequence

from sparkloom_protos.errors import PlanError, suggest


def find_column(wanted: str, names: Sequence[str]) -> str:
    """Ignores case, as Spark does, unless a name matches exactly."""
    matches = [name for name in names if name == wanted] or [
        name for name in names if name.casefold() == wanted.casefold()
    ]
    if not matches:
        raise PlanError(f"The data has no column {wanted!r}. {suggest(wanted, names)}")
    if len(matches) > 1:
        raise PlanError(f"The data has {len(matches)} columns named {wanted!r}. Rename or drop all but one.")
    return matches[0]


def quoted(name: str) -> str:
    return "`" + name.replace("`", "``") + "`"
