from __future__ import annotations

import numbers
import os
import sys
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import datetime, timedelta, timezone
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Literal, cast, overload

from typing_extensions import Self, TypeVar

from sparkloom.display import notebook, summaries, tracking
from sparkloom.display.progress import JobProgress
from sparkloom.examples import Examples, examples_from
from sparkloom.model import Model
from sparkloom.options.messages import as_dict, build
from sparkloom.transport.link import Link
from sparkloom_protos.errors import (
    PYTHON_HINTS,
    JobCancelledError,
    NotFoundError,
    PlanError,
    SparkloomError,
    UnreachableError,
    WaitTimeoutError,
    error_of_kind,
)
from sparkloom_protos.v1 import jobs_pb2

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Result = TypeVar("Result", default=Model, covariant=True)
Status = Literal["submitting", "queued", "running", "succeeded", "failed", "cancelled"]

# The server holds a poll this long, and answers sooner if the job ends.
_POLL_SECONDS = 1.0
_ANSWER_SECONDS = 30
_SHOW_SECONDS = 3
# How long `wait` keeps retrying a server that does not answer.
_OUTAGE_SECONDS = 900
STILL_RUNS = "The job continues on the server."


class TrainingWarning(UserWarning):
    """The job will run as requested, but its options are likely to give a poor model."""


