"""The box in which to try a model on one text, image or recording."""

from __future__ import annotations

import json
from typing import Any, NamedTuple

from flask import Blueprint, render_template, request

from sparkloom.display.shortfalls import Shortfalls
from sparkloom.model import Model
from sparkloom.tasks import roles_of
from sparkloom.ui.visits import loom, version_of
from sparkloom_protos.errors import DataError

pages = Blueprint("trying", __name__)

MOST_BYTES = 16_000_000
TOO_LARGE = f"The input is over the console's limit of {MOST_BYTES // 10**6} MB."
_FILES = ("image", "audio")
_SCORES_SHOWN = 10


class Field(NamedTuple):
    column: str
    role: str
    is_required: bool = True

    @property
    def is_file(self) -> bool:
        return self.role in _FILES


def fields_of(model: Model) -> list[Field]:
    task, roles = model._task_class, roles_of(model._info.task)
    fields = [Field(column, roles.get(column, "text")) for column in model.input_columns]
    fields = [each for each in fields if each.role != task._optional_input]
    # Only the executor that opens a language model finds out whether it sees.
    return [*fields, Field("image", "image", False)] if model.task == "causal-lm" else fields


@pages.post("/models/<name>/<int:version>/try")
def answer(name: str, version: int) -> str:
    model = Model(loom()._link, version_of(name, version))
    fields = fields_of(model)
    values = [_value(field, f"input-{place}") for place, field in enumerate(fields)]
    options: dict[str, Any] = {"all_scores": True} if model.labels and _scores_all(model) else {}
    if not fields[-1].is_required and (image := values.pop()):
        rows: Any = {"image": [image], "text": [_text("input-0")]}
        options["template"] = "{image}{text}"
    else:
        rows = [tuple(values) if len(values) > 1 else values[0]]
    call, shortfalls = model._call("predict", options), Shortfalls()
    [prediction] = model._predictions(call, shortfalls, model._arguments(call, rows)).to_pylist()
    if shortfalls.failed:
        raise DataError(shortfalls.first_fault)
    scores = prediction.get("scores", []) if isinstance(prediction, dict) else []
    best = sorted(scores, key=lambda each: -each["score"])[:_SCORES_SHOWN]
    return render_template("answer.html", prediction=prediction, scores=best, was_cut=shortfalls.cut)


def _scores_all(model: Model) -> bool:
    return model.task.endswith("-classification") and model.task != "token-classification"


def _text(name: str) -> str:
    """A browser sends each line break as two characters."""
    return request.form[name].replace("\r\n", "\n")


def _value(field: Field, name: str) -> Any:
    """A file's field never takes a text, which `predict` would read as a path on this machine."""
    if field.is_file:
        content = request.files[name].read() if name in request.files else b""
        if not content and (field.is_required or request.files.get(name)):
            raise DataError(f"Choose a file for {field.column!r} that is not empty.")
        return content
    text = _text(name)
    if field.role == "messages":
        return [{"role": "user", "content": text}]
    if field.role != "features":
        return text
    try:
        return json.loads(text)
    except ValueError:
        raise DataError(f"{field.column!r} must be a number, or a list such as [1, 2.5].") from None
