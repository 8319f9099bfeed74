"""From a Score message to a scoring step that is ready to be queued."""

from __future__ import annotations

from collections.abc import Callable
from urllib.parse import unquote, urlsplit

import pyarrow as pa
from msgspec.structs import replace
from pyspark.sql.connect.dataframe import DataFrame

from sparkloom_protos.columns import find_field, quoted
from sparkloom_protos.errors import NotAllowedError, PlanError
from sparkloom_protos.v1.production_pb2 import Score
from sparkloom_server.config import Config
from sparkloom_server.coordinator.ingest import frames
from sparkloom_server.coordinator.jobs.kind import Kind, Submission
from sparkloom_server.coordinator.scoring import keys
from sparkloom_server.coordinator.scoring.inputs import Folder
from sparkloom_server.coordinator.scoring.intake import Intake
from sparkloom_server.coordinator.scoring.output import Output
from sparkloom_server.coordinator.scoring.runner import ScoringStep, prediction_type
from sparkloom_server.coordinator.scoring.table import full_name
from sparkloom_server.coordinator.spark import plans
from sparkloom_server.coordinator.tenancy import limits, policy
from sparkloom_server.coordinator.tenancy.job_parts import Part, Scoring, Snapshot
from sparkloom_server.coordinator.tenancy.job_records import ScoringJob
from sparkloom_server.coordinator.tenancy.namespace import SNAPSHOTS
from sparkloom_server.coordinator.tenancy.records import ModelRecord
from sparkloom_server.coordinator.tenancy.roots import Roots
from sparkloom_server.inference.endpoints.bodies import check_options
from sparkloom_server.inference.functions import check_no_pair, could_take_pair
from sparkloom_server.inference.prediction import check_argument_count, predictor_for
from sparkloom_server.inference.scoring import OUTPUT_COLUMN
from sparkloom_server.store.store import Store
from sparkloom_server.store.uris import normalise_uri

# Under dynamic allocation the cluster may have no slots yet, and grows only for tasks that wait.
_FEWEST_DYNAMIC_WORKERS = 8


