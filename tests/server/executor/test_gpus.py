"""What a server makes of GPUs, as far as that shows without one. tests/devices has the rest."""

import os
import subprocess
import sys

import pyarrow as pa
import pytest
import torch

from sparkloom_protos.errors import SetupError
from sparkloom_server.config import Config
from sparkloom_server.coordinator.memory.room import Room
from sparkloom_server.coordinator.ops.checkup import _gpus
from sparkloom_server.coordinator.spark.cluster import Cluster
from sparkloom_server.executor import capacity
from sparkloom_server.executor.capacity import Host
from sparkloom_server.executor.device import on_local_master
from sparkloom_server.executor.gpus import Gpu, gpu_at, visible_gpus
from sparkloom_server.inference.prediction import _run_in_memory
from sparkloom_server.launch.properties import compose
from sparkloom_server.tasks.base import Predictor
from sparkloom_server.training.exchanges.process_group import backend_for

UUIDS = ["GPU-a1-0", "GPU-b2-0", "GPU-c3-0"]


@pytest.fixture
def three_gpus(tmp_path, monkeypatch):
    lines = [f"GPU {number}: NVIDIA A100 (UUID: {uuid})" for number, uuid in enumerate(UUIDS)]
    lines.insert(1, "  MIG 1g.5gb Device 0: (UUID: MIG-d4)")
    (program := tmp_path / "nvidia-smi").write_text("#!/bin/sh\n" + "\n".join(f"echo '{x}'" for x in lines))
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


@pytest.mark.parametrize(
    ("visible", "numbers"),
    [("1", [1]), ("", []), ("-1", []), ("0,1,2,3", [0, 1, 2]), ("2,-1,0", [2]), ("GPU-c3-0, GPU-a1", [2, 0])],
)
def test_only_visible_gpus_count(three_gpus, monkeypatch, visible, numbers):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert visible_gpus() == [Gpu(index, UUIDS[number]) for index, number in enumerate(numbers)]


@pytest.mark.parametrize(
    ("address", "visible", "gpu"),
    [
        ("1", None, Gpu(1, "GPU-b2-0")),
        ("GPU-c3-0", None, Gpu(2, "GPU-c3-0")),
        ("2", "1,2", Gpu(1, "GPU-c3-0")),
        ("2", "GPU-c3-0", Gpu(0, "GPU-c3-0")),
        ("0", "GPU-b2-0,GPU-a1-0", Gpu(1, "GPU-a1-0")),
        ("GPU-c3-0", "1,2", Gpu(1, "GPU-c3-0")),
        ("0", "2", Gpu(0, "GPU-c3-0")),
        ("MIG-d4", "MIG-d4", Gpu(0, "MIG-d4")),
        ("0", "", None),
    ],
)
def test_sparks_gpu_address_is_found_among_the_visible_ones(three_gpus, monkeypatch, address, visible, gpu):
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert gpu_at(address) == gpu


def test_an_address_that_the_executor_cannot_see_is_refused(three_gpus, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    with pytest.raises(SetupError, match="CUDA_VISIBLE_DEVICES"):
        gpu_at("2")


def slots_of(master, **given):
    properties = compose({"spark.master": master, **given})
    return properties["spark.master"], properties.get("spark.task.cpus")


def test_a_local_master_gets_a_slot_for_each_gpu(three_gpus):
    assert slots_of("local[9]") == ("local[9]", "3")
    assert slots_of("local[8]") == ("local[6]", "2")
    assert slots_of("local[5, 4]") == ("local[3, 4]", "1")
    assert slots_of("local[2]") == ("local[2]", "1")
    assert slots_of("local[8]", **{"spark.task.cpus": "1"}) == ("local[8]", "1")
    assert slots_of("yarn") == ("yarn", None)


@pytest.mark.parametrize(
    ("files", "slots"),
    [
        ({"cpu.max": "650000 100000"}, ("local[6]", "2")),
        ({"cpu.max": "50000 100000"}, ("local[3]", "1")),
        ({"cpu.max": "max 100000"}, ("local[48]", "16")),
        ({"cpu.cfs_quota_us": "450000", "cpu.cfs_period_us": "50000"}, ("local[9]", "3")),
        ({"cpu.cfs_quota_us": "-1", "cpu.cfs_period_us": "100000"}, ("local[48]", "16")),
    ],
)
def test_slots_share_a_containers_cores(three_gpus, tmp_path, monkeypatch, files, slots):
    for name, text in files.items():
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(capacity, "control_group_file", lambda *_: tmp_path / next(iter(files)))
    monkeypatch.setattr(os, "cpu_count", lambda: 96)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(48), raising=False)
    assert slots_of("local[*]") == slots


def test_a_plan_counts_on_a_share_of_a_gpu_if_slots_outnumber_gpus():
    cluster = Cluster({"spark.master": "local[8]"})
    cluster.slots = 8
    room = Room(Config(), cluster, capacity.Capacity(16 << 30, on_gpu=True, gpus=2))
    alone, *others = (room.for_task(None, tasks) for tasks in (1, 2, 3, 8))
    assert [alone - each for each in others] == [0, 8 << 30, 12 << 30]


def test_a_worker_knows_that_its_master_is_local(loom):
    def look(batches):
        from pyspark import TaskContext

        yield pa.record_batch({"local": [on_local_master(TaskContext.get())]})

    assert loom.spark.range(1, numPartitions=1).mapInArrow(look, "local boolean").first().local


def test_doctor_names_the_gpus_that_are_left_unused():
    check = _gpus([Host("a", {}, 2, uses_gpu=True), Host("b", {}, 4, uses_gpu=False)])
    assert (
        not check.ok and check.detail.endswith(": 4 on b.") and "spark.task.resource.gpu.amount" in check.fix
    )


def test_workers_that_share_a_gpu_do_without_nccl():
    assert [backend_for(gpus) for gpus in (["a", "b"], ["a", "a"], ["a", ""])] == ["nccl", "gloo", "gloo"]


def test_rows_are_halved_until_they_fit():
    def run_few(model, rows):
        if len(rows) > model:
            raise torch.OutOfMemoryError
        return rows["text"]

    predictor, rows = (
        Predictor(("text",), pa.string(), run_few, asks_backend=True),
        pa.table({"text": list("abcdefg")}),
    )
    assert _run_in_memory(predictor, 2, rows)[0].to_pylist() == list("abcdefg")
    with pytest.raises(torch.OutOfMemoryError):
        _run_in_memory(predictor, 0, rows)


def test_the_gpu_tests_and_benchmark_need_no_spark(request):
    root = request.config.rootpath
    modules = ", ".join(f"tests.devices.{file.stem}" for file in root.glob("tests/devices/*.py"))
    script = f"import sys; sys.modules.update(pyspark=None, grpc=None); import benchmarks.devices, {modules}"
    subprocess.run([sys.executable, "-c", script], cwd=root, check=True)
