"""HTML for notebooks. Every value passes through `as_text`, and so stays text."""

from __future__ import annotations

import html
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from sparkloom.display import summaries
from sparkloom.display.text import cell, flattened
from sparkloom_protos.v1.jobs_pb2 import JobInfo
from sparkloom_protos.v1.models_pb2 import ModelInfo

Handle = TypeVar("Handle")

_MOST_ROWS = 100
_MOST_CHARACTERS = 2000


class Listing(list[Handle]):
    """A list of jobs or models, which a notebook shows as a table."""

    def __init__(
        self, handles: Iterable[Handle], title: str, row: Callable[[Any], dict[str, Any]], total: int = 0
    ) -> None:
        """`total` is how many there are on the server, if a limit left some out."""
        super().__init__(handles)
        self._title, self._row, self._left_out = title, row, max(0, total - len(self))

    def _lines(self, *, owners: bool = False) -> list[dict[str, Any]]:
        lines = [self._row(handle._info) for handle in self]  # type: ignore[attr-defined]
        return summaries.without_needless_columns(lines, owners=owners)

    def _repr_html_(self) -> str:
        of_all = f" of {len(self) + self._left_out:,}" if self._left_out else ""
        return panel(f"{self._title}: {len(self):,}{of_all}", table(self._lines()))


def job_html(job: JobInfo, report: str = "") -> str:
    details = summaries.job_details(job)
    title = f"Job {details.pop('name')}: {details.pop('status')}"
    step, total = details.pop("step"), details.pop("total_steps")
    done = f"{summaries.step_unit(job)} {step:,} of {total:,}"
    bar = f'<progress value="{step}" max="{total}"></progress> {done}' if total else ""
    settings = fields(summaries.settings_of(job.settings)) if job.HasField("settings") else ""
    return panel(
        title,
        bar,
        fields(details),
        report,
        bullets([*job.warnings, *job.notes]),
        settings and f"<details><summary>Settings</summary>{settings}</details>",
    )


def model_html(model: ModelInfo) -> str:
    details = summaries.model_details(model)
    del details["name"], details["version"]
    return panel(f"Model {summaries.model_title(model)}", fields(details))


def panel(title: str, *parts: str) -> str:
    body = "".join(f'<div style="margin-top:0.5em">{part}</div>' for part in parts if part)
    # The classes keep MathJax from typesetting what lies between two dollar signs.
    return f'<div class="tex2jax_ignore mathjax_ignore"><b>{as_text(title)}</b>{body}</div>'


def bullets(texts: Iterable[str]) -> str:
    items = "".join(f"<li>{as_text(text)}</li>" for text in texts)
    return items and f"<ul>{items}</ul>"


def fields(values: Mapping[str, Any]) -> str:
    pairs = flattened(values).items()
    return _table(_cell("th", name, left=True) + _cell("td", value, left=True) for name, value in pairs)


def table(rows: Sequence[Mapping[str, Any]]) -> str:
    if not rows:
        return ""
    left = {name: isinstance(value, str) for name, value in rows[0].items()}
    header = "".join(_cell("th", name, left=left[name]) for name in left)
    body = ("".join(_cell("td", row[name], left=left[name]) for name in left) for row in rows[:_MOST_ROWS])
    more = f"and {len(rows) - _MOST_ROWS:,} more" if len(rows) > _MOST_ROWS else ""
    return _table([header, *body]) + more


def heat_map(labels: Sequence[Any], matrix: Sequence[Sequence[int]]) -> str:
    """Each count is shaded by its share of its row."""
    rows = ["".join(_cell("th", label) for label in ("true \\ predicted", *labels))]
    for label, counts in zip(labels, matrix, strict=True):
        shades = (f"background:rgba(31,119,180,{0.6 * count / max(1, sum(counts)):.2f})" for count in counts)
        cells = (_cell("td", count, style=shade) for count, shade in zip(counts, shades, strict=True))
        rows.append(_cell("th", label) + "".join(cells))
    return _table(rows)


def _table(rows: Iterable[str]) -> str:
    body = "".join(f"<tr>{row}</tr>" for row in rows)
    return f'<table style="margin-left:0"><tbody>{body}</tbody></table>'


def _cell(tag: str, value: Any, *, left: bool = False, style: str = "") -> str:
    return f'<{tag} style="text-align:{"left" if left else "right"};{style}">{as_text(value)}</{tag}>'


def as_text(value: Any) -> str:
    text = cell(value)
    return html.escape(text if len(text) <= _MOST_CHARACTERS else f"{text[:_MOST_CHARACTERS]}...")
