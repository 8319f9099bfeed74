"""Taking a cascade to its certificate. A planner's stage and a model's stage take turns.

The record holds the planner's state, and the ledgers all that any model has said. So after a crash the
planner finds what is still missing, and nothing else is asked for.
"""

from __future__ import annotations

import json
import posixpath
import re
import time
import uuid
from dataclasses import replace as changed
from functools import partial

from msgspec.structs import replace

from sparkloom_protos.errors import UnreachableError
from sparkloom_protos.v1.cascades_pb2 import CascadeReport
from sparkloom_protos.v1.inference_pb2 import InferenceOptions
from sparkloom_server.cascade.classes import Classes
from sparkloom_server.cascade.filling import Fill, columns_at
from sparkloom_server.cascade.planning import Planner
from sparkloom_server.cascade.state import CERTIFIED, DEFERRING, EMBEDDING, RANKING, SAMPLING, TEACHING, State
from sparkloom_server.cascade.verdicts import for_student
from sparkloom_server.coordinator.cascade.students import student_spec
from sparkloom_server.coordinator.cascade.warnings import warnings_of
from sparkloom_server.coordinator.jobs.job import Job
from sparkloom_server.coordinator.jobs.kind import Step
from sparkloom_server.coordinator.scoring import failures
from sparkloom_server.coordinator.scoring.dealing import Deal, tokens_left
from sparkloom_server.coordinator.scoring.runner import predict_of
from sparkloom_server.coordinator.spark.stages import Stages
from sparkloom_server.coordinator.tenancy import policy
from sparkloom_server.coordinator.tenancy.job_parts import Distilling, Scoring
from sparkloom_server.coordinator.tenancy.namespace import FILES
from sparkloom_server.coordinator.tenancy.records import ModelRecord
from sparkloom_server.inference.loaded import ModelOnExecutor
from sparkloom_server.inference.model_process.work import pack
from sparkloom_server.inference.prediction import Predict
from sparkloom_server.inference.scoring import OUTPUT_COLUMN

_DOING = {
    EMBEDDING: "embedding rows for the student",
    TEACHING: "asking the large model, to teach the student",
    RANKING: "running the student",
    SAMPLING: "asking the large model, to test the student",
    DEFERRING: "asking the large model about the rest",
}


