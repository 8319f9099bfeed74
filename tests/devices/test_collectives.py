"""FSDP2 and NCCL, which the simulator lacks."""

import os
from functools import partial

import pytest
import torch
import torch.distributed as dist

from sparkloom_server.executor.channel import Channel
from sparkloom_server.executor.device import Slot, borrowing, claim_device
from sparkloom_server.executor.gpus import visible_gpus
from sparkloom_server.tasks.opening import open_task
from sparkloom_server.torch_versions import abort_process_groups
from sparkloom_server.training import gathering
from sparkloom_server.training.exchanges.process_group import join_group
from sparkloom_server.training.gradients import ShardGradients
from sparkloom_server.training.model import TrainingModel
from sparkloom_server.training.replica import Replica
from tests.comparing import near
from tests.devices import forking
from tests.devices.test_tasks import GPT, LLAMA
from tests.devices.test_workers import topics_job, weights
from tests.devices.whole_job import WholeJob, on_gpu, train_worker
from tests.server.tasks.cases import CASES

pytestmark = [pytest.mark.gpu, pytest.mark.real, pytest.mark.slow]

SHARDS_INTEGERS = pytest.mark.skipif(torch.__version__ < "2.13", reason="this FSDP2 splits only floats")


def train_shard(run, store, start, gpus, rank):
    """Gives the backend, and the rounds that it reported."""
    with borrowing(Slot(1, visible_gpus()[rank % gpus])):
        channel = Channel(store, "shards", rank, 600)
        with join_group(channel, run.shards, "127.0.0.1", claim_device()) as group:
            events = train_worker(run, channel, group, start)
            return dist.get_backend(), [each.round for each in events if each.round]


def losses(rounds):
    return [[each.loss, each.metrics.get("loss")] for each in rounds]


@pytest.mark.parametrize(
    ("gpus", "backend"), [(1, "gloo"), pytest.param(2, "nccl", marks=pytest.mark.gpu(2))]
)
@pytest.mark.parametrize(
    ("case", "options", "tolerance"),
    [
        (CASES["text-classification"], {}, 1e-4),
        (GPT, {"gradient_checkpointing": True}, 1e-4),
        (LLAMA, {"precision": "auto"}, 2e-2),
        pytest.param(LLAMA, {"precision": "int4", "lora": True}, 2e-2, marks=SHARDS_INTEGERS),
    ],
    ids=["a new head", "a tied head with checkpointing", "bf16", "LoRA on int4"],
)
def test_two_shards_learn_what_a_whole_model_does(tmp_path, case, options, tolerance, gpus, backend):
    with on_gpu():
        whole = WholeJob(tmp_path / "whole", case, **options)
        whole.train(whole.start)
        job = WholeJob(tmp_path / "shards", case, shards=2, **options)
    with forking.context.Pool(2) as pool:
        shards = pool.imap_unordered(partial(train_shard, job.run, job.store, job.start, gpus), (0, 1))
        [(used, rounds)] = [each for each in shards if each[1]]
    assert used == backend
    assert losses(rounds) == near(losses(whole.rounds), tolerance)


def alone_in_nccl(job, way):
    """The weights after ten steps. The group is aborted, as after a failure, and a second must work."""
    os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    with on_gpu():
        device, run = claim_device(), job.run
        for leave in (abort_process_groups, dist.destroy_process_group):
            dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
            assert gathering.all_gather({"a": 1}) == [{"a": 1}]
            shards = dist.group.WORLD if way == "FSDP2" else None
            model = TrainingModel(open_task(run.model_spec, job.store), run.settings, device, shards)
            replica = Replica(run, job.store, model, 0, peers=int(way == "AllReduce"))
            if shards:
                replica.gradients = ShardGradients(model)
            trained = weights(job.train(replica, 0, 10))
            leave()
    return trained.numpy()


@pytest.mark.parametrize("way", ["AllReduce", "FSDP2"])
def test_one_rank_of_nccl_takes_the_steps_of_a_plain_replica(tmp_path, way):
    """All that one GPU can show of NCCL, which refuses to give it to two ranks."""
    job = topics_job(tmp_path, precision="fp32", strategy={"allreduce": {}})
    with forking.context.Pool(1) as pool:
        trained = torch.from_numpy(pool.apply(alone_in_nccl, (job, way)))
    with on_gpu():
        expected = weights(job.train(job.replica(claim_device()), 0, 10))
    torch.testing.assert_close(trained, expected, rtol=0, atol=1e-4)
