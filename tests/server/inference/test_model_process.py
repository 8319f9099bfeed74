"""The host's model process, through Spark and, for its own limits, as a worker calls it."""

import os
import pickle
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

import psutil
import pyarrow as pa
import pytest
import torch
from pyspark.sql import functions

import sparkloom as sl
from sparkloom_protos.v1 import tasks_pb2
from sparkloom_protos.v1.inference_pb2 import InferenceOptions
from sparkloom_server.executor.environment import Environment
from sparkloom_server.inference.loaded import ModelOnExecutor
from sparkloom_server.inference.model_process.address import socket_path
from sparkloom_server.inference.model_process.client import Performer
from sparkloom_server.inference.model_process.work import pack
from sparkloom_server.inference.prediction import Predict, RecentAnswers
from sparkloom_server.store.folders import put_folder
from sparkloom_server.store.layout import open_format
from sparkloom_server.store.store import Store
from sparkloom_server.tasks.model_spec import ModelSpec
from sparkloom_server.tasks.text.local_backend import LocalBackend
from tests.faults.scoring import texts
from tests.server.tasks.text.text_models import causal
from tests.servers import model_processes, until


def cpu_seconds(processes):
    return sum(sum(each.cpu_times()[:2]) for each in processes)


def test_a_new_session_predicts_and_evaluates_without_importing_torch(server, topics):
    spark = getattr(server, "upstream", server)
    before = {each.pid for each in spark.workers()}
    with sl.connect(server.url) as loom:
        model = loom.model(f"topics:{topics.version}")
        assert model.predict(["cat dog"])[0]["label"] == "animals"
        assert model.evaluate([{"text": "cat dog", "label": "animals"}])["accuracy"] == 1
        workers = [each for each in spark.workers() if each.pid not in before]
        assert workers
        assert not any("libtorch" in each.path for worker in workers for each in worker.memory_maps())
    supervisor, *runners = server.model_processes()
    assert runners and {each.ppid() for each in runners} == {supervisor.pid}


def test_no_row_is_lost_when_the_model_process_is_killed(server, loom, topics):
    rows = texts(loom.spark, 30_000).select("id", topics("text", logits=True).logits[0].alias("logit"))
    expected = rows.toArrow()
    for victims in (server.busy_runners, server.model_processes):
        with ThreadPoolExecutor(1) as pool:
            scored = pool.submit(rows.toArrow)
            until(server.busy_runners)
            for each in victims():
                each.kill()
            assert scored.result(120)["id"] == expected["id"]
            assert scored.result()["logit"].to_pylist() == pytest.approx(
                expected["logit"].to_pylist(), abs=1e-4
            )


def test_a_filter_on_a_prediction_does_not_run_the_model_again(loom, server):
    """A row that the model refuses is logged each time that the model sees it."""
    gpt, log = loom.pretrained(causal().as_uri()), getattr(server, "upstream", server).log
    rows = loom.spark.range(0, 3, 1, 1).selectExpr("id", "array(IF(id = 1, 987654, 5 + id)) AS ids")
    scored = rows.select("id", gpt.forward(input_ids="ids").alias("logits"))
    assert [row.id for row in scored.filter(functions.size("logits") > 0).collect()] == [0, 2]
    assert until(lambda: log.read_text().count("input_ids holds 987654")) == 1


def test_recent_answers_are_those_of_their_own_rows():
    recent, asked = RecentAnswers(), []

    def compute(rows):
        asked.append(len(rows))
        return pa.table({"answer": [f"{a}|{b}" for a, b in zip(*rows.to_pydict().values(), strict=True)]})

    for first in [
        ["a", "ab", "a"],
        ["ab", "c"],
        *([f"{n}-{k}" for k in range(20_000)] for n in range(3)),
        ["a"],
    ]:
        rows = pa.table({"first": first, "second": [[len(each)] for each in first]})
        assert recent.answer(rows, compute) == compute(rows)
        asked.pop()
    assert asked == [2, 1, 20_000, 20_000, 20_000, 1]


