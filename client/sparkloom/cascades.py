"""Scoring jobs in which a small student answers in a large model's place."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from sparkloom import production
from sparkloom.cascade_report import CascadeReport
from sparkloom.display import notebook, trade_off_plot
from sparkloom.model import Model
from sparkloom.options.messages import as_json, build
from sparkloom.scoring import ScoreOptions, ScoringJob
from sparkloom_protos.errors import NotFoundError, PlanError
from sparkloom_protos.v1 import cascades_pb2, models_pb2

if TYPE_CHECKING:
    from matplotlib.figure import Figure

NEED_AGREEMENT = ("confidence", "recall", "student")


class CascadeOptions(ScoreOptions, total=False):
    """The options of `score` with an `agreement`."""

    confidence: float | None
    """With agreement: the probability that all that is promised holds. By default 0.95."""
    recall: Mapping[Any, float] | None
    """With agreement: for each class that is named, the least share of the rows that the model would give
    it which get it."""
    student: str | Model | None
    """With agreement: the model that the student is built on, or an earlier student. By default a small one
    from the hub."""


class CascadeJob(ScoringJob):
    """A scoring job with an `agreement`. Its steps are the predictions that it needs, and at last rows."""

    @property
    def student(self) -> Model:
        """The small model that it stored, or an earlier job's that it used again."""
        info = self._refresh()
        if not info.cascade.student:
            why = ": it had nothing to learn from" if info.status == "succeeded" else " yet"
            raise NotFoundError(f"Job {self.id} has no student{why}.")
        name = production.parse_name(info.cascade.student)
        # An admin may hold another tenant's job, and have a model of the same name.
        if info.owner and not name.owner:
            name.owner = info.owner
        return Model(self._link, self._link.query(model=name).model)

    def report(self) -> CascadeReport:
        """The calls made and spared, and the agreement with the large model. Also while the job runs."""
        return CascadeReport(self._refresh())

    def info(self) -> dict[str, Any]:
        """As for any job, with the report's values under "cascade"."""
        return super().info() | {"cascade": CascadeReport(self._info).to_dict()}

    def plot(self) -> Figure:
        """A matplotlib Figure of the agreement against the share of calls. Needs sparkloom[notebook]."""
        report = self.report()
        if not report.curve:
            yet = "" if self._info.status == "succeeded" else " yet"
            raise NotFoundError(f"Job {self.id} has not tested a student{yet}, so there is nothing to plot.")
        return trade_off_plot.plot(self.name, report.to_dict())

    def __repr__(self) -> str:
        return f"<CascadeJob {self.id} {self.name!r} agreement={self._info.cascade.agreement}>"

    def _html(self) -> str:
        return notebook.job_html(self._info, CascadeReport(self._info)._repr_html_())

    def _summary(self) -> str:
        return CascadeReport(self._info)._summary()


def cascade_message(
    agreement: Any, options: Mapping[str, Any], source_of: Callable[[Any], models_pb2.ModelSource]
) -> tuple[cascades_pb2.Cascade | None, dict[str, Any]]:
    """Without its Score, or None for a plain scoring job. Also gives the options that are left."""
    own = (*NEED_AGREEMENT, "seed") if agreement is not None else NEED_AGREEMENT
    given = {name: options[name] for name in own if options.get(name) is not None}
    others = {name: value for name, value in options.items() if name not in own}
    if agreement is None:
        if given:
            raise PlanError(f"{next(iter(given))} needs an agreement.", option="agreement", value=0.95)
        return None, others
    given["agreement"] = agreement
    for name in ("agreement", "confidence"):
        if name in given:
            _check_share(name, given[name])
    if "recall" in given:
        given["recall"] = _recalls(given["recall"])
    student = given.pop("student", None)
    message = build(cascades_pb2.Cascade, given, owner="score")
    if student is not None:
        message.student.CopyFrom(source_of(student))
    return message, others


def _recalls(recall: Any) -> list[cascades_pb2.Recall]:
    if not isinstance(recall, Mapping):
        raise PlanError(f'recall must be a dict, such as {{"fraud": 0.99}}, not {recall!r:.80}.')
    recalls = []
    for key, share in recall.items():
        label = key.item() if hasattr(key, "item") else key  # A numpy scalar.
        if not isinstance(label, str | int | float):
            raise PlanError(f"Each key of recall must be one class, not {label!r:.80}.")
        _check_share(f"The recall of {label!r:.80}", share)
        values = {"label": as_json("recall", label), "recall": share}
        recalls.append(build(cascades_pb2.Recall, values, owner="score"))
    return recalls


def _check_share(name: str, value: Any) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise PlanError(f"{name} must be a number, not {value!r:.80}.")
    if value == 1:
        raise PlanError(
            f"{name} must be below 1, such as 0.99. To be certain, the large model must answer every row, "
            "as it does in a job without an agreement."
        )
    if value <= 0 or not value < 1:
        raise PlanError(f"{name} must be between 0 and 1, such as 0.95 for 95%, not {value!r:.80}.")
