"""Rows that kill a runner, and processes that freeze, as a Python worker meets them."""

import os
import pickle
import subprocess
import sys

import psutil
import pytest

from sparkloom_protos.v1 import tasks_pb2
from sparkloom_protos.v1.inference_pb2 import InferenceOptions
from sparkloom_server.coordinator.tenancy.receipts import Receipts
from sparkloom_server.executor.environment import Environment
from sparkloom_server.inference.loaded import ModelOnExecutor
from sparkloom_server.inference.model_process.work import pack
from sparkloom_server.inference.prediction import Predict
from sparkloom_server.store.folders import put_folder
from sparkloom_server.store.layout import open_format, owner_folder
from sparkloom_server.store.store import Store
from sparkloom_server.tasks.model_spec import ModelSpec
from tests.server.tasks.text.text_models import causal
from tests.servers import frozen, has_ended, model_processes, until

pytestmark = pytest.mark.slow

STALL_SECONDS = 3
PROMPTS = ["the cat", "a dog", "one", "two"]

# Gives runners the faults that a native library could have, for the rows that name them.
_FAULTS = f"""
import os, sys, threading, time

def add_faults():
    if prediction := sys.modules.get("sparkloom_server.inference.prediction"):
        usual = prediction.Predict.__call__

        def predict(self, rows, carried):
            texts, began = rows[0].to_pylist(), time.monotonic()
            if "crash" in texts or self.title == "too large":
                os.kill(os.getpid(), 9)
            if "deadlock" in texts:
                threading.Event().wait()
            while "slow" in texts and time.monotonic() - began < {2 * STALL_SECONDS}:
                # No other thread of the process gets a turn meanwhile.
                sys.setswitchinterval(100)
            sys.setswitchinterval(0.005)
            return usual(self, rows, carried)

        prediction.Predict.__call__ = predict

os.register_at_fork(after_in_child=add_faults)
"""
_WORKER = """
import pickle, sys
from contextlib import closing
import pyarrow as pa
from sparkloom_server.inference.model_process.client import Performer
while request := pickle.load(sys.stdin.buffer):
    with closing(Performer(request[0])) as perform:
        try:
            answer = perform.predict([pa.array(request[1])]).to_pylist()
        except Exception as error:
            answer = str(error)
    assert "torch" not in sys.modules
    pickle.dump(answer, sys.stdout.buffer)
    sys.stdout.flush()
"""


class Host:
    def __init__(self, worker, model):
        self._worker, self._model = worker, model

    def generate(self, prompts, title="gpt", **options):
        work = pack(Predict(self._model, "generate", InferenceOptions(max_new_tokens=3, **options), title))
        pickle.dump((work, prompts), self._worker.stdin)
        self._worker.stdin.flush()
        return pickle.load(self._worker.stdout)

    def failed_rows(self):
        totals = Receipts(self._model.environment.store, owner_folder("ada"), bool).collect()
        return sum(each.failed_rows for each in totals.in_queries.values())

    def processes(self):
        return sorted(model_processes(self._model.environment.store_id), key=psutil.Process.create_time)


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    folder = tmp_path_factory.mktemp("host")
    (folder / "sitecustomize.py").write_text(_FAULTS)
    store = Store(str(folder / "store"))
    spec = ModelSpec(tasks_pb2.Task(causal_lm={}), put_folder(store, causal("llama"), "model"))
    environment = Environment(store, open_format(store).store_id, stall_seconds=STALL_SECONDS)
    env = {**os.environ, "PYTHONPATH": os.pathsep.join([str(folder), os.environ.get("PYTHONPATH", "")])}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", _WORKER], env=env, **pipes) as worker:
        yield (host := Host(worker, ModelOnExecutor(environment, "id", spec, "", "ada", title="gpt:1")))
        pickle.dump(None, worker.stdin)
    until(lambda: not host.processes())


@pytest.fixture(scope="module")
def expected(host):
    answers = host.generate(PROMPTS)
    assert len({each["text"] for each in answers}) > 1
    return answers


def test_a_row_that_kills_its_runner_costs_only_that_row(host, expected):
    assert host.generate([*PROMPTS[:3], "crash", *PROMPTS[3:]]) == [*expected[:3], None, *expected[3:]]
    fatal, other = host.generate(["crash", PROMPTS[0]], details=True)
    assert fatal["text"] is None and "died or froze on this row" in fatal["error"]
    assert (other["text"], other["error"]) == (expected[0]["text"], None)
    until(lambda: host.failed_rows() == 2, 30)


def test_a_model_that_kills_every_runner_is_an_error(host):
    for answer in (host.generate(PROMPTS, title="too large"), host.generate(["crash"] * 1000)):
        assert "died or froze each time that it ran the model" in answer


def test_a_row_that_deadlocks_its_runner_costs_only_that_row(host, expected):
    assert host.generate(["deadlock"]) == [None]
    assert host.generate(PROMPTS) == expected


def test_a_runner_that_is_slow_or_idle_is_kept(host, expected):
    host.generate(PROMPTS)
    before = host.processes()
    assert host.generate([*PROMPTS, "slow"])[:-1] == expected
    assert host.processes() == before


@pytest.mark.parametrize("is_needed", [True, False])
def test_a_frozen_runner_is_ended(host, expected, is_needed):
    host.generate(PROMPTS)
    supervisor, runner = host.processes()
    with frozen(runner):
        if is_needed:
            assert host.generate(PROMPTS) == expected
        until(lambda: has_ended(runner))
    assert not has_ended(supervisor)


def test_a_frozen_supervisor_is_replaced_with_its_frozen_runner(host, expected):
    host.generate(PROMPTS)
    supervisor, runner = host.processes()
    with frozen(supervisor), frozen(runner):
        assert host.generate(PROMPTS) == expected
        assert has_ended(supervisor) and has_ended(runner)


def test_a_frozen_supervisor_that_nobody_needs_does_not_stay(host):
    host.generate(PROMPTS)
    with frozen(host.processes()[0]):
        until(lambda: not host.processes())
