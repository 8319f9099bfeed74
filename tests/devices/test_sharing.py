"""A worker stays on the device that it was given, and gives back what it keeps there once it is idle."""

import importlib.util
import os
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import replace

import pyarrow as pa
import pytest
import torch

from benchmarks.bare_job import BareJob
from sparkloom_protos.v1.inference_pb2 import InferenceOptions
from sparkloom_protos.v1.tasks_pb2 import Task
from sparkloom_server.executor import gpu_memory, model_cache, notices
from sparkloom_server.executor.device import Slot, borrowing, claim_device, using_slot
from sparkloom_server.executor.environment import Environment
from sparkloom_server.executor.gpus import Gpu
from sparkloom_server.inference.loaded import ModelOnExecutor
from sparkloom_server.inference.prediction import Predict
from sparkloom_server.store.arrow_streams import read_table
from sparkloom_server.store.folders import put_folder
from sparkloom_server.store.layout import open_format
from sparkloom_server.store.store import Store
from sparkloom_server.tasks.model_spec import ModelSpec
from tests.devices import forking
from tests.devices.simulator import SimulatedHost, is_simulated
from tests.devices.simulator.host import VARIABLE
from tests.topics import tiny_encoder, topic_rows

pytestmark = pytest.mark.slow

_task = ExitStack()


def join_host(folder):
    notices.private_folder = lambda _: folder


def begin_task(gpu):
    _task.enter_context(using_slot())
    _task.enter_context(borrowing(Slot(1, gpu)))
    return claim_device()


def end_task():
    _task.close()


def train_and_predict(job, environment, folder, gpu):
    """With peft and with sentence-transformers, each of which would choose a GPU by itself."""
    spec = job.run.model_spec
    folder.mkdir()
    job.train(job.replica(str(begin_task(gpu))), 0, 2).model.save(folder, "base")
    specs = [spec.trained(spec.files | put_folder(job.store, folder, folder.name))]
    if importlib.util.find_spec("sentence_transformers"):
        specs.append(ModelSpec(Task(embedding={}), spec.files))
    for number, each in enumerate(specs):
        work = Predict(ModelOnExecutor(environment, str(number), each, ""), "predict", InferenceOptions())
        assert read_table(work(pa.table({"text": ["cat dog"]}), b""))[0].null_count == 0


def used_gpus():
    if is_simulated():
        return list(SimulatedHost(os.environ[VARIABLE]).usage().get(os.getpid(), ()))
    return [each for each in range(torch.cuda.device_count()) if torch._C._cuda_hasPrimaryContext(each)]


def kept_models():
    return [key[-1][1].index for key in model_cache.loaded_keys()]


def move_to(gpu):
    begin_task(gpu)
    end_task()


@pytest.mark.gpu
def test_a_worker_keeps_to_its_device_and_gives_way_only_when_idle(tmp_path):
    last = Gpu(torch.cuda.device_count() - 1, f"test-{os.getpid()}")
    environment = Environment(store := Store(str(tmp_path / "store")), open_format(store).store_id)
    job = BareJob(tmp_path / "store", tiny_encoder(), topic_rows(16), lora=True, batch_size=4)
    with ProcessPoolExecutor(1, forking.context, join_host, (notices.folder(),)) as pool:

        def in_worker(function, *arguments):
            return pool.submit(function, *arguments).result(timeout=300)

        in_worker(train_and_predict, job, environment, tmp_path / "on-cpu", None)
        in_worker(end_task)
        assert in_worker(used_gpus) == []

        in_worker(train_and_predict, job, environment, tmp_path / "on-gpu", last)
        with using_slot(), torch.cuda.device(last.index):
            gpu_memory.occupy(last)
            gpu_memory.make_room(patience_seconds=0)
            assert last.index in in_worker(kept_models)
            in_worker(end_task)
            assert last.index in in_worker(kept_models)
            assert gpu_memory.make_room(patience_seconds=0)
        assert (in_worker(kept_models), in_worker(used_gpus)) == ([], [last.index])

        in_worker(train_and_predict, job, environment, tmp_path / "again", last)
        in_worker(end_task)
        in_worker(move_to, replace(last, index=0, name=f"{last.name}-other"))
        assert in_worker(kept_models) == []
