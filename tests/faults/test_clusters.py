"""Executors in processes of their own: on S3, and under dynamic allocation."""

import os
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import sparkloom as sl
from sparkloom_server.store.lease import Lease
from sparkloom_server.store.store import Store
from tests.faults import scoring
from tests.faults.recipe import CONF, Gate, Outcome, after_note, cancel_all, train
from tests.faults.relay import Relay
from tests.server.coordinator.cascade.sorting import Sorter, asking, inputs, tickets
from tests.server.inference.metering.scraping import predictions
from tests.server.tasks.vision import pictures
from tests.servers import serving, until
from tests.topics import tiny_classifier

S3_PORT = re.compile(r"(?<=127\.0\.0\.1:)\d+")


def executor_of(worker):
    return next(parent for parent in worker.parents() if parent.name() == "java")


@pytest.fixture(scope="module")
def way_to_s3(s3):
    with Relay(int(S3_PORT.search(s3(""))[0])) as relay:
        yield relay


@pytest.fixture(scope="module")
def s3_cluster(s3, way_to_s3, tmp_path_factory):
    """Two executors with two slots each, that lack pycocotools."""
    folder = tmp_path_factory.mktemp("on-s3")
    (folder / "sitecustomize.py").write_text("import sys\nsys.modules['pycocotools'] = None\n")
    path = [folder, *filter(None, [os.environ.get("PYTHONPATH")])]
    conf = {**CONF, "spark.executorEnv.PYTHONPATH": os.pathsep.join(map(str, path))}
    conf["spark.sparkloom.allowedRoots"] = f"/,{s3('scored')}"
    store = S3_PORT.sub(str(way_to_s3.port), s3("cluster")).replace("s3://", "s3a://")
    with (
        serving(folder, master="local-cluster[2,2,1024]", conf=conf, store=store) as server,
        sl.connect(server.url) as loom,
    ):
        yield loom


@pytest.fixture
def on_s3(s3_cluster):
    yield s3_cluster
    cancel_all(s3_cluster)


def test_a_scoring_job_replaces_a_folder_on_s3(on_s3, s3):
    model, to = on_s3.upload(tiny_classifier(), name="on-s3", progress=False), Store(s3("scored/night"))
    to.write("old/part", b"")
    # One chunk for each worker, so that none has rows left to be dealt out anew when another ends early.
    job = on_s3.score(model, scoring.texts(on_s3.spark, 256), to=to.uri, key="id", overwrite=True)
    # This Spark has no connector for S3, with which `wait` would read the result.
    until(lambda: "finished_at" in job.info())
    assert (job.status, job.output) == ("succeeded", to.uri.partition("?")[0]), job.logs()
    mark, *parts = sorted(to.list(""))
    keys = [key for name in parts for key in pq.read_table(pa.BufferReader(to.read(name)))["id"].to_pylist()]
    assert (mark, len(parts), sorted(keys)) == ("_SUCCESS", 4, list(range(256)))


def test_two_executors_predictions_are_counted_on_s3(on_s3):
    model = on_s3.upload(tiny_classifier(), name="counted", progress=False)
    rows = on_s3.spark.range(400, numPartitions=4).selectExpr("concat('cat ', id) AS text")
    assert len(rows.select(model("text")).collect()) == 400
    until(lambda: predictions(on_s3.usage()[0]).get("counted:1") == (400, 0, 0), 30)


def test_a_folder_and_a_table_grow_with_a_store_on_s3(on_s3, s3):
    model, to = on_s3.upload(tiny_classifier(), name="on-s3", progress=False), Store(s3("scored/nights"))
    rows = scoring.texts(on_s3.spark, 96)
    first = rows.limit(64).selectExpr("id", "IF(id = 3, null, text) AS text")
    for frame, options in [(first, {}), (rows, {"incremental": True, "max_failed": 0})]:
        for output in ({"to": to.uri}, {"to_table": "nights"}):
            job = on_s3.score(model, frame, key="id", **output, **options)
            until(lambda: "finished_at" in job.info())  # noqa: B023
            assert job.status == "succeeded", job.logs()
    files = [pq.read_table(pa.BufferReader(to.read(name))) for name in to.list("") if name[0] != "_"]
    for scored in (pa.concat_tables(files), job.wait(progress=False).toArrow()):
        assert sorted(scored["id"].to_pylist()) == list(range(96))


def test_a_cascade_keeps_its_ledgers_on_s3(on_s3, served):
    large = Sorter(served, rows := tickets(400))
    big = on_s3.endpoint(url=served.url, model="llama", max_concurrent=32)
    job = on_s3.score(big, inputs(rows), to_table="cascaded", key="id", workers=2, **asking(agreement=0.8))
    output = job.wait(timeout=300, progress=False).toArrow().to_pylist()
    assert sorted(row["id"] for row in output) == list(range(400)) and large.agreement(output) >= 0.8
    assert len(served.calls) == len(large.asked) == job.report().calls < 400


def test_two_gangs_at_once_on_s3_and_a_lost_executor(on_s3, gate, tmp_path, undisturbed):
    gates = [gate, Gate(tmp_path / "other")]
    jobs = [train(on_s3, exchange="gang", collate_fn=each.hook) for each in gates]
    workers = [each.advance(job) for each, job in zip(gates, jobs, strict=True)]
    assert len({worker.pid for each in gates for worker in each.waiting_workers(2)}) == 4
    after_note(jobs[0], "Continuing from step 6", executor_of(workers[0]).kill)
    for each in gates:
        each.open()
    for job in jobs:
        Outcome(job).assert_same(undisturbed)


def test_waves_on_s3(on_s3, undisturbed):
    job = train(on_s3, exchange="waves")
    Outcome(job).assert_same(undisturbed)
    assert job.wait(progress=False).predict(["cat dog"])[0]["label"] == "animals"


def test_a_job_rides_out_a_store_that_is_down(on_s3, way_to_s3, gate, undisturbed):
    job = train(on_s3, exchange="gang", collate_fn=gate.hook)
    gate.advance(job)
    with way_to_s3.cut():
        gate.open()
        until(lambda: any("Continuing from step 6" in note for note in job.notes), 300)
    Outcome(job).assert_same(undisturbed)


def test_a_second_coordinator_on_s3_is_refused(on_s3, s3):
    with pytest.raises(sl.SetupError, match="in use by another Sparkloom server"):
        Lease(Store(s3("cluster"))).acquire()


def test_a_package_that_executors_lack_is_named_before_training(on_s3, tmp_path):
    detector = pictures.save_tiny_model("yolos", tmp_path).as_uri()
    job = on_s3.train(detector, pictures.rectangles(4), task=sl.ObjectDetection())
    with pytest.raises(sl.SetupError, match="An executor lacks the Python package 'pycocotools'"):
        job.wait(timeout=200, progress=False)


def test_dynamic_allocation_with_a_lost_executor(tmp_path, gate, undisturbed):
    conf = {
        **CONF,
        "spark.dynamicAllocation.enabled": "true",
        "spark.dynamicAllocation.maxExecutors": "2",
        "spark.executor.cores": "1",
        "spark.sparkloom.checkpointSeconds": "1",
    }
    with (
        serving(tmp_path, master="local-cluster[2,1,1024]", conf=conf) as server,
        sl.connect(server.url) as loom,
    ):
        job = train(loom, collate_fn=gate.hook)
        executor_of(gate.advance(job)).kill()
        gate.open()
        outcome = Outcome(job)
    outcome.assert_same(undisturbed)
    assert "through the store: Spark refuses a gang under dynamic allocation." in outcome.notes
    assert "Continuing from step" in outcome.notes
