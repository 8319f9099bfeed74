from __future__ import annotations

import json
from decimal import ROUND_FLOOR, Decimal
from typing import Any

from google.protobuf.message import Message

from sparkloom.display import notebook
from sparkloom.display.text import printable, text_fields, text_table
from sparkloom.options.messages import as_dict
from sparkloom_protos.v1.jobs_pb2 import JobInfo

_MOST_CLASSES_SHOWN = 10
_LONGEST_LABEL = 40
_NOT_ACCURACY = "This is agreement with the large model, not accuracy."


class CascadeReport:
    """What a scoring job with an `agreement` has asked of the large model, and what it can promise.

    `spared_rows`, `certified` and `estimated` are None, and the lists empty, until the student is certified.

    Attributes:
        agreement: The share of the rows that must get the large model's answer.
        confidence: The probability that all that is promised holds.
        rows: Those that the job scores.
        calls: The rows that the large model has been asked about, which are the next three together.
        teaching_rows: To teach the student.
        sampled_rows: To test it.
        deferred_rows: In its place.
        spared_rows: Those that the student answers.
        certified: With that confidence, the output's agreement is at least this.
        estimated: The output's agreement, as the sample suggests it.
        student: Its name and version, or None.
        student_is_reused: Whether it is an earlier job's, unchanged.
        classes: A dict for each class, the worst first: its `label`, and its `large_rows` and `student_rows`
            in the output. `agreement` estimates the share of the rows that the large model would give this
            class which get it, and `at_least` is about the least that is likely. Only `promised`, the recall
            that was asked for, is certified. What does not apply is None.
        curve: What trusting the student with more or fewer rows would have given. Each dict has the share of
            `calls`, and the `estimated` and the `certified` agreement.
    """

    def __init__(self, job: JobInfo) -> None:
        message = job.cascade
        self._finished = job.status == "succeeded"
        self.agreement: float = message.agreement
        self.confidence: float = message.confidence
        self.rows: int = message.rows
        self.calls: int = message.teaching_rows + message.sampled_rows + message.deferred_rows
        self.teaching_rows: int = message.teaching_rows
        self.sampled_rows: int = message.sampled_rows
        self.deferred_rows: int = message.deferred_rows
        self.spared_rows: int | None = _optional(message, "spared_rows")
        self.certified: float | None = _optional(message, "certified")
        self.estimated: float | None = _optional(message, "estimated")
        self.student: str | None = message.student or None
        self.student_is_reused: bool = message.student_is_reused
        self.classes: list[dict[str, Any]] = [
            {
                "label": json.loads(each.label),
                "large_rows": each.large_rows,
                "student_rows": each.student_rows,
            }
            | {name: _optional(each, name) for name in ("agreement", "at_least", "promised")}
            for each in message.classes
        ]
        self.classes.sort(
            key=lambda each: (each["agreement"] is None, each["agreement"], each["at_least"] or 0)
        )
        self.curve: list[dict[str, float]] = list(map(as_dict, message.curve))

    def to_dict(self) -> dict[str, Any]:
        """The report as plain values, as `sparkloom score --json` prints it under "cascade"."""
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}

    def __repr__(self) -> str:
        table, remarks = self._class_table()
        parts = [
            "\n".join(self._verdict()),
            text_fields(self._counts()),
            text_table(table),
            "\n".join(remarks),
        ]
        return printable("\n\n".join(filter(None, parts)))

    def _repr_html_(self) -> str:
        title, *verdict = self._verdict()
        table, remarks = self._class_table()
        return notebook.panel(
            title,
            "<br>".join(map(notebook.as_text, verdict)),
            notebook.fields(self._counts()),
            notebook.table(table),
            "<br>".join(map(notebook.as_text, remarks)),
        )

    def _summary(self) -> str:
        return " ".join(self._verdict()[:2])

    def _verdict(self) -> list[str]:
        if self._finished and not self.rows:
            return ["There were no rows to score."]
        if self._finished and not self.spared_rows:
            return ["No call was spared: the large model was asked about every row."]
        confidence = f"with {_exactly(self.confidence)} confidence"
        if self.spared_rows is None or self.certified is None:
            return [
                f"The student is not certified yet, after {self.calls:,} calls for {self.rows:,} rows.",
                f"The job must reach an agreement of {_exactly(self.agreement)}, {confidence}.",
                _NOT_ACCURACY,
            ]
        spared = (
            f"{self.spared_rows:,} of {self.rows:,} calls ({_floor(self.spared_rows / max(1, self.rows))})"
        )
        estimate = "" if self.estimated is None else f", and about {self._share(self.estimated)} by estimate"
        return [
            f"Spared {spared}." if self._finished else f"The job has not finished. It can spare {spared}.",
            f"Agreement is at least {self._share(self.certified)} {confidence}{estimate}.",
            _NOT_ACCURACY,
        ]

    def _counts(self) -> dict[str, Any]:
        if not self.rows:
            return {}
        reused = " (reused)" if self.student_is_reused else ""
        return {
            "calls to teach the student": f"{self.teaching_rows:,}",
            "calls to test it on a sample": f"{self.sampled_rows:,}",
            "calls that it deferred": f"{self.deferred_rows:,}",
            "student": self.student and self.student + reused,
        }

    def _class_table(self) -> tuple[list[dict[str, Any]], list[str]]:
        """Without a student's answer, each class has all its rows."""
        if not self.spared_rows or not self.classes:
            return [], []
        promises = any(each["promised"] for each in self.classes)
        table = [
            {
                "class": _shortened(str(each["label"])),
                "by large model": each["large_rows"],
                "by student": each["student_rows"],
                "agreement": self._share(each["agreement"]),
                "likely above": self._share(each["at_least"]),
                **({"promised": each["promised"] and _exactly(each["promised"])} if promises else {}),
            }
            for place, each in enumerate(self.classes)
            if place < _MOST_CLASSES_SHOWN or each["promised"]
        ]
        left_out = len(self.classes) - len(table)
        remarks = [f"The worst classes come first, and {left_out:,} more are not shown."] if left_out else []
        unless = ", unless its recall is promised" if promises else ", and not a promise"
        return table, [*remarks, f"A class's agreement is an estimate{unless}."]

    def _share(self, value: float | None) -> str:
        """With as many digits as were asked for, so that a bound never looks lower than its promise."""
        asked = [self.agreement, *(each["promised"] for each in self.classes if each["promised"])]
        places = max(1, *(-int(_percent(each).as_tuple().exponent) for each in asked))
        return "" if value is None else _floor(value, min(places, 4))


def _optional(message: Message, name: str) -> Any:
    return getattr(message, name) if message.HasField(name) else None


def _percent(share: float) -> Decimal:
    """In floats, 100 * 0.57 is less than 57."""
    return Decimal(repr(share)).scaleb(2)


def _exactly(share: float) -> str:
    return f"{_percent(share):f}%"


def _floor(share: float, places: int = 1) -> str:
    return f"{_percent(share).quantize(Decimal(1).scaleb(-places), ROUND_FLOOR)}%"


def _shortened(label: str) -> str:
    return label if len(label) <= _LONGEST_LABEL else f"{label[: _LONGEST_LABEL - 3]}..."
