from __future__ import annotations

import os
import re
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar
from urllib.parse import urlsplit
from urllib.request import url2pathname

from sparkloom.data import tables
from sparkloom.data.inputs import refuse_paths, without_absent
from sparkloom.inference_options import PredictOptions
from sparkloom.job import Job
from sparkloom.model import Model
from sparkloom.options.messages import build
from sparkloom.transport.link import Link
from sparkloom.transport.spark import DataFrame, SparkSession, source_frame
from sparkloom_protos.errors import PlanError
from sparkloom_protos.v1 import cascades_pb2, jobs_pb2, production_pb2

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class ScoreOptions(PredictOptions, total=False):
    """The options of `score`."""

    to: str | os.PathLike[str] | None
    """A folder on the cluster, under a root that the operator allows. It gets Parquet files."""
    to_table: str | None
    """In place of a folder, a table of Spark's catalog. It is made if it is missing."""
    input_columns: str | Sequence[str] | None
    """As in `Model.transform`."""
    incremental: bool
    """Scores only the keys that the output lacks, and adds them."""
    overwrite: bool
    """Replaces what the output holds, unless that is the input."""
    max_failed: float | None
    """Fails the job, and writes nothing, if more of the new rows fail. Below 1 it is a share of them, and
    otherwise a number."""
    workers: int | None
    """The most slots to use. By default all, or as many as an endpoint needs."""
    token_budget: int | None
    """For an endpoint: the job stops when it has spent this many tokens."""


class ScoringWarning(UserWarning):
    """Some rows of a scoring job have an error in place of a prediction, or were cut to fit the model."""


class ScoringJob(Job[DataFrame]):
    """A scoring job on the server. Its steps are rows."""

    _warning: ClassVar[type[Warning]] = ScoringWarning

    @property
    def output(self) -> str:
        """The folder that it writes, or its table's full name."""
        return self._info.output

    def wait(self, *, timeout: float | None = None, progress: bool = True) -> DataFrame:
        """Waits as a training job's `wait` does, and returns the whole output as a DataFrame."""
        return super().wait(timeout=timeout, progress=progress)

    def failed_rows(self) -> DataFrame:
        """The key and `prediction` of each row that has failed so far. `prediction.error` says why."""
        return self._link.in_session(lambda session: source_frame(session, "failed_rows", self._reference))

    def plot(self) -> Figure:
        """Only a job with an `agreement` has a plot."""
        raise PlanError(f"Job {self.id} scores rows without an agreement, so there is nothing to plot.")

    def _result(self) -> DataFrame:
        if self._info.output_is_table:
            return self._link.in_session(self._table)
        # Spark takes a path for a pattern.
        pattern = re.sub(r"[\\*?\[\]{}]", r"\\\g<0>", self.output)
        return self._link.live_session().read.parquet(pattern)

    def _table(self, session: SparkSession) -> DataFrame:
        # A session remembers a table's files, and the job wrote in another.
        session.catalog.refreshTable(self.output)
        return session.table(self.output)


def refuse_overwriting(source: str | os.PathLike[str], to: str, *, overwrite: bool) -> None:
    """For rows that the client reads, since the server cannot know their file. The two may share a disk."""
    if not overwrite or not to.startswith(("/", "file:")):
        return
    folder = Path(url2pathname(urlsplit(to).path) if to.startswith("file:") else to).resolve()
    given = Path(source).expanduser().absolute()
    held = any(place.resolve().is_relative_to(folder) for place in (given, *given.parents))
    if held or (folder.is_dir() and folder.is_relative_to(given.resolve())):
        raise PlanError(
            f"overwrite would delete this job's input: {to} holds rows that it reads from {source}. "
            "Choose another folder."
        )


def start_scoring(
    link: Link,
    model: Model,
    data: Any,
    key: str | Sequence[str],
    options: Mapping[str, Any],
    cascade: cascades_pb2.Cascade | None,
) -> jobs_pb2.JobInfo:
    of_model = {name: value for name, value in options.items() if name in PredictOptions.__annotations__}
    values = {name: value for name, value in options.items() if name not in of_model}
    if isinstance(values.get("to"), os.PathLike):
        values["to"] = os.fspath(values["to"])
    call, job_id = model._call("predict", of_model), uuid.uuid4().hex
    values |= {"key": key, "model": call.model, "options": call.options}
    plan = build(production_pb2.Score, values, owner="score")
    if isinstance(data, os.PathLike):
        refuse_overwriting(data, plan.to, overwrite=plan.overwrite)
    wanted: Sequence[str] = list(plan.input_columns) or model._inputs(call)
    optional = None if plan.input_columns else model._optional(call)
    wants_images = model._task_class._takes_texts_too and not plan.input_columns

    def submit(session: SparkSession) -> jobs_pb2.JobInfo:
        frame = tables.as_frame(session, data, {*plan.key, *wanted})
        if wants_images:
            refuse_paths(frame, wanted[0])
        plan.input_columns[:] = without_absent(wanted, optional, frame.columns)
        plan.data.CopyFrom(tables.table_message(session, frame))
        if cascade is None:
            return link.command(job_id, session, shown=True, score=plan).job
        cascade.score.CopyFrom(plan)
        return link.command(job_id, session, shown=True, cascade=cascade).job

    return link.in_session(submit, tables.session_of(data))
