"""From a Score message to the record of a job that is ready to be queued."""

from __future__ import annotations

import time
from collections.abc import Callable
from urllib.parse import unquote, urlsplit

import msgspec
import pyarrow as pa
from pyspark.sql.connect.dataframe import DataFrame

from sparkloom_protos.columns import find_field, quoted
from sparkloom_protos.errors import NotAllowedError, PlanError
from sparkloom_protos.v1.production_pb2 import Score
from sparkloom_protos.v1.training_pb2 import TrainingOptions
from sparkloom_server.config import Config
from sparkloom_server.coordinator.ingest import frames, snapshots
from sparkloom_server.coordinator.scoring import keys
from sparkloom_server.coordinator.scoring.inputs import Folder, refuse_input_in, refuse_unknown_input
from sparkloom_server.coordinator.scoring.output import Output
from sparkloom_server.coordinator.spark import plans
from sparkloom_server.coordinator.spark.cluster import Cluster
from sparkloom_server.coordinator.spark.sessions import Sessions
from sparkloom_server.coordinator.tenancy import limits, policy
from sparkloom_server.coordinator.tenancy.access import Access
from sparkloom_server.coordinator.tenancy.identity import Caller
from sparkloom_server.coordinator.tenancy.job_records import QUEUED, SUBMITTING, JobRecord, Scoring, Snapshot
from sparkloom_server.coordinator.tenancy.namespace import SNAPSHOTS
from sparkloom_server.coordinator.tenancy.outputs import Outputs
from sparkloom_server.coordinator.tenancy.roots import Roots
from sparkloom_server.executor.environment import Environment
from sparkloom_server.inference.functions import check_no_pair, could_take_pair
from sparkloom_server.inference.prediction import check_argument_count, predictor_for
from sparkloom_server.inference.scoring import OUTPUT_COLUMN
from sparkloom_server.store.uris import normalise_uri

# Under dynamic allocation the cluster may have no slots yet, and grows only for tasks that wait.
_FEWEST_DYNAMIC_WORKERS = 8


class ScoreSubmitter:
    def __init__(
        self, config: Config, cluster: Cluster, sessions: Sessions, environment: Environment, outputs: Outputs
    ) -> None:
        self._outputs = outputs
        self._config = config
        self._cluster = cluster
        self._sessions = sessions
        self._environment = environment

    def submit(
        self, caller: Caller, access: Access, job_id: str, plan: Score, announce: Callable[[JobRecord], None]
    ) -> JobRecord:
        """Checks the plan, calls `announce`, and then copies the rows."""
        (record, output), store = self._record(access, job_id, plan), self._environment.store
        with self._sessions.of_caller(caller) as session:
            rows = plans.callers_frame(session, plan.data.relation)
            frame, schema, columns = _columns(rows, plan)
            if plan.overwrite and output.holds_others():
                refuse_input_in(output, rows)
            with self._outputs.claiming_for_job(access.tenant, output.store.uri):
                announce(record)
            folder = access.namespace.new_folder(SNAPSHOTS)
            try:
                table = snapshots.copy_every_row(self._environment, folder, frame, schema)
                if plan.overwrite and not table.rows:
                    refuse_unknown_input(output, "the files of a query without rows")
            except BaseException:
                store.delete_folder(folder)
                raise
        snapshot = Snapshot(folder, columns, schema.serialize().to_pybytes(), table, None, [], 0)
        slots = self._cluster.settled_slots(1)
        usual = max(slots, _FEWEST_DYNAMIC_WORKERS if self._cluster.dynamic_allocation else 1)
        counts = {"rows": table.rows, "failed_rows": 0, "truncated_rows": 0}
        return msgspec.structs.replace(
            record, status=QUEUED, workers=plan.workers or usual, snapshot=snapshot, counts=counts
        )

    def _record(self, access: Access, job_id: str, plan: Score) -> tuple[JobRecord, Output]:
        model = access.usable_model(plan.model)
        policy.check_model_spec(self._config.for_tenant(access.tenant), model.model_spec)
        task = model.model_spec.plan(self._environment.store)
        plan.options.details = True
        limits.cap_generation(self._config, task, plan.options)
        check_argument_count(
            predictor := predictor_for(task, "predict", plan.options), len(plan.input_columns)
        )
        if model.job_id and could_take_pair(predictor.roles, task.input_columns()):
            check_no_pair(len(plan.input_columns))
        if not plan.data.relation:
            raise PlanError("A scoring job reads a DataFrame or local rows.")
        if not plan.key or len({OUTPUT_COLUMN, *map(str.casefold, plan.key)}) != 1 + len(plan.key):
            raise PlanError(f"key must name one or more different columns, none of them {OUTPUT_COLUMN!r}.")
        scoring = self._scoring(access.tenant, model.id, plan)
        output = Output(scoring.uri, scoring.to, job_id)
        if not plan.overwrite or output.store.is_file(""):
            output.require_empty()
        record = JobRecord(
            id=job_id,
            owner=access.tenant,
            name=f"score-{model.name or job_id[:8]}",
            status=SUBMITTING,
            base_model=model.title,
            created_at=time.time(),
            model_spec=model.model_spec,
            options=TrainingOptions(),
            scoring=scoring,
        )
        return record, output

    def _scoring(self, tenant: str, model_id: str, plan: Score) -> Scoring:
        if not plan.to.startswith(("/", "file:")) and "://" not in plan.to:
            raise PlanError(
                f"to must be a folder on the cluster, such as s3a://corp/scored, not {plan.to!r}."
            )
        uri = Roots(self._config.for_tenant(tenant)).writable_uri(plan.to)
        store = normalise_uri(self._config.store)
        if Folder(uri).holds(store) or Folder(store).holds(uri):
            raise NotAllowedError(f"{plan.to} is in the server's store, or holds it. Choose another folder.")
        # Spark reads a path as it is written, and knows S3 by another scheme than Arrow does.
        to = f"file:{unquote(urlsplit(uri).path)}" if uri.startswith("file:") else plan.to.partition("?")[0]
        return Scoring(to, uri, model_id, plan.options, list(plan.key), plan.overwrite)


def _columns(frame: DataFrame, plan: Score) -> tuple[DataFrame, pa.Schema, dict[str, str]]:
    frames.refuse_stream(frame)
    columns = {f"key_{number}": name for number, name in enumerate(plan.key)}
    columns |= {f"input_{number}": name for number, name in enumerate(plan.input_columns)}
    cells = list(columns)[len(plan.key) :] if plan.options.template else []
    paths = (quoted(*find_field(name, frame.schema)) for name in plan.key)
    key = {name: field.dataType for name, field in zip(plan.key, frame.select(*paths).schema, strict=True)}
    for name, kind in key.items():
        keys.check_key(name, kind)
    chosen, schema = frames.by_role(frame, columns, {}, as_text=cells)
    return chosen, keys.with_key_types(schema, key), columns
