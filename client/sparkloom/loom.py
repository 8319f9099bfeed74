from __future__ import annotations

import sys
import uuid
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, Literal, overload

from typing_extensions import Unpack

from sparkloom import plans, production
from sparkloom.cascades import CascadeJob, CascadeOptions, cascade_message
from sparkloom.catalog import Catalog
from sparkloom.comparison import Comparison
from sparkloom.data import tables
from sparkloom.data.tables import Rows, Table
from sparkloom.display import notebook, summaries
from sparkloom.endpoints import endpoint_in
from sparkloom.inference_options import EvaluateOptions
from sparkloom.job import Job
from sparkloom.memory_plan import MemoryPlan
from sparkloom.model import Model
from sparkloom.options.descriptions import spells_out_options
from sparkloom.options.messages import build, refuse_unknown
from sparkloom.scoring import ScoreOptions, ScoringJob, start_scoring
from sparkloom.sweeps import Search, Sweep, start_sweep
from sparkloom.training_options import TrainOptions
from sparkloom.transport import listings
from sparkloom.transport.link import Link
from sparkloom.transport.spark import SparkSession
from sparkloom.usage import fetch_usage
from sparkloom_protos.errors import PlanError
from sparkloom_protos.v1 import jobs_pb2
from sparkloom_protos.v1.comparisons_pb2 import Compare