class Job(Generic[Result]):
    """A training job on the server. Properties that can change query the server on every read."""

    _warning: ClassVar[type[Warning]] = TrainingWarning

    def __init__(self, link: Link, info: jobs_pb2.JobInfo, *, submitted: bool = False) -> None:
        self._link = link
        self._info = info
        self._reference = jobs_pb2.JobRef(id=info.id, owner=info.owner)
        self._warned = set[str]()
        # A job that is only listed stays silent, and warns whoever waits for it.
        if submitted:
            self._warn()

    @property
    def id(self) -> str:
        """What `loom.job` finds it by, from any process."""
        return self._info.id

    @property
    def name(self) -> str:
        """The name that its model is stored under."""
        return self._info.name

    @property
    def kind(self) -> str:
        """train, score or cascade."""
        return self._info.kind

    @property
    def owner(self) -> str:
        """The tenant that it belongs to."""
        return self._info.owner

    @property
    def person(self) -> str:
        """Who of the owner's people submitted it."""
        return self._info.person

    @property
    def created_at(self) -> datetime:
        """When it was submitted, in UTC."""
        return datetime.fromtimestamp(self._info.created_at, timezone.utc)

    @property
    def status(self) -> Status:
        """Where it stands now."""
        return cast(Status, self._refresh().status)

    @property
    def duration(self) -> timedelta | None:
        """How long it has run so far, without its time in the queue. None until it has started."""
        info = self._refresh()
        return timedelta(seconds=info.run_seconds) if info.HasField("run_seconds") else None

    @property
    def failure(self) -> str | None:
        """Why it failed, or None if it has not."""
        return self._refresh().failure.message or None

    @property
    def settings(self) -> dict[str, Any]:
        """The training options with the server's choices filled in. Empty until the data is encoded."""
        return as_dict(self._refresh().settings)

    @property
    def notes(self) -> list[str]:
        """What the server chose, skipped or recovered from, and why."""
        return list(self._refresh().notes)

    def info(self) -> dict[str, Any]:
        """The job's current state as plain values: progress, counts, settings, notes and more."""
        return as_dict(self._refresh())

    def history(self) -> list[dict[str, Any]]:
        """For each round: the loss overall and by worker, validation metrics, throughput and times."""
        return [as_dict(each) for each in self._link.query(history=self._reference).history.rounds]

    def examples(self, *, timeout: float | None = None) -> Examples:
        """The first few examples as the model is trained on them, with the trained tokens marked.

        Waits until the job has encoded its data, but not for the training.
        """
        with JobProgress(self.name, shown=False) as display:
            self._follow(_deadline(timeout), display, until=lambda info: "examples" in info.counts)
        if "examples" not in self._info.counts:
            self._raise_unless_succeeded()
        return examples_from(self._link.query(examples=self._reference).examples)

    @overload
    def logs(self, *, follow: Literal[False] = False) -> str: ...

    @overload
    def logs(self, *, follow: Literal[True]) -> Iterator[str]: ...

    def logs(self, *, follow: bool = False) -> str | Iterator[str]:
        """The last 2,000 lines that its workers printed, with their warnings and tracebacks.

        With follow=True, an iterator of lines that ends when the job does.
        """
        lines = map(summaries.log_line, self._log_lines(follow))
        return lines if follow else "\n".join(lines)

    def plot(self) -> Figure:
        """A matplotlib Figure of the loss and the validation metrics by step. Needs sparkloom[notebook]."""
        return tracking.plot(self._info, self.history())

    def to_mlflow(self, *, experiment: str = "sparkloom", tracking_uri: str | None = None) -> str:
        """Logs the settings and the history as a run, and gives its id. Needs sparkloom[mlflow].

        Called again, it adds the new rounds to the same run. By default the URI is MLflow's own setting.
        """
        return tracking.to_mlflow(self._refresh(), self.history(), experiment, tracking_uri)

    def to_tensorboard(self, log_dir: str | os.PathLike[str]) -> Path:
        """Rewrites this job's folder under `log_dir` with its history. Needs sparkloom[tensorboard]."""
        return tracking.to_tensorboard(self._info, self.history(), log_dir)

    def wait(self, *, timeout: float | None = None, progress: bool = True) -> Result:
        """Waits for the job to end, even across server restarts, and returns its model.

        Ctrl-C and `timeout`, in seconds, stop the waiting, not the job.
        """
        try:
            result: Result = self._wait(timeout, progress)
        except KeyboardInterrupt:
            print(f"sparkloom: {STILL_RUNS} {PYTHON_HINTS['attach_job'].format(self.id)}", file=sys.stderr)
            raise
        if progress and sys.stderr is not None and (summary := self._summary()):
            print(f"sparkloom: {summary}", file=sys.stderr)
        return result

    def cancel(self) -> None:
        """Stops the job, and keeps its last checkpoint. A job that has ended is left as it is."""
        self._link.command(cancel_job=self._reference)

    def resume(self, *, token_budget: int | None = None, max_failed: float | None = None) -> Self:
        """Continues a failed or cancelled job from its last checkpoint, under the same id.

        Args:
            token_budget: For a job that scores with an endpoint: its new budget, with what it has spent.
            max_failed: For a scoring job: its new limit of failed rows.
        """
        request = build(
            jobs_pb2.JobRef, {"token_budget": token_budget, "max_failed": max_failed}, owner="resume"
        )
        request.MergeFrom(self._reference)
        self._link.command(resume_job=request)
        return self

    def delete(self) -> None:
        """Removes an ended job's record, history and checkpoints. Its model stays."""
        self._link.command(delete_job=self._reference)

    def __repr__(self) -> str:
        return f"<Job {self.id} {self.name!r}>"

    def _repr_html_(self) -> str:
        with suppress(SparkloomError):  # What was last known is better than a traceback.
            self._info = self._link.query_once(_SHOW_SECONDS, job=self._reference).job
        return self._html()

    def _html(self) -> str:
        return notebook.job_html(self._info)

    def _summary(self) -> str:
        """A line for whoever watched it succeed."""
        return ""

    def _refresh(self) -> jobs_pb2.JobInfo:
        self._info = self._link.query(job=self._reference).job
        return self._info

    def _log_lines(self, follow: bool) -> Iterator[jobs_pb2.LogLine]:
        after, answered_at = 0, time.monotonic()
        while True:
            try:
                log = self._link.query(log={"job": self._reference, "after": after}).log
            except UnreachableError:
                if not follow or time.monotonic() - answered_at > _OUTAGE_SECONDS:
                    raise
            else:
                yield from log.lines
                if log.ended or not follow:
                    return
                after, answered_at = log.lines[-1].number if log.lines else after, time.monotonic()
            time.sleep(_POLL_SECONDS)

    def _wait(self, timeout: float | None, progress: bool) -> Any:
        deadline = _deadline(timeout)
        with JobProgress(self.name, shown=progress) as display:
            self._follow(deadline, display)
        self._raise_unless_succeeded()
        return self._result()

    def _result(self) -> Any:
        if not self._info.HasField("model"):
            raise NotFoundError(f"Job {self.id} succeeded, but its model has been deleted.")
        return Model(self._link, self._info.model)

    def _raise_unless_succeeded(self) -> None:
        info = self._info
        if info.status == "cancelled":
            raise JobCancelledError(f"Job {self.id} was cancelled.", remedy="resume_job", value=self.id)
        if info.status == "failed":
            error, remedy = error_of_kind(info.failure.kind, info.failure.message), info.failure.remedy
            raise type(error)(error.problem, remedy=remedy, value=self.id) if remedy else error

    def _follow(
        self, deadline: float, display: JobProgress, until: Callable[[jobs_pb2.JobInfo], bool] | None = None
    ) -> None:
        answered_at = time.monotonic()
        while True:
            left = max(0.0, deadline - time.monotonic())
            watch = jobs_pb2.WatchJob(job=self._reference, seconds=min(left, _POLL_SECONDS))
            try:
                self._info = self._link.query_once(min(left + 2, _ANSWER_SECONDS), watch_job=watch).job
            except UnreachableError as error:
                if time.monotonic() - answered_at > _OUTAGE_SECONDS:
                    raise UnreachableError(
                        f"{error} {STILL_RUNS}", remedy="attach_job", value=self.id
                    ) from None
                display.show_outage()
                time.sleep(min(left, _POLL_SECONDS))
            else:
                answered_at = time.monotonic()
                display.show(self._info)
                self._warn()
                if self._info.HasField("finished_at") or (until and until(self._info)):
                    return
            if time.monotonic() >= deadline:
                raise WaitTimeoutError(f"Timed out waiting. {STILL_RUNS}", remedy="attach_job", value=self.id)

    def _warn(self) -> None:
        for text in self._info.warnings:
            if text not in self._warned:
                self._warned.add(text)
                warnings.warn(text, self._warning, stacklevel=_callers_level())


def _callers_level() -> int:
    """The stacklevel of the nearest frame outside this package, so that a warning names the user's line."""
    names = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe(1)))
    return next((level for level, name in enumerate(names, 1) if not name.startswith("sparkloom.")), 1)


def _deadline(timeout: float | None) -> float:
    if timeout is not None and not (isinstance(timeout, numbers.Real) and timeout >= 0):
        raise PlanError(f"timeout must be a number of seconds, not {timeout!r}.")
    return float("inf") if timeout is None else time.monotonic() + timeout
