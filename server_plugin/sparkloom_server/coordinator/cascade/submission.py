"""From a Cascade message to its two steps: settling who answers each row, and writing the answers."""

from __future__ import annotations

import hashlib
import json
import secrets
import uuid

import pyarrow as pa
from msgspec.structs import replace
from sparkloom_server.coordinator.cascade.students import StudentBase, open_student

from sparkloom_protos.errors import DataError, PlanError, suggest
from sparkloom_protos.v1.cascades_pb2 import Cascade, CascadeReport, Recall
from sparkloom_protos.v1.models_pb2 import ModelSource
from sparkloom_server.cascade.certificate import Promise
from sparkloom_server.cascade.state import State, StudentFiles
from sparkloom_server.coordinator.cascade.distilling import DistillingStep
from sparkloom_server.coordinator.cascade.merging import MergingStep
from sparkloom_server.coordinator.jobs.kind import Kind, Submission
from sparkloom_server.coordinator.scoring.submission import ScoringKind
from sparkloom_server.coordinator.tenancy.access import Access
from sparkloom_server.coordinator.tenancy.job_parts import Distilling, Part, Scoring
from sparkloom_server.coordinator.tenancy.job_records import CascadeJob
from sparkloom_server.coordinator.tenancy.records import ModelRecord
from sparkloom_server.inference.scoring import OUTPUT_COLUMN
from sparkloom_server.store.store import Store, StoredFile
from sparkloom_server.tasks.labels import Labels

# One task ranks them all.
MAX_ROWS = 100_000_000


class CascadeKind(Kind):
    command, record, steps = "cascade", CascadeJob, {Distilling: DistillingStep, Scoring: MergingStep}

    def asks_for(self, plan: Cascade) -> tuple[int, int]:
        return plan.score.workers, 0

    def submit(self, submission: Submission, plan: Cascade) -> list[Part]:
        access, scoring_kind = submission.access, ScoringKind(self.services)
        large, first = access.usable_model(plan.score.model), list[tuple[Distilling, StudentBase]]()

        def accept(scoring: Scoring, inputs: list[pa.DataType]) -> None:
            first.append(self._distilling(access, plan, scoring, inputs))

        scoring = scoring_kind.part(submission, plan.score, large, accept)
        [(part, base)], snapshot = first, scoring.snapshot
        assert snapshot
        if (rows := snapshot.training.rows) > MAX_ROWS:
            raise DataError(
                f"A job with agreement takes up to {MAX_ROWS:,} rows, and this one has {rows:,}. Score them "
                "in parts, with incremental=True."
            )
        if base.probe and part.earlier_title:
            # The job must outlast the model.
            files = (
                base.probe,
                base.earlier.examples if base.earlier and "/" not in part.earlier_title else None,
            )
            copies = (each and _copy(access.namespace.store, each, snapshot.folder) for each in files)
            part = replace(part, earlier=StudentFiles(*copies))  # type: ignore[arg-type]
        report = CascadeReport(agreement=plan.agreement, confidence=part.promise.confidence, rows=rows)
        if not rows:
            report.MergeFrom(CascadeReport(spared_rows=0, certified=1, estimated=1))
        workers = scoring_kind.workers(access.tenant, plan.score.workers)
        part = replace(part, snapshot=snapshot, workers=workers, state=State(report=report))
        return [part, replace(scoring, shows_at_end=True)]

    def _distilling(
        self, access: Access, plan: Cascade, scoring: Scoring, inputs: list[pa.DataType]
    ) -> tuple[Distilling, StudentBase]:
        labels = _labels(scoring)
        recall = {_number_of(each, labels): each.recall for each in plan.recall}
        if len(recall) < len(plan.recall):
            raise PlanError("recall names a class twice.")
        purpose = [scoring.place, labels.values, list(plan.score.input_columns), list(map(str, inputs))]
        purpose_id = hashlib.sha256(json.dumps(purpose).encode()).hexdigest()[:32]
        base = self._base(access, plan, inputs, purpose_id)
        part = Distilling(
            id=uuid.uuid4().hex,
            name=scoring.name,
            base_model=scoring.base_model,
            model_spec=base.embedder.model_spec,
            embedder_id=base.embedder.id,
            embedder_title=base.embedder.title,
            promise=Promise(plan.agreement, plan.confidence or Promise.confidence, recall),
            seed=plan.seed if plan.HasField("seed") else secrets.randbits(63),
            labels=labels,
            images=base.images,
            inputs=base.inputs,
            purpose=purpose_id,
            earlier_title=base.earlier.title if base.earlier and _knows(base.earlier, labels) else "",
        )
        return part, base

    def _base(self, access: Access, plan: Cascade, inputs: list[pa.DataType], purpose: str) -> StudentBase:
        """The student of the output's last job, unless the plan names one that it is not built on."""
        named = (
            open_student(self.services, access, plan.student, inputs)
            if plan.student.WhichOneof("kind")
            else None
        )
        fitting = (each for each in access.namespace.named_models() if each.purpose == purpose)
        last = (
            max(fitting, key=lambda each: each.created_at, default=None) if plan.score.incremental else None
        )
        if last and not (named and (named.probe or not _is_built_on(last, named.embedder))):
            return open_student(self.services, access, ModelSource(stored=last.reference), inputs)
        return named or open_student(self.services, access, ModelSource(), inputs)


def _labels(scoring: Scoring) -> Labels:
    kind, choices = scoring.arrow_schema.field(OUTPUT_COLUMN).type, scoring.options.choices
    labels = Labels(list(choices), "string") if choices else scoring.model_spec.labels
    if not labels or not (choices or ("label" in kind.names and not pa.types.is_nested(kind["label"].type))):
        raise PlanError(
            "agreement needs a model that gives each row one class: a classifier, a zero-shot model, or a "
            "language model with choices."
        )
    if len(labels) < 2:
        raise PlanError("agreement needs two or more classes to choose from.")
    if scoring.options.logits:
        raise PlanError("A student's logits are not the large model's. Leave out logits, or agreement.")
    return labels


def _number_of(recall: Recall, labels: Labels) -> int:
    try:
        label = json.loads(recall.label)
    except ValueError:
        raise PlanError(f"A class of recall must be sent as JSON, not as {recall.label!r:.200}.") from None
    text = label if isinstance(label, str) else json.dumps(label)
    values = [each if isinstance(each, str) else json.dumps(each) for each in labels.values]
    # A choice may begin with the space that follows a prompt.
    for spell in (str, str.strip, lambda each: each.strip().casefold()):
        for names in (values, labels.names):
            if len(found := [n for n, name in enumerate(names) if spell(name) == spell(text)]) == 1:
                return found[0]
    raise PlanError(
        f"recall names {label!r:.200}, which is none of the classes. {suggest(text, labels.names)}"
    )


def _knows(student: ModelRecord, labels: Labels) -> bool:
    return bool(theirs := student.model_spec.labels) and theirs.values == labels.values


def _is_built_on(student: ModelRecord, embedder: ModelRecord) -> bool:
    hashes = {file.sha256 for file in student.model_spec.files.values()}
    return all(file.sha256 in hashes for file in embedder.model_spec.files.values())


def _copy(store: Store, file: StoredFile, folder: str) -> StoredFile:
    return store.put(folder, store.stream(file))