@pytest.fixture
def model(tmp_path):
    store = Store(str(tmp_path / "store"))
    spec = ModelSpec(tasks_pb2.Task(causal_lm={}), put_folder(store, causal("llama"), "model"))
    return ModelOnExecutor(Environment(store, open_format(store).store_id), "id", spec, "", "ada")


def generating(model, **options):
    return pack(Predict(model, "generate", InferenceOptions(**{"max_new_tokens": 4, **options})))


@pytest.mark.parametrize("is_public", [False, True])
def test_tenants_share_only_the_weights_of_a_public_model(model, is_public):
    files = {name: replace(file, is_public=is_public) for name, file in model.model_spec.files.items()}
    spec = replace(model.model_spec, files=files)
    adas, bobs = (replace(model, tenant=each, model_spec=spec) for each in ("ada", "bob"))
    task, engine = adas.load()
    with torch.inference_mode():
        predictor = task.predictor(InferenceOptions(max_new_tokens=2))
        predictor.answers(LocalBackend(task, engine), pa.table({"text": ["a secret"]}))
    secret = task.tokenizer("a secret")["input_ids"]
    assert adas.load()[1].prefixes.place([secret[:-1]], [])[0][1] > 0
    other_task, other = bobs.load()
    assert other_task is not task and (other is engine) == is_public
    assert other.prefixes.place([secret[:-1]], [])[0][1] == 0


def test_a_folder_that_others_can_open_is_not_used(model, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    folder = socket_path("any").parent
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    folder.chmod(0o755)
    with closing(Performer(generating(model))) as perform:
        assert perform.predict([pa.array(["the cat"])])[0]["text"].is_valid
    assert "only this user" in caplog.text and "runs the model itself" in caplog.text
    assert not list(folder.iterdir())


_WORKER = """
import os, pickle, sys
from contextlib import closing
import pyarrow as pa
from sparkloom_server.inference.model_process.client import Performer
os.environ["SET_BY_A_USER"] = "1"
while work := pickle.load(sys.stdin.buffer):
    with closing(Performer(work)) as perform:
        try:
            answers = perform.predict([pa.array(["the cat"] * 20_000)])
            print(len(answers), "torch" in sys.modules, flush=True)
        except Exception as error:
            print(error, flush=True)
"""


@pytest.mark.slow
def test_its_limits(model, tmp_path):
    """One process serves all of these, since starting it takes seconds."""

    store_id = model.environment.store_id
    # A user's file, in the folder that Spark starts the session's workers in.
    (tmp_path / "session").mkdir()
    (tmp_path / "session" / "torch.py").write_text("raise SystemExit")
    env = {**os.environ, "SPARKLOOM_MODEL_MEMORY_GB": "0.001", "SPARKLOOM_MODEL_IDLE_SECONDS": "8"}
    env["PYTHONPATH"] = os.pathsep.join([".", os.environ.get("PYTHONPATH", "")])
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}

    def worker():
        return subprocess.Popen([sys.executable, "-c", _WORKER], cwd=tmp_path / "session", env=env, **pipes)

    def send(process, work):
        process.stdin.write(pickle.dumps(work))
        process.stdin.flush()

    with worker() as first, worker() as second:
        send(first, generating(model))
        assert first.stdout.readline() == b"20000 False\n"
        supervisor, runner = sorted(model_processes(store_id), key=psutil.Process.create_time)
        assert "SET_BY_A_USER" not in supervisor.environ()

        remote = replace(model, model_spec=replace(model.model_spec, trust_remote_code=True))
        send(first, replace(generating(remote), in_worker=False))
        assert b"does not run users' code" in first.stdout.readline()

        # Over the bound, it goes before it has idled for long.
        until(lambda: not runner.is_running(), 7)

        send(second, generating(model, max_new_tokens=50, min_new_tokens=50, do_sample=True))
        [runner] = until(supervisor.children)
        until(lambda: cpu_seconds([runner]) > 1)
        second.kill()
        until(lambda: not runner.is_running(), 2.5)

        assert supervisor.is_running()
        until(lambda: not model_processes(store_id), 30)
        assert not socket_path(store_id).exists()
        send(first, None)
