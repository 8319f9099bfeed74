"""What makes a step faster on a CPU, and must not change what it learns."""

import pyarrow as pa
import torch

from benchmarks.bare_job import BareJob
from sparkloom_server.training.micro_batches import by_length
from tests.topics import tiny_encoder, topic_rows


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
