"""A kind of job that the source does not know, made of its steps: train, and then score with the result."""

import dataclasses
import uuid
from contextlib import nullcontext
from types import SimpleNamespace

import pyarrow.parquet as pq
import pytest
from msgspec.structs import replace

import sparkloom as sl
from sparkloom.plans import train_message
from sparkloom_protos.v1.production_pb2 import Score
from sparkloom_protos.v1.training_pb2 import Table
from sparkloom_server.config import Config
from sparkloom_server.coordinator import wiring
from sparkloom_server.coordinator.jobs.kind import Kind
from sparkloom_server.coordinator.scoring.submission import ScoringKind
from sparkloom_server.coordinator.spark.cluster import Cluster
from sparkloom_server.coordinator.spark.plans import relation_of
from sparkloom_server.coordinator.tenancy.access import Access
from sparkloom_server.coordinator.tenancy.identity import Caller
from sparkloom_server.coordinator.tenancy.job_records import JobRecord
from sparkloom_server.coordinator.tenancy.records import ModelRecord
from sparkloom_server.coordinator.training.submission import TrainingKind
from sparkloom_server.executor.environment import Environment
from sparkloom_server.store.layout import open_format
from sparkloom_server.store.store import Store
from tests.topics import tiny_encoder, topic_rows

ROWS = topic_rows(120)


class TrainAndScoreJob(JobRecord, frozen=True, tag="train_and_score"):
    stops_midway: bool = False


class TrainAndScore(Kind):
    command, record, steps = "train_and_score", TrainAndScoreJob, TrainingKind.steps | ScoringKind.steps

    def asks_for(self, plan):
        return plan.train.options.workers, 0

    def submit(self, submission, plan):
        first, second = (dataclasses.replace(submission, id=uuid.uuid4().hex) for _ in range(2))
        [training] = TrainingKind(self.services).submit(first, plan.train)
        untrained = ModelRecord(training.id, training.name, 0, training.model_spec, training.base_model, 0)
        return [training, ScoringKind(self.services).part(second, plan.score, untrained)]

    def fields(self, plan):
        return {"stops_midway": plan.stops_midway}

    def arrange(self, job):
        training, scoring = job.record.parts
        if training.ended and not scoring.ended:
            model = job.namespace.model(training.id)
            job.amend(replace(scoring, model_spec=model.model_spec, base_model=model.title))
            if job.record.stops_midway:
                job.cancelled.set()
                job.amend(stops_midway=False)


class Scene:
    """A coordinator in this process, with a store of its own. Its stages run in the shared session."""

    def __init__(self, spark, folder):
        self.spark, self.folder = spark, folder
        self.restart()

    def restart(self):
        store, cluster = Store(str(self.folder / "store")), Cluster({"spark.master": "local[2]"})
        cluster.update(port=1, slots=2, busy=0, queries=0, starved=0)
        roots = f"{self.folder / 'scored'},{tiny_encoder()}"
        self.config = Config(store=store.uri, allowed_roots=roots, max_running_jobs=1)
        sessions = SimpleNamespace(listening=cluster.listening, check=lambda owner: None)
        sessions.of_caller = sessions.for_jobs = lambda _: nullcontext(self.spark)
        environment = Environment(store, open_format(store).store_id)
        self.coordinator = wiring.Coordinator(self.config, cluster, sessions, environment)
        self.jobs = self.coordinator.jobs
        self.jobs.recover()

    def submit(self, name, stops_midway=False):
        frame = self.spark.createDataFrame([{"id": number, **row} for number, row in enumerate(ROWS)])
        table, to = Table(relation=relation_of(frame).SerializeToString()), self.folder / "scored" / name
        options = {"task": sl.TextClassification(), "name": name, "workers": 1, "learning_rate": 5e-3}
        train = train_message(tiny_encoder().as_uri(), options | {"max_steps": 60, "batch_size": 8})
        train.data.CopyFrom(table)
        score = Score(data=table, to=str(to), key=["id"], input_columns=["text"], workers=1)
        plan, caller = SimpleNamespace(train=train, score=score, stops_midway=stops_midway), Caller("ada", "")
        access = Access(self.config, self.coordinator.namespaces, caller)
        return self.jobs.submit(self.coordinator.kinds[TrainAndScore], caller, access, name, plan)

    def ended(self, job):
        job.wait_for_end(200)
        return self.jobs.describe(job)

    def labels(self, name):
        rows = pq.read_table(self.folder / "scored" / name).sort_by("id").to_pylist()
        return [row["prediction"]["label"] for row in rows]


@pytest.fixture
def scene(loom, tmp_path, monkeypatch):
    monkeypatch.setattr(wiring, "JOB_KINDS", [*wiring.JOB_KINDS, TrainAndScore])
    return Scene(loom.spark, tmp_path)


def test_two_steps_are_one_job_in_the_queue_and_after_a_restart(scene):
    whole, stopped = scene.submit("whole"), scene.submit("stopped", stops_midway=True)
    first, second = scene.ended(whole), scene.ended(stopped)
    assert (first.status, second.status) == ("succeeded", "cancelled"), (first.failure, second.failure)
    assert first.finished_at < second.model.created_at, "it gave up its turn between its steps"
    assert (first.model.job_id, first.step, first.total_steps) == ("whole", len(ROWS), len(ROWS))
    assert scene.labels("whole") == [row["label"] for row in ROWS]
    assert whole.rows_used == 2 * len(ROWS)

    scene.restart()
    scene.coordinator.clean_up()
    resumed = scene.jobs.find("ada", "stopped")
    scene.jobs.resume(resumed)
    assert scene.ended(resumed).model == second.model, "it trained again"
    assert scene.labels("stopped") == scene.labels("whole")

    for job in scene.jobs.every():
        scene.jobs.delete(job)
    scene.coordinator.clean_up()
    kept = {path.relative_to(scene.folder).parts[3] for path in scene.folder.glob("store/owners/*/*/*")}
    assert kept.isdisjoint({"jobs", "history", "logs", "snapshots", "work"})
