"""The part of the migration that a model in MLflow needs too, since it holds a ModelSpec of its release."""

from __future__ import annotations

from typing import Any


def current_spec(spec: dict[str, Any]) -> dict[str, Any]:
    """A tagger's labels were the values in its data, with those that mark an ignored token."""
    labels, tagger = spec.get("labels"), spec["task"].get("token_classification")
    if tagger is None or not labels or labels.get("class_names"):
        return spec
    names, values = (
        tagger.get("label_names", []),
        [each for each in labels["values"] if each not in (-100, None)],
    )
    if names:
        values = list(range(len(names))) if "int" in labels["type_name"] else names
    uses = dict(zip(labels["values"], labels.get("counts", []), strict=False))
    counts = [uses.get(value, 0) for value in values] if uses else []
    return spec | {"labels": labels | {"values": values, "counts": counts, "class_names": names}}
