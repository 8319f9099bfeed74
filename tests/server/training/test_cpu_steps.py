"""What makes a step faster on a CPU, and must not change what it learns."""

import pyarrow as pa
import pytest
import torch
from torch.nn import functional

from benchmarks.bare_job import BareJob
from sparkloom_server.training.dropout import fast_dropout
from sparkloom_server.training.micro_batches import by_length
from tests.topics import tiny_encoder, topic_rows


def dropped(seed):
    torch.manual_seed(seed)
    return functional.dropout(torch.ones(301, 333).T, 0.1)


def test_dropout_follows_torchs_seed_and_its_rate():
    usual = dropped(0)
    with fast_dropout():
        first, again, other = dropped(0), dropped(0), dropped(1)
    assert first.equal(again) and not first.equal(other) and not first.equal(usual)
    assert first.unique().tolist() == pytest.approx([0, 1 / 0.9])
    assert (first == 0).float().mean() == pytest.approx(0.1, abs=0.003)
    assert ((first == 0) & (other == 0)).float().mean() == pytest.approx(0.01, abs=0.001)
    assert dropped(0).equal(usual)


def test_a_long_example_runs_apart_and_the_step_is_that_of_the_padded_batch(tmp_path):
    rows = [*topic_rows(15), {"text": "cat " * 60, "label": "animals"}]
    options = {"optimizer": {"sgd": {"lr": 0.1}}, "max_grad_norm": 0, "lr_scheduler_type": "constant"}
    job = BareJob(tmp_path, tiny_encoder(), rows, batch_size=16, max_steps=1, **options)
    ours, plain = job.train(job.replica("cpu")).model, job.replica("cpu").model
    examples = plain.task.encode(pa.Table.from_pylist(rows)).examples
    assert [len(part) for part in by_length(examples, plain)] == [1, 15]
    plain.module(**plain.task.collate(examples, training=True)).loss.backward()
    torch.optim.SGD(plain.module.parameters(), lr=0.1).step()
    torch.testing.assert_close(ours.state.snapshot(), plain.state.snapshot(), rtol=0, atol=1e-6)