class ScoringKind(Kind):
    command, record, steps = "score", ScoringJob, {Scoring: ScoringStep}

    def asks_for(self, plan: Score) -> tuple[int, int]:
        return plan.workers, 0

    def submit(self, submission: Submission, plan: Score) -> list[Part]:
        return [self.part(submission, plan, submission.access.usable_model(plan.model))]

    def part(
        self,
        submission: Submission,
        plan: Score,
        model: ModelRecord,
        accept: Callable[[Scoring], object] = lambda part: None,
    ) -> Scoring:
        """`accept` may refuse the part before anything is copied or reserved."""
        services, access = self.services, submission.access
        config, environment = services.config.for_tenant(access.tenant), services.launcher.environment
        self._check(config, plan, model)
        with services.launcher.sessions.of_caller(submission.caller) as session:
            to, uri = (full_name(session, plan.to_table), "") if plan.to_table else _folder(config, plan.to)
            part = Scoring(
                id=submission.id,
                name=f"score-{model.name or submission.id[:8]}",
                base_model=model.title,
                model_spec=model.model_spec,
                model_id=model.id,
                to=to,
                uri=uri,
                options=plan.options,
                key=list(plan.key),
                overwrite=plan.overwrite,
                incremental=plan.incremental,
                max_failed=plan.max_failed if plan.HasField("max_failed") else None,
            )
            if plan.token_budget:
                part = part.with_token_budget(plan.token_budget)
            rows = plans.callers_frame(session, plan.data.relation)
            frame, schema, columns = _columns(rows, plan, compared=part.holds_keys_once)
            written = keys.output_schema(schema, part.key, prediction_type(services, access.tenant, part))
            part = replace(part, schema=written.serialize().to_pybytes())
            accept(part)
            folder = access.namespace.new_folder(SNAPSHOTS)
            try:
                intake = Intake(services, submission, part, frame, folder)
                part, table = intake.for_table() if part.is_table else intake.for_folder(rows, schema)
            except BaseException:
                environment.store.delete_folder(folder)
                raise
        snapshot = Snapshot(folder, columns, schema.serialize().to_pybytes(), table)
        workers = self.workers(access.tenant, plan.workers)
        if (endpoint := model.model_spec.endpoint) and not plan.workers:
            workers = min(workers, endpoint.useful_slots)
        counts = {"rows": table.rows, "failed_rows": 0, "truncated_rows": 0, **part.counts}
        return replace(part, workers=workers, snapshot=snapshot, counts=counts)

    def abandon(self, part: Scoring) -> None:
        """For a job that is refused after all."""
        assert part.snapshot
        self.services.launcher.environment.store.delete_folder(part.snapshot.folder)
        if not part.is_table:
            Output(Store(part.uri), part.to, part.id).give_up_claim()

    def workers(self, tenant: str, asked: int) -> int:
        cluster, quota = self.services.cluster, self.services.config.for_tenant(tenant).max_workers
        fewest = _FEWEST_DYNAMIC_WORKERS if cluster.dynamic_allocation else 1
        workers = asked or max(cluster.settled_slots(1), fewest)
        return min(workers, quota or workers)

    def _check(self, config: Config, plan: Score, model: ModelRecord) -> None:
        if bool(plan.to) == bool(plan.to_table):
            raise PlanError("A scoring job needs one output: a folder as `to`, or a table as `to_table`.")
        if plan.incremental and plan.overwrite:
            raise PlanError("incremental adds to the output, and overwrite replaces it. Choose one of them.")
        policy.check_model_spec(config, model.model_spec)
        task = model.model_spec.plan(self.services.launcher.environment.store)
        plan.options.details = True
        check_options(model.model_spec.endpoint, "predict", plan.options)
        limits.cap_generation(self.services.config, task, plan.options)
        check_argument_count(
            predictor := predictor_for(task, "predict", plan.options), len(plan.input_columns)
        )
        if model.job_id and could_take_pair(predictor.roles, task.input_columns()):
            check_no_pair(len(plan.input_columns))
        if not plan.data.relation:
            raise PlanError("A scoring job reads a DataFrame or local rows.")
        if not plan.key or len({OUTPUT_COLUMN, *map(str.casefold, plan.key)}) != 1 + len(plan.key):
            raise PlanError(f"key must name one or more different columns, none of them {OUTPUT_COLUMN!r}.")


def _folder(config: Config, to: str) -> tuple[str, str]:
    """As Spark reads it, and as we do."""
    if not to.startswith(("/", "file:")) and "://" not in to:
        raise PlanError(f"to must be a folder on the cluster, such as s3a://corp/scored, not {to!r}.")
    uri, store = Roots(config).writable_uri(to), normalise_uri(config.store)
    if Folder(uri).holds(store) or Folder(store).holds(uri):
        raise NotAllowedError(f"{to} is in the server's store, or holds it. Choose another folder.")
    # Spark reads a path as it is written, and knows S3 by another scheme than Arrow does.
    return f"file:{unquote(urlsplit(uri).path)}" if uri.startswith("file:") else to.partition("?")[0], uri


def _columns(frame: DataFrame, plan: Score, *, compared: bool) -> tuple[DataFrame, pa.Schema, dict[str, str]]:
    frames.refuse_stream(frame)
    columns = {f"key_{number}": name for number, name in enumerate(plan.key)}
    columns |= {f"input_{number}": name for number, name in enumerate(plan.input_columns)}
    cells = list(columns)[len(plan.key) :] if plan.options.template else []
    paths = (quoted(*find_field(name, frame.schema)) for name in plan.key)
    key = {name: field.dataType for name, field in zip(plan.key, frame.select(*paths).schema, strict=True)}
    for name, kind in key.items():
        keys.check_key(name, kind, compared=compared)
    chosen, schema = frames.by_role(frame, columns, {}, as_text=cells)
    return chosen, keys.with_key_types(schema, key), columns