@spells_out_options
class Loom(Catalog):
    """A connection to a Sparkloom server. `sl.connect` makes one."""

    def __init__(self, link: Link, resources: ExitStack) -> None:
        super().__init__(link)
        self._resources = resources

    @property
    def spark(self) -> SparkSession:
        """The Spark Connect session. One that `connect` opened is replaced if it is lost."""
        return self._link.live_session()

    @overload
    def train(
        self,
        model: str | Model | None,
        data: Table,
        *,
        dry_run: Literal[False] = False,
        **options: Unpack[TrainOptions],
    ) -> Job: ...

    @overload
    def train(
        self,
        model: str | Model | None,
        data: Table,
        *,
        dry_run: Literal[True],
        **options: Unpack[TrainOptions],
    ) -> MemoryPlan: ...

    def train(
        self,
        model: str | Model | None,
        data: Table,
        *,
        dry_run: bool = False,
        **options: Unpack[TrainOptions],
    ) -> Job | MemoryPlan:
        """Copies the data into the server's store, and starts a job that outlives this process.

        Args:
            model: A hub id, a stored model's handle or alias to train it further, or the URI of a folder on
                the cluster. None for a CustomTask.
            data: A Spark, pandas, Arrow or `datasets` table, a list of dicts, a HubDataset, or the Path of
                a folder with a sub-folder of images for each class.
            dry_run: Gives the plan for the job's memory, and starts nothing.
        """
        plan = plans.train_message(self._resolved(model), self._with_teacher(options))
        if dry_run:
            return MemoryPlan._from(self._link.command(plan_training=plan, shown=True).memory_plan)
        held_out = None if plan.options.HasField("validation_fraction") else options.get("validation")
        columns = set() if options.get("teacher") else plans.columns_named_by(options.get("task"))
        job_id = uuid.uuid4().hex

        def submit(session: SparkSession) -> jobs_pb2.JobInfo:
            plan.data.CopyFrom(tables.table_message(session, data, columns))
            if held_out is not None:
                plan.validation.CopyFrom(tables.table_message(session, held_out, columns))
            return self._link.command(job_id, session, shown=True, train=plan).job

        try:
            return Job(
                self._link, self._link.in_session(submit, tables.session_of(data, held_out)), submitted=True
            )
        except KeyboardInterrupt:
            print(f"sparkloom: if loom.jobs() lists {job_id}, the job was submitted.", file=sys.stderr)
            raise

    def sweep(
        self,
        model: str | Model | None,
        data: Table,
        *,
        search: Search,
        trials: int | None = None,
        metric: str = "loss",
        **options: Unpack[TrainOptions],
    ) -> Sweep:
        """Trains once for each choice of options, on one copy of the data. It needs `validation`.

        Args:
            model: As in `train`.
            data: As in `train`.
            search: From options of `train` to a list of values, or to a function of a random.Random. All
                trials share the other options.
            trials: How many choices to draw. By default, every combination of the lists.
            metric: The validation metric that ranks the trials.
        """
        return start_sweep(
            self._link,
            self.train,
            self._resolved(model),
            data,
            search,
            trials,
            metric,
            self._with_teacher(options),
        )

    @overload
    def score(
        self,
        model: str | Model,
        data: Rows,
        *,
        key: str | Sequence[str],
        agreement: float,
        **options: Unpack[CascadeOptions],
    ) -> CascadeJob: ...

    @overload
    def score(
        self,
        model: str | Model,
        data: Rows,
        *,
        key: str | Sequence[str],
        agreement: None = None,
        **options: Unpack[ScoreOptions],
    ) -> ScoringJob: ...

    def score(
        self,
        model: str | Model,
        data: Rows,
        *,
        key: str | Sequence[str],
        agreement: float | None = None,
        **options: Unpack[CascadeOptions],
    ) -> ScoringJob:
        """Copies the rows into the server's store, and starts a job that writes their predictions.

        Args:
            model: A handle, a stored model's name, a hub id or a URI. The job keeps the version that this
                stands for now.
            data: A DataFrame, or rows on the client. It is read once.
            key: The column, or columns, to write beside each prediction, which always has its details.
            agreement: Such as 0.95. A small student then answers in the model's place where it can, and at
                least this share of the rows get the answer that the model would give.
        """
        refuse_unknown("score", options, ("key", "agreement", *CascadeOptions.__annotations__))
        cascade, others = cascade_message(agreement, options, self._source)
        info = start_scoring(self._link, self._stored(model), data, key, others, cascade)
        return (ScoringJob if cascade is None else CascadeJob)(self._link, info, submitted=True)

    def compare(
        self,
        models: Sequence[str | Model],
        data: Table,
        *,
        by: str | None = None,
        metric: str | None = None,
        generate: bool = False,
        **options: Unpack[EvaluateOptions],
    ) -> Comparison:
        """Evaluates models on the same rows, and tells how surely each differs from the first.

        Args:
            models: Handles, stored models' names, hub ids or URIs. The first is the baseline.
            data: Labelled rows, as in `Model.evaluate`. They are read once.
            by: A column. The figures are also given for each of its values.
            metric: The metric that decides, and is shown for each slice. By default, the task's main one.
            generate: As in `Model.evaluate`, like the other options.
        """
        if isinstance(models, str) or not isinstance(models, Sequence) or len(models) < 2:
            raise PlanError("compare takes a list of two or more models, the baseline first.")
        first, *others = map(self._stored, models)
        values = {"first": first._evaluate_message(by, generate, options), "metric": metric}
        request = build(Compare, {**values, "others": [each._reference for each in others]}, owner="compare")
        comparison = first._compare(others, request, data)
        comparison._warn()
        return comparison

    def job(self, id: str) -> Job[Any]:
        """Attaches to a job, from any process, by its id or a prefix of that. An admin finds anyone's."""
        reference = build(jobs_pb2.JobRef, {"id": id}, owner="job")
        return self._attach(self._link.query(job=reference).job)

    def jobs(
        self,
        *,
        status: str | Sequence[str] | None = None,
        kind: str | None = None,
        search: str | None = None,
        limit: int | None = None,
        all_tenants: bool = False,
        owner: str | None = None,
    ) -> list[Job[Any]]:
        """Your jobs, newest first. A job is listed if it passes every filter.

        Args:
            status: One or more of submitting, queued, running, succeeded, failed and cancelled.
            kind: train, score or cascade.
            search: The start of a job's id, or a part of its name, person, base model or output.
            limit: Gives only this many of the newest.
            all_tenants: For an admin: everyone's jobs.
            owner: For an admin: this tenant's jobs.
        """
        listing = listings.job_listing(status, kind, search=search, all_tenants=all_tenants, owner=owner)
        found, total = listings.fetch(self._link, "jobs", listing, limit)
        return notebook.Listing(map(self._attach, found), "Jobs", summaries.job_line, total)

    def usage(self, *, all_tenants: bool = False, days: int | None = None) -> list[dict[str, Any]]:
        """Your slot-seconds, rows, stored bytes and tokens, in all and by job, and your queries' predictions.

        Args:
            all_tenants: For an admin: every tenant's.
            days: Also gives `days`, with what was used on each of so many, up to today in UTC. At most 366.
        """
        return fetch_usage(self._link, all_tenants=all_tenants, days=days)

    def close(self) -> None:
        """Closes the session or local server that `connect` started. Remote jobs keep running."""
        self._resources.close()

    def _attach(self, info: jobs_pb2.JobInfo) -> Job[Any]:
        kind = CascadeJob if info.HasField("cascade") else ScoringJob if info.HasField("output") else Job
        return kind(self._link, info)

    def _with_teacher(self, options: TrainOptions) -> TrainOptions:
        teacher = options.get("teacher")
        return {**options, "teacher": self._stored(teacher)} if teacher else options

    def _resolved(self, model: str | Model | None) -> str | Model | None:
        return self.model(str(model)) if production.names_alias(model) or endpoint_in(model) else model

    def __enter__(self) -> Loom:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Loom {self._link.address}>"
