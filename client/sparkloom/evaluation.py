from __future__ import annotations

import json
from typing import Any

from sparkloom.display import notebook
from sparkloom.display.text import text_fields, text_grid, text_table
from sparkloom.options.messages import as_dict
from sparkloom_protos.errors import PlanError
from sparkloom_protos.v1 import inference_pb2

# Beyond this a matrix is too wide to read, and the commonest mistakes are listed in its place.
_MOST_CLASSES_DRAWN = 20


class EvaluationWarning(UserWarning):
    """Some rows were left out or cut, or some labels could not be matched with the model's by name."""


class Evaluation(dict[str, float]):
    """Metrics by name.

    Attributes:
        counts: How many rows there were, and how many were skipped or cut short.
        classes: For each class its label, precision, recall, f1 and support. Empty for a task without any.
        confusion: The number of rows for each pair of true and predicted label that occurred. Empty unless
            a row has exactly one label.
        warnings: About rows that were left out or cut, and labels that are unknown or matched by number.
    """

    def __init__(self, message: inference_pb2.Evaluation) -> None:
        super().__init__(sorted(message.metrics.items()))
        self.counts: dict[str, int] = dict(sorted(message.counts.items()))
        self.warnings: list[str] = list(message.warnings)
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

    def report(self) -> str:
        """The metrics, a line for each class, and the confusion matrix, as text."""
        parts = [text_fields(self._summary), text_table(self.classes)]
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
        return notebook.panel(
            "Evaluation", notebook.fields(self._summary), notebook.table(self.classes), confusion
        )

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