class DistillingStep(Step[Distilling]):
    # Whether the record says all that the ledgers do.
    _is_planned = _certified = False

    @property
    def doing(self) -> str:
        return f"teaching a student of {self.part.base_model}"

    def is_done(self) -> bool:
        return self._certified or not self.snapshot.training.rows

    def discard_uncommitted(self) -> None:
        self.job.step = self.part.committed

    @property
    def _scoring(self) -> Scoring:
        return self.job.record.parts_of(Scoring)[0]

    def advance(self, stages: Stages) -> None:
        job, services, before = self.job, self.services, -1
        policy.check_model_spec(services.config.for_tenant(job.record.owner), self._scoring.model_spec)
        while True:
            if not self._is_planned:
                self._plan(stages)
            state = self.part.state
            self._require_few_failures()
            if state.phase == CERTIFIED:
                break
            if before >= 0 and services.admission.should_pause(job):
                return
            if state.predictions == before:
                raise UnreachableError("The workers ended without a prediction")
            before = state.predictions
            self._fill(stages)
        self._publish()
        if not state.report.spared_rows:
            asked = "this agreement and recall" if self.part.promise.recall else "this agreement"
            job.note(f"No student could be certified for {asked}, so the large model has answered every row.")
        for text in warnings_of(state.report):
            self.warn(text)
        self._certified = True

    def _plan(self, stages: Stages) -> None:
        part, job = self.part, self.job
        job.activity = "teaching the student" if part.state.phase in (EMBEDDING, TEACHING) else "planning"
        [state] = stages.run([partial(planner_of(job), part.state)], State)
        # While it only waits for an endpoint, other jobs may have the rest of its slots.
        workers = self._scoring.workers if state.phase in (SAMPLING, DEFERRING, CERTIFIED) else part.workers
        with job.unless_cancelled():
            self.update(state=state, workers=workers)
        job.step, self._is_planned = state.predictions, True
        if part.state.wanted:
            self.store.delete_folder(posixpath.dirname(part.state.wanted.index.path))

    def _fill(self, stages: Stages) -> None:
        job, state, scoring = self.job, self.part.state, self._scoring
        assert state.wanted
        self._is_planned = False
        is_students = state.phase in (EMBEDDING, RANKING)
        fill = self._students_fill() if is_students else self._large_models_fill()
        endpoint = None if is_students else scoring.model_spec.endpoint
        workers = self.part.workers if is_students else scoring.workers
        workers = min(workers, endpoint.config.max_concurrent) if endpoint else workers
        deal = Deal(self.services, job, [(0, state.wanted.rows)], workers, state.predictions)
        watch = partial(deal.follow, doing=_DOING[state.phase], may_end_early=bool(endpoint))
        if not endpoint:
            stages.run([partial(fill, ranges) for ranges in deal.shares], None, watch=watch)
            return
        with tokens_left(job, scoring.id, _asked(state.report)) as left:
            count = len(deal.shares)
            calls = [partial(fill.on_endpoint, ranges, count, left / count) for ranges in deal.shares]
            stages.run(calls, None, watch=watch)

    def _large_models_fill(self) -> Fill:
        scoring, record = self._scoring, self.job.record
        predict = predict_of(self.services, record.owner, scoring, record.id)
        if loan := predict.model.loan:
            loan.check()
        return self._fill_of(
            predict, partial(columns_at, range(len(scoring.key), len(self.snapshot.columns)))
        )

    def _students_fill(self) -> Fill:
        part, record, environment = self.part, self.job.record, self.services.launcher.environment
        model = ModelOnExecutor(
            environment,
            part.embedder_id,
            part.model_spec,
            "",
            record.owner,
            job=record.id,
            title=part.embedder_title,
        )
        places = [len(self._scoring.key) + place for place in part.inputs]
        predict = Predict(model, "predict", InferenceOptions(details=True))
        fill = self._fill_of(predict, partial(for_student, places, part.images))
        if part.state.phase == EMBEDDING:
            return fill
        judge = planner_of(self.job).judge(part.state)
        return changed(fill, entries=judge, rows_at_once=judge.rows_at_once)

    def _fill_of(self, predict: Predict, inputs: partial) -> Fill:
        state, files = self.part.state, predict.model.model_spec.files
        assert state.wanted
        ledger = planner_of(self.job).ledger(state)
        self.store.write(permit := f"{self.folder}/stages/{uuid.uuid4().hex}", b"")
        return Fill(pack(predict), files, self.snapshot.training, state.wanted, ledger, permit, inputs)

    def _require_few_failures(self) -> None:
        """As the last step would, but before more is paid for."""
        scoring, state = self._scoring, self.part.state
        is_certified, failed = state.phase == CERTIFIED, state.failed_rows
        again = min(failed, scoring.counts.get("retried_rows", 0))
        so_far = replace(
            scoring,
            done=[(0, scoring.counts["rows"] if is_certified else _asked(state.report))],
            counts=scoring.counts | {"failed_rows": failed, "failed_again_rows": again},
            error=state.error,
        )
        if not is_certified:
            failures.require_few_failures(so_far, self.job.record.id)
        elif error := failures.nothing_scored(so_far):
            # So that a resumed job tries each row again.
            self.store.delete_folder(planner_of(self.job).answers.folder)
            asked = {name: getattr(state.report, name) for name in ("agreement", "confidence", "rows")}
            self.update(state=State(report=CascadeReport(**asked)))
            raise error

    def _publish(self) -> None:
        part, job, store = self.part, self.job, self.store
        if part.student or not (files := part.state.student):
            return
        if files == part.earlier and part.earlier_title:
            return self.update(student=part.earlier_title)
        columns = [self.snapshot.columns[f"input_{place}"] for place in part.inputs]
        taught = {"teacher": part.base_model, "data": {"rows": part.state.report.teaching_rows}}
        with job.namespace.writing():
            folder = job.namespace.new_folder(FILES)
            model = ModelRecord(
                id=part.id,
                name=_student_name(self._scoring),
                version=0,
                model_spec=student_spec(
                    part.model_spec, store.copy(files.probe, folder), part.labels, columns
                ),
                base_model=part.embedder_title,
                created_at=time.time(),
                job_id=job.record.id,
                provenance=json.dumps(taught),
                seen_rows=part.base_seen_rows and store.copy(part.base_seen_rows, folder),
                purpose=part.purpose,
                examples=files.examples and store.copy(files.examples, folder),
            )
            with job.unless_cancelled():
                self.update(student=job.namespace.publish(model).title)


def planner_of(job: Job) -> Planner:
    [part], [scoring] = job.record.parts_of(Distilling), job.record.parts_of(Scoring)
    assert scoring.snapshot
    classes = Classes(part.labels, scoring.arrow_schema.field(OUTPUT_COLUMN).type)
    folder, rows = scoring.snapshot.folder, scoring.snapshot.training.rows
    return Planner(job.namespace.store, folder, rows, part.promise, classes, part.earlier, part.seed)


def _asked(report: CascadeReport) -> int:
    return report.teaching_rows + report.sampled_rows + report.deferred_rows


def _student_name(scoring: Scoring) -> str:
    last = re.split(r"\." if scoring.is_table else "/", scoring.to.rstrip("/"))[-1]
    return "-".join([*re.findall(r"\w+", last[:80]), "student"])
