from __future__ import annotations

import json
import warnings
from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import Any

from sparkloom.display import notebook
from sparkloom.display.summaries import moment
from sparkloom.display.text import text_fields, text_grid, text_table
from sparkloom.options.messages import as_dict
from sparkloom_protos.errors import PlanError
from sparkloom_protos.v1 import inference_pb2

# Beyond this a matrix is too wide to read, and the commonest mistakes are listed in its place.
_MOST_CLASSES_DRAWN = 20


class EvaluationWarning(UserWarning):
    """Some rows were left out or cut, or some labels could not be matched with the model's by name."""


class Result:
    """What an evaluation and a comparison both tell.

    Attributes:
        fingerprint: Of the columns that the models read. It is the same for the same rows in any order.
        by: The column that it is sliced by, or None.
        options: Those that were given and can change a metric.
        created_at: When it was measured, if it is a stored model's.
        person: Who measured it then.
    """

    def __init__(self, origin: inference_pb2.Origin, counts: Mapping[str, int], notes: Iterable[str]) -> None:
        self.counts: dict[str, int] = dict(sorted(counts.items()))
        self.warnings: list[str] = list(notes)
        self.fingerprint: str = origin.fingerprint
        self.by: str | None = origin.by or None
        self.options: dict[str, Any] = json.loads(origin.options or "{}")
        self.created_at: datetime | None = moment(origin.at) if origin.at else None
        self.person: str | None = origin.person or None

    def _warn(self) -> None:
        for text in self.warnings:
            warnings.warn(text, EvaluationWarning, stacklevel=3)

    @property
    def _facts(self) -> dict[str, Any]:
        names = ("counts", "warnings", "fingerprint", "by", "options")
        return {name: getattr(self, name) for name in names}

    @property
    def _heading(self) -> str:
        """Of the slices in a table. It cannot clash with another column's, as the bare name could."""
        return f"by {self.by}"

    @staticmethod
    def _name(value: Any) -> str:
        return "(null)" if value is None else str(value)


class Evaluation(dict[str, float], Result):
    """Metrics by name.

    Attributes:
        counts: How many rows there were, and how many were skipped or cut short.
        classes: For each class its label, precision, recall, f1 and support. Empty for a task without any.
        confusion: The number of rows for each pair of true and predicted label that occurred. Empty unless
            a row has exactly one label.
        warnings: About rows that were left out or cut, and labels that are unknown or matched by number.
        slices: For each value of the column `by`, the evaluation of its rows.
        fingerprint: Of the columns that the model read. It is the same for the same rows in any order.
    """

    def __init__(self, message: inference_pb2.Evaluation) -> None:
        super().__init__(sorted(message.metrics.items()))
        Result.__init__(self, message.origin, message.counts, message.warnings)
        self.slices: dict[Any, Evaluation] = {
            json.loads(each.value): Evaluation(each.evaluation) for each in message.slices
        }
        self.classes: list[dict[str, Any]] = [
            as_dict(each) | {"label": json.loads(each.label)} for each in message.classes
        ]
        labels = self._labels
        self.confusion: dict[tuple[Any, Any], int] = {
            (labels[each.truth], labels[each.predicted]): each.count for each in message.confusion
        }

    def confusion_matrix(self) -> list[list[int]]:
        """A row for each true class and a column for each predicted one, both in the order of `classes`."""
        if not self.confusion:
            raise PlanError("Only a classifier with one label a row has a confusion matrix.")
        labels = self._labels
        return [[self.confusion.get((truth, guess), 0) for guess in labels] for truth in labels]

    def to_dict(self) -> dict[str, Any]:
        """The result as plain values, as `sparkloom evaluate --json` prints it."""
        pairs = [{"truth": a, "predicted": b, "count": count} for (a, b), count in self.confusion.items()]
        slices = [
            {"value": value, "metrics": dict(each), "counts": each.counts}
            for value, each in self.slices.items()
        ]
        own = {"metrics": dict(self), "classes": self.classes, "confusion": pairs, "slices": slices}
        return {**own, **self._facts}

    def report(self) -> str:
        """The metrics, a line for each slice and each class, and the confusion matrix, as text."""
        parts = [text_fields(self._summary), text_table(self._slice_rows), text_table(self.classes)]
        if self._has_small_matrix:
            rows = ([label, *row] for label, row in zip(self._labels, self.confusion_matrix(), strict=True))
            parts.append(text_grid([["true \\ predicted", *self._labels], *rows]))
        else:
            parts.append(text_table(self._commonest_mistakes))
        return "\n\n".join(filter(None, parts))

    def _repr_html_(self) -> str:
        if self._has_small_matrix:
            confusion = notebook.heat_map(self._labels, self.confusion_matrix())
        else:
            confusion = notebook.table(self._commonest_mistakes)
        tables = map(notebook.table, (self._slice_rows, self.classes))
        return notebook.panel("Evaluation", notebook.fields(self._summary), *tables, confusion)

    @property
    def _slice_rows(self) -> list[dict[str, Any]]:
        return [
            {
                self._heading: self._name(value),
                "rows": each.counts["rows"] - each.counts.get("skipped_rows", 0),
            }
            | {name: each.get(name) for name in self}
            for value, each in self.slices.items()
        ]

    @property
    def _labels(self) -> list[Any]:
        return [each["label"] for each in self.classes]

    @property
    def _summary(self) -> dict[str, float]:
        return {**self, **{name: count for name, count in self.counts.items() if count}}

    @property
    def _has_small_matrix(self) -> bool:
        return bool(self.confusion) and len(self.classes) <= _MOST_CLASSES_DRAWN

    @property
    def _commonest_mistakes(self) -> list[dict[str, Any]]:
        by_count = sorted(self.confusion.items(), key=lambda entry: -entry[1])
        rows = [{"true": a, "predicted": b, "rows": count} for (a, b), count in by_count if a != b]
        return rows[:_MOST_CLASSES_DRAWN]
