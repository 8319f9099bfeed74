from __future__ import annotations

import os
import re
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar
from urllib.parse import urlsplit
from urllib.request import url2pathname

from sparkloom.data import tables
from sparkloom.data.inputs import refuse_paths, without_absent
from sparkloom.job import Job
from sparkloom.model import Model
from sparkloom.options.messages import build
from sparkloom.transport.link import Link
from sparkloom.transport.spark import DataFrame, SparkSession, source_frame
from sparkloom_protos.errors import PlanError
from sparkloom_protos.v1 import jobs_pb2, production_pb2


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


def attach(link: Link, info: jobs_pb2.JobInfo) -> Job[Any]:
    return (ScoringJob if info.HasField("output") else Job)(link, info)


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
    link: Link, model: Model, data: Any, values: dict[str, Any], options: Mapping[str, Any]
) -> ScoringJob:
    """`values` are fields of the Score message."""
    call, job_id = model._call("predict", options), uuid.uuid4().hex
    plan = build(
        production_pb2.Score, {**values, "model": call.model, "options": call.options}, owner="score"
    )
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
        return link.command(job_id, session, shown=True, score=plan).job

    return ScoringJob(link, link.in_session(submit, tables.session_of(data)), submitted=True)
