from __future__ import annotations

import os
import sys
import uuid
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, Literal, overload

from typing_extensions import Unpack

from sparkloom import plans, production
from sparkloom.comparison import Comparison
from sparkloom.data import tables
from sparkloom.data.tables import Rows, Table
from sparkloom.display import notebook, summaries
from sparkloom.endpoints import EndpointOptions, endpoint_in, open_message
from sparkloom.inference_options import EvaluateOptions, PredictOptions
from sparkloom.job import Job
from sparkloom.memory_plan import MemoryPlan
from sparkloom.model import Model
from sparkloom.options.descriptions import spells_out_options
from sparkloom.options.messages import build, refuse_unknown
from sparkloom.scoring import ScoringJob, attach, start_scoring
from sparkloom.sweeps import Search, Sweep, start_sweep
from sparkloom.tasks import Task
from sparkloom.training_options import HubOptions, TrainOptions
from sparkloom.transport import transfers
from sparkloom.transport.link import Link
from sparkloom.transport.spark import SparkSession
from sparkloom_protos.errors import NotFoundError, PlanError
from sparkloom_protos.v1 import jobs_pb2, models_pb2, production_pb2
from sparkloom_protos.v1.comparisons_pb2 import Compare


@spells_out_options
class Loom:
    """A connection to a Sparkloom server. `sl.connect` makes one."""

    def __init__(self, link: Link, resources: ExitStack) -> None:
        self._link = link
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

    def score(
        self,
        model: str | Model,
        data: Rows,
        *,
        to: str | os.PathLike[str] | None = None,
        to_table: str | None = None,
        key: str | Sequence[str],
        input_columns: str | Sequence[str] | None = None,
        incremental: bool = False,
        overwrite: bool = False,
        max_failed: float | None = None,
        workers: int | None = None,
        token_budget: int | None = None,
        **options: Unpack[PredictOptions],
    ) -> ScoringJob:
        """Copies the rows into the server's store, and starts a job that writes their predictions.

        Args:
            model: A handle, a stored model's name, a hub id or a URI. The job keeps the version that this
                stands for now.
            data: A DataFrame, or rows on the client. It is read once.
            to: A folder on the cluster, under a root that the operator allows. It gets Parquet files.
            to_table: In place of a folder, a table of Spark's catalog. It is made if it is missing.
            key: The column, or columns, to write beside each prediction, which always has its details.
            input_columns: As in `Model.transform`.
            incremental: Scores only the keys that the output lacks, and adds them.
            overwrite: Replaces what the output holds, unless that is the input.
            max_failed: Fails the job, and writes nothing, if more of the new rows fail. Below 1 it is a
                share of them, and otherwise a number.
            workers: The most slots to use. By default all, or as many as an endpoint needs.
            token_budget: For an endpoint: the job stops when it has spent this many tokens.
        """
        values = {
            "to": os.fspath(to) if isinstance(to, os.PathLike) else to,
            "key": key,
            "input_columns": input_columns,
            "to_table": to_table,
            "incremental": incremental,
            "overwrite": overwrite,
            "max_failed": max_failed,
            "workers": workers,
            "token_budget": token_budget,
        }
        return start_scoring(self._link, self._stored(model), data, values, options)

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
        return attach(self._link, self._link.query(job=reference).job)

    def jobs(self, *, all_tenants: bool = False) -> list[Job[Any]]:
        """Your jobs, newest first. An admin may ask for those of `all_tenants`."""
        found = self._link.query(jobs={"all_tenants": all_tenants}).jobs.jobs
        return notebook.Listing([attach(self._link, info) for info in found], "Jobs", summaries.job_row)

    def model(self, name: str) -> Model:
        """A stored model: "topics:2", "topics@production", or "topics" for the latest version.

        "ada/topics" is one that ada shares. The handle keeps its version, whatever an alias does later.
        "endpoint:big" is `endpoint("big")`.
        """
        if endpoint := endpoint_in(name):
            return self.endpoint(endpoint)
        return Model(self._link, self._link.query(model=production.parse_name(name)).model)

    def models(self, *, all_tenants: bool = False) -> list[Model]:
        """Every version of your stored models, by name. `all_tenants` adds those shared with you."""
        found = self._link.query(models={"all_tenants": all_tenants}).models.models
        return notebook.Listing([Model(self._link, info) for info in found], "Models", summaries.model_row)

    def pretrained(self, model: str, *, task: Task | None = None, **options: Unpack[HubOptions]) -> Model:
        """A hub model, or a folder on the cluster, to use as it is. By default its config names the task."""
        refuse_unknown("pretrained", options, ("task", *HubOptions.__annotations__))
        source = plans.model_source(model, **options)
        request = models_pb2.ImportModel(
            source=source, task=None if task is None else plans.task_message(task)
        )
        return Model(self._link, self._link.command(import_model=request, shown=True).model)

    def endpoint(
        self, name: str | None = None, *, task: Task | None = None, **options: Unpack[EndpointOptions]
    ) -> Model:
        """A model behind an OpenAI-compatible server, such as vLLM or a hosted API.

        Args:
            name: One that `endpoints` lists. With `url`, the name that its tokens are counted under.
            task: Names the columns that it reads. By default, `prompt` and `completion`, or `text` to embed.
        """
        return Model(self._link, self._link.command(open_endpoint=open_message(name, task, options)).model)

    def endpoints(self) -> list[dict[str, Any]]:
        """Those that the operator lets you use, each with its model, its kind and its limits."""
        return list(map(production.all_fields, self._link.query(endpoints={}).endpoints.endpoints))

    def upload(
        self, folder: str | os.PathLike[str], *, name: str, task: Task | None = None, progress: bool = True
    ) -> Model:
        """Stores a folder that `save_pretrained` wrote on this machine, as the next version of `name`."""
        values = {"name": name, "task": None if task is None else plans.task_message(task)}
        request = build(models_pb2.FinishUpload, values, owner="upload")
        return Model(self._link, transfers.upload(self._link, folder, request, progress=progress))

    def aliases(self, *, all_tenants: bool = False) -> list[dict[str, Any]]:
        """Your aliases, each with its version and its history. A dropped one has the version None.

        An admin may ask for those of `all_tenants`, which are named as in "ada/router@production".
        """
        found = self._link.query(aliases={"all_tenants": all_tenants}).aliases.aliases
        return list(map(production.alias_row, found))

    def rollback(self, alias: str, *, note: str | None = None, force: bool = False) -> Model:
        """Points an alias, such as "router@production", at the version before, and returns that.

        Called again, it goes further back. `note` and `force` are as in `Model.set_alias`. An admin may name
        another tenant's, as in "ada/router@production".
        """
        request = production.parse_name(alias)
        request.MergeFrom(
            build(models_pb2.ModelName, {"force": force or None, "note": note}, owner="rollback")
        )
        return Model(self._link, self._link.command(rollback=request).model)

    def drop_alias(self, alias: str) -> None:
        """Removes an alias that no function follows. Its history stays."""
        self._link.command(drop_alias=production.parse_name(alias))

    def create_function(
        self, name: str, model: str | Model, *, replace: bool = False, **options: Unpack[PredictOptions]
    ) -> None:
        """Makes a model a SQL function in all your sessions, from any client, until you drop it.

        Given "router@production", the function follows that alias. Given a handle, another name or a hub
        id, it keeps one version. The model may be one that another tenant shares.
        """
        call = self._stored(model)._call("predict", options)
        alias = production.parse_name(str(model)).alias if production.names_alias(model) else None
        values = {
            "name": name,
            "model": call.model,
            "alias": alias,
            "options": call.options,
            "replace": replace,
        }
        self._link.command(
            create_function=build(production_pb2.CreateFunction, values, owner="create_function")
        )

    def functions(self) -> list[dict[str, Any]]:
        """Your lasting functions, each with its model, the version that it calls now, and its options.

        One whose model is no longer shared has a "problem" that says so.
        """
        return list(map(production.function_row, self._link.query(functions={}).functions.functions))

    def drop_function(self, name: str) -> None:
        """Removes a lasting function from all your sessions."""
        self._link.command(
            drop_function=build(production_pb2.FunctionRef, {"name": name}, owner="drop_function")
        )

    def usage(self, *, all_tenants: bool = False) -> list[dict[str, Any]]:
        """Your slot-seconds, rows, stored bytes and endpoints' tokens, in all and by job.

        An admin may ask for `all_tenants`.
        """
        return production.usage_rows(self._link.query(usage={"all_tenants": all_tenants}).usage.usage)

    def close(self) -> None:
        """Closes the session or local server that `connect` started. Remote jobs keep running."""
        self._resources.close()

    def _stored(self, model: str | Model) -> Model:
        if not isinstance(model, str | Model):
            raise PlanError(f"A model is a handle, or a name such as 'router@production', not {model!r}.")
        if isinstance(model, Model):
            return model
        if "://" in model or model.startswith((".", "/", "~")):
            return self.pretrained(model)
        try:
            return self.model(model)
        except NotFoundError as not_shared:
            if not production.may_be_hub_id(model):
                raise
            try:
                return self.pretrained(model)
            except NotFoundError as error:
                raise NotFoundError(f"{not_shared} {error.problem}", remedy=error.remedy) from None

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
