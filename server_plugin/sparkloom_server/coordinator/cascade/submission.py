"""From a Cascade message to its two steps: settling who answers each row, and writing the answers."""

from __future__ import annotations

import hashlib
import json
import secrets
import uuid
from collections.abc import Callable
from functools import partial

from msgspec.structs import replace

from sparkloom_protos.errors import DataError
from sparkloom_protos.v1.cascades_pb2 import Cascade, CascadeReport
from sparkloom_protos.v1.models_pb2 import ModelSource
from sparkloom_server.cascade.state import State, StudentFiles
from sparkloom_server.coordinator.cascade.distilling import DistillingStep
from sparkloom_server.coordinator.cascade.merging import MergingStep
from sparkloom_server.coordinator.cascade.promises import classes_of, promise_of, require_shares
from sparkloom_server.coordinator.cascade.students import StudentBase, open_student
from sparkloom_server.coordinator.jobs.kind import Kind, Submission
from sparkloom_server.coordinator.scoring.submission import ScoringKind
from sparkloom_server.coordinator.tenancy.access import Access
from sparkloom_server.coordinator.tenancy.job_parts import Distilling, Part, Scoring
from sparkloom_server.coordinator.tenancy.job_records import CascadeJob
from sparkloom_server.coordinator.training.splitting import seen_rows_of
from sparkloom_server.inference.prediction import predictor_for
from sparkloom_server.store.store import Store
from sparkloom_server.store.tables import TableReader
from sparkloom_server.tasks.columns import NULLABLE_ROLES

# One task ranks them all.
MAX_ROWS = 50_000_000
# They tell whether a cell holds a text or an image.
_SAMPLE_ROWS = 32


class CascadeKind(Kind):
    command, record, steps = "cascade", CascadeJob, {Distilling: DistillingStep, Scoring: MergingStep}

    def asks_for(self, plan: Cascade) -> tuple[int, int]:
        return plan.score.workers, 0

    def submit(self, submission: Submission, plan: Cascade) -> list[Part]:
        access, scorings = submission.access, ScoringKind(self.services)
        # All that can be refused before the rows are copied.
        self.services.sources.outline(access, plan.student, weights=True)
        require_shares(plan)
        large = access.usable_model(plan.score.model)
        scoring = scorings.part(
            submission, plan.score, large, lambda part: promise_of(plan, classes_of(part))
        )
        try:
            first = self._distilling(access, plan, scoring)
        except BaseException:
            scorings.abandon(scoring)
            raise
        workers = scorings.workers(access.tenant, plan.score.workers)
        return [replace(first, workers=workers), replace(scoring, shows_at_end=True)]

    def _distilling(self, access: Access, plan: Cascade, scoring: Scoring) -> Distilling:
        snapshot, store, labels = scoring.snapshot, access.namespace.store, classes_of(scoring)
        assert snapshot
        if (rows := snapshot.training.rows) > MAX_ROWS:
            raise DataError(
                f"A job with agreement takes up to {MAX_ROWS:,} rows, and this one has {rows:,}. Score them "
                "in parts, with incremental=True."
            )
        purpose = hashlib.sha256(
            json.dumps([scoring.place, labels.values, [*plan.score.input_columns]]).encode()
        )
        inputs = _input_places(store, scoring, len(plan.score.input_columns))
        sample = TableReader(store, snapshot.training).block(0).columns[inputs] if rows else []
        opened = partial(
            open_student,
            self.services,
            access,
            types=snapshot.arrow_schema.types[inputs],
            sample=[column.drop_null()[:_SAMPLE_ROWS] for column in sample],
        )
        (source, base), promise = _base(access, plan, purpose.hexdigest(), opened), promise_of(plan, labels)
        report = CascadeReport(agreement=plan.agreement, confidence=promise.confidence, rows=rows)
        if not rows:
            report.MergeFrom(CascadeReport(spared_rows=0, certified=1, estimated=1))
        part = Distilling(
            id=uuid.uuid4().hex,
            name=scoring.name,
            base_model=scoring.base_model,
            model_spec=base.embedder.model_spec,
            snapshot=snapshot,
            promise=promise,
            seed=plan.seed if plan.HasField("seed") else secrets.randbits(63),
            labels=labels,
            embedder_id=base.embedder.id,
            embedder_title=base.embedder.title,
            images=base.images,
            inputs=base.inputs,
            purpose=purpose.hexdigest(),
            state=State(report=report),
        )
        # Copies, since the job must outlast the models.
        copy = partial(store.copy, folder=snapshot.folder)
        if source.HasField("stored") and (seen := seen_rows_of(access, source.stored)):
            part = replace(part, base_seen_rows=copy(seen))
        if not (base.probe and base.labels and base.labels.values == labels.values):
            return part
        # Another tenant's examples are made of its rows.
        if not (base.earlier and base.earlier.name and base.earlier.owner == access.tenant):
            return replace(part, earlier=StudentFiles(copy(base.probe)))
        examples = base.earlier.examples and copy(base.earlier.examples)
        title = base.earlier.title
        files = StudentFiles(copy(base.probe), examples, _fell_short(access, title, part.purpose))
        part = replace(part, earlier=files, earlier_title=title)
        return part if rows else replace(part, student=title, state=State(student=files, report=report))


def _base(
    access: Access, plan: Cascade, purpose: str, opened: Callable[[ModelSource], StudentBase]
) -> tuple[ModelSource, StudentBase]:
    """The output's last student, unless the plan names another, or a model that it is not built on."""
    named = opened(plan.student) if plan.student.WhichOneof("kind") else None
    fitting = [each for each in access.namespace.named_models() if each.purpose == purpose]
    if fitting and plan.score.incremental:
        last = opened(source := ModelSource(stored=max(fitting, key=lambda each: each.created_at).reference))
        if not named or _is_made_of(last, named):
            return source, last
    return plan.student, named or opened(plan.student)


def _fell_short(access: Access, student: str, purpose: str) -> bool:
    """In the last job that tested it for this output."""
    records = sorted(access.namespace.jobs.readable(), key=lambda record: record.created_at, reverse=True)
    parts = (part for record in records for part in record.parts_of(Distilling) if part.state.sample)
    return next(
        (part.state.fell_short for part in parts if (part.student, part.purpose) == (student, purpose)), False
    )


def _is_made_of(student: StudentBase, named: StudentBase) -> bool:
    probes = {each.probe.sha256 for each in (student, named) if each.probe}
    return student.embedder.id == named.embedder.id and len(probes) == 1


def _input_places(store: Store, scoring: Scoring, count: int) -> slice:
    """In the snapshot. A chat's tools come last, and say nothing of the row."""
    roles = predictor_for(scoring.model_spec.plan(store), "predict", scoring.options).roles[:count]
    return slice(len(scoring.key), len(scoring.key) + sum(role not in NULLABLE_ROLES for role in roles))
