"""What a server makes of GPUs, as far as that shows without one. tests/devices has the rest."""

import os
import subprocess
import sys

import pyarrow as pa
import pytest
import torch

from sparkloom_server.coordinator.ops.checkup import _gpus
from sparkloom_server.executor.device import gpu_index, host_gpus, on_local_master
from sparkloom_server.executor.inventory import Host
from sparkloom_server.inference.prediction import _run_in_memory
from sparkloom_server.launch.properties import compose
from sparkloom_server.tasks.base import Predictor
from sparkloom_server.training.exchanges.process_group import backend_for


@pytest.fixture
def two_gpus(tmp_path, monkeypatch):
    (program := tmp_path / "nvidia-smi").write_text(
        "#!/bin/sh\necho 'GPU 0: A'; echo '  MIG 1g'; echo 'GPU 1: B'"
    )
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


@pytest.mark.parametrize(("visible", "count"), [("1", 1), ("", 0), ("-1", 0), ("0,1,2", 2)])
def test_only_visible_gpus_count(two_gpus, monkeypatch, visible, count):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert host_gpus() == count


def test_a_local_master_gets_a_slot_for_each_gpu(two_gpus):
    assert compose({"spark.master": "local[8]"})["spark.task.cpus"] == "4"
    assert compose({"spark.master": "local[8]", "spark.task.cpus": "1"})["spark.task.cpus"] == "1"
    assert "spark.task.cpus" not in compose({"spark.master": "yarn"})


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


def test_sparks_gpu_address_is_found_among_the_visible_ones():
    assert (gpu_index("3", "2,3"), gpu_index("1", None)) == (1, 1)


def test_rows_are_halved_until_they_fit():
    def run_few(model, rows):
        if len(rows) > model:
            raise torch.OutOfMemoryError
        return rows["text"]

    predictor, rows = Predictor(("text",), pa.string(), run_few), pa.table({"text": list("abcdefg")})
    assert _run_in_memory(predictor, 2, rows)[0].to_pylist() == list("abcdefg")
    with pytest.raises(torch.OutOfMemoryError):
        _run_in_memory(predictor, 0, rows)


def test_the_gpu_tests_and_benchmark_need_no_spark(request):
    script = (
        "import sys; sys.modules.update(pyspark=None, grpc=None);"
        "import benchmarks.devices, tests.devices.test_workers"
    )
    subprocess.run([sys.executable, "-c", script], cwd=request.config.rootpath, check=True)
