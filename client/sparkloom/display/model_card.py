"""The README.md of a download, in the form that the Hugging Face Hub reads."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from typing import Any

from sparkloom.display import summaries
from sparkloom.display.text import flattened, printable
from sparkloom.options.messages import as_dict
from sparkloom_protos.v1.models_pb2 import ModelInfo

_MOST_LABELS = 200


def model_card(model: ModelInfo, library: str | None = None, pipeline_tag: str | None = None) -> str:
    provenance = json.loads(model.provenance or "{}")
    task = summaries.task_name(model.task)
    labels = json.loads(model.labels or "[]")
    spec = as_dict(getattr(model.task, task.replace("-", "_")))
    # A custom task's messages hold code, which is no use to a reader.
    options = {name: value for name, value in spec.items() if not isinstance(value, dict)}
    options.pop("features", None)
    sections = {
        "Model": {
            "task": task,
            "base model": model.base_model,
            "created": summaries.moment(model.created_at).isoformat(),
            "job": model.job_id,
            "input columns": list(model.input_columns),
            "labels": labels if len(labels) <= _MOST_LABELS else f"{len(labels):,}, listed in config.json",
        },
        "Data": provenance.get("data", {}),
        "Settings": {
            "task": options,
            **provenance.get("settings", {}),
            **provenance.get("model_options", {}),
        },
        "Validation metrics": dict(sorted(model.metrics.items())),
    }
    parts = [_front_matter(model, library, pipeline_tag), f"# {_code(summaries.model_title(model))}"]
    parts += [f"## {title}\n\n{table}" for title, values in sections.items() if (table := _table(values))]
    if why := provenance.get("why_wider"):
        parts.append(f"## Precision\n\n{why}")
    return "\n\n".join(parts) + "\n"


def _front_matter(model: ModelInfo, library: str | None, pipeline_tag: str | None) -> str:
    hub_id = re.fullmatch(r"([\w.-]+(?:/[\w.-]+)?)@[0-9a-f]+", model.base_model)
    values = {
        "library_name": library,
        "pipeline_tag": pipeline_tag,
        "base_model": hub_id and hub_id[1],
        "tags": ["sparkloom"],
    }
    # JSON is YAML too.
    return "\n".join(
        ["---", *(f"{key}: {json.dumps(value)}" for key, value in values.items() if value), "---"]
    )


def _table(values: Mapping[str, Any]) -> str:
    rows = [f"| {_code(name)} | {_value(value)} |" for name, value in flattened(values).items()]
    return "\n".join(["| Name | Value |", "|---|---|", *rows]) if rows else ""


def _value(value: Any) -> str:
    """In full, unlike on a screen: a card is read to repeat a run."""
    return ", ".join(map(_code, value)) if isinstance(value, list) else _code(value)


def _code(value: Any) -> str:
    """Markdown reads nothing inside a code span, but a table's cell still ends at a bar or a line break."""
    text = printable(str(value)).replace("\n", r"\n").replace("|", r"\|")
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    padding = " " if "`" in text or not text else ""
    return f"{fence}{padding}{text}{padding}{fence}"
