"""The workers' code on each device that this machine has. It must import neither Spark nor the client."""

import os
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import pytest
import torch

from benchmarks.bare_job import BareJob, predict
from sparkloom_server.executor import model_cache
from sparkloom_server.executor.channel import Channel
from sparkloom_server.training.checkpoints import CheckpointShare, restore_replica
from sparkloom_server.training.exchanges.process_group import join_group
from sparkloom_server.training.state.compression import pack
from tests.devices import forking
from tests.topics import LABELS, tiny_encoder, topic_rows

pytestmark = pytest.mark.slow


def with_gpus(count, *values):
    return pytest.param(*values, marks=pytest.mark.gpu(count))


DEVICES = ["cpu", with_gpus(1, "cuda")]
WAYS_TO_TRAIN = [{}, *({"lora": True, "precision": each} for each in ("fp32", "bf16", "int8", "int4"))]
PAIRS = [
    ("cpu", "cpu", "gloo"),
    with_gpus(1, "cuda:0", "cuda:0", "gloo"),
    with_gpus(2, "cuda:0", "cuda:1", "nccl"),
]


def topics_job(folder, model=None, **options):
    usual = {"epochs": 3, "batch_size": 8, "optimizer": {"adamw": {"lr": 5e-3, "eps": 1e-5}}}
    return BareJob(folder, model or tiny_encoder(), topic_rows(240), **{**usual, **options})


def weights(replica):
    return replica.model.state.snapshot().cpu()


@pytest.mark.parametrize(
    ("device", "options"),
    [
        *(("cpu", each) for each in WAYS_TO_TRAIN),
        *(with_gpus(1, "cuda", each) for each in (*WAYS_TO_TRAIN, {"precision": "bf16"})),
    ],
)
def test_a_replica_learns_and_predicts(tmp_path, device, options):
    job = topics_job(tmp_path, epochs=10, batch_size=24, optimizer={"adamw": {"lr": 1e-2}}, **options)
    replica = job.train(job.replica(device))
    assert predict(replica, ["cat dog", "ada bob", "rome paris"]) == list(LABELS)
    assert replica.model.state.snapshot().device.type == device


@pytest.mark.parametrize("device", [with_gpus(1, "cuda")])
def test_a_gpu_takes_the_same_steps_as_a_cpu(tmp_path, device):
    job = topics_job(tmp_path, precision="fp32")
    ours, theirs = (weights(job.train(job.replica(each), 0, 10)) for each in (device, "cpu"))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-3)


@pytest.mark.parametrize("device", DEVICES)
def test_a_replica_goes_on_from_a_checkpoint(tmp_path, device):
    job = topics_job(tmp_path, tiny_encoder(hidden_dropout_prob=0.1))
    first, second = job.train(job.replica(device), 0, 5), job.replica(device)
    share, state = CheckpointShare(job.store, "job", 5), first.model.state
    for number, part in enumerate(state.slices):
        share.put_slice(number, state.values(part).cpu(), {})
    share.put_replica(0, first.state(resumable=True))
    restore_replica(job.store, share.files, second)
    torch.testing.assert_close(
        *(weights(job.train(each, 5, 10)) for each in (first, second)), rtol=0, atol=1e-4
    )


@pytest.mark.parametrize("device", [with_gpus(1, "cuda")])
def test_a_model_that_leaves_the_cache_gives_its_memory_back(device, monkeypatch):
    monkeypatch.setenv("SPARKLOOM_MODELS_PER_WORKER", "1")
    model_cache.get_or_load("large", lambda: torch.empty(2**28, dtype=torch.uint8, device=device))
    before = torch.cuda.memory_reserved()
    model_cache.get_or_load("none", lambda: None)
    assert torch.cuda.memory_reserved() <= before - 2**28


def joined(job, folder, rank, device):
    torch.set_num_threads(1)
    if device != "cpu":
        torch.cuda.set_device(device)
    return join_group(
        Channel(job.store, folder, rank, 1), job.run.settings.workers, "127.0.0.1", torch.device(device)
    )


def fail_then_train(job, devices, rank):
    """One process serves both, as Spark's Python worker would."""
    device = devices[rank]
    with pytest.raises(ZeroDivisionError if rank else RuntimeError), joined(job, "a", rank, device) as group:
        group.gather(None)
        group.gather(1 / (1 - rank))
    with joined(job, "b", rank, device) as group:
        replica = job.replica(device, rank)
        before, trained = weights(replica), weights(job.train(replica, 0, 10))
        assert not torch.equal(before, trained)
        change = torch.full((4096,), 1.0 + 4 * rank, device=device)
        means = [
            group.mean_of_packed(pack(change, "int8", None), [0.75, 0.25]),
            group.mean(change, [0.75, 0.25]),
        ]
        return torch.distributed.get_backend(), trained.numpy(), [mean[:4096].tolist() for mean in means]


def train_both_ways(job, rank):
    results = []
    for shared in "10":
        os.environ["SPARKLOOM_SHARED_MEMORY"] = shared
        with joined(job, shared, rank, "cpu"):
            replica = job.replica("cpu", rank)
            results.append((type(replica.gradients).__name__, weights(job.train(replica)).numpy()))
    return results


def test_shared_memory_gives_the_steps_that_the_network_does(tmp_path):
    """Three workers on 100 rows, so that one has no last batch. Every step is clipped."""
    sgd = {
        "optimizer": {"sgd": {"lr": 0.5, "momentum": 0.5}},
        "max_grad_norm": 0.01,
        "strategy": {"allreduce": {}},
    }
    job = BareJob(tmp_path, tiny_encoder(), topic_rows(100), workers=3, epochs=2, batch_size=11, **sgd)
    with ProcessPoolExecutor(3, forking.context) as pool:
        (shared, sent), *others = pool.map(train_both_ways, [job] * 3, range(3), timeout=300)
    assert (shared[0], sent[0]) == ("HostGradients", "SharedGradients")
    assert all((each[0][1] == shared[1]).all() for each in others)
    torch.testing.assert_close(shared[1], sent[1], rtol=0, atol=1e-6)


@pytest.mark.parametrize(("first", "second", "backend"), PAIRS)
def test_two_workers_get_over_a_failure_and_then_train_together(tmp_path, first, second, backend):
    job = topics_job(tmp_path, workers=2, strategy={"allreduce": {}})
    # This pool ends both at the first error. The other would wait for its peer for hours.
    with forking.context.Pool(2) as pool:
        ones, others = pool.imap_unordered(partial(fail_then_train, job, (first, second)), (0, 1))
    assert ones[0] == backend
    assert (ones[1] == others[1]).all()
    assert ones[2] == others[2] == [pytest.approx([2.0] * 4096, abs=0.02)] * 2
