"""Tables of more than eight blocks, which are encoded while training runs."""

import itertools
from collections import Counter

import pyarrow as pa
import pytest

import sparkloom as sl
from sparkloom_protos.v1.tasks_pb2 import Task
from sparkloom_protos.v1.training_pb2 import TrainingOptions
from sparkloom_server.coordinator.jobs.planning import resolve
from sparkloom_server.store.folders import put_folder
from sparkloom_server.store.store import Store
from sparkloom_server.store.tables import put_block, put_table
from sparkloom_server.tasks.labels import Labels
from sparkloom_server.tasks.model_spec import ModelSpec
from sparkloom_server.training.data import encoding
from sparkloom_server.training.data.encoding import RowsToEncode, block_starts, encode_blocks
from sparkloom_server.training.data.encoding_ahead import FIRST_BLOCKS, Unencoded, extrapolated
from sparkloom_server.training.data.sampler import BatchSampler
from sparkloom_server.training.run import Run
from tests.server.tasks.text.text_models import causal
from tests.topics import LABELS, tiny_encoder, topic_rows


@pytest.fixture
def runs(tmp_path, monkeypatch):
    """Makes a job on blocks of 32 rows twice: encoded whole, and encoded ahead."""
    monkeypatch.setattr(encoding, "_MOST_ROWS_PER_BLOCK", 32)
    store = Store(str(tmp_path))

    def make(task, model, labels, *, interleaved):
        spec = ModelSpec(task, put_folder(store, model, "model"), labels)
        rows = pa.Table.from_pylist(topic_rows(300)).select(["text", "label"][: 1 + bool(labels)])
        snapshot = put_table(store, "snapshot", [put_block(store, "snapshot", rows)])

        def encoded(starts, receipts):
            blocks = encode_blocks(spec, RowsToEncode(snapshot, starts, 0.1, receipts), "examples", store)
            return put_table(store, "examples", blocks.training)

        whole, starts = encoded(block_starts(snapshot), False), block_starts(snapshot)[:FIRST_BLOCKS]
        first, rest = extrapolated(encoded(starts, True), Unencoded(snapshot, 0.1, "examples"))
        settings = resolve(TrainingOptions(batch_size=4, epochs=2), 2, whole.rows, gang=True).settings
        return store, [
            Run("job", "job", spec, settings, examples, None, interleaved, unencoded=unencoded)
            for examples, unencoded in ((whole, None), (first, rest))
        ]

    return make


def steps_of(store, run, epoch):
    samplers = [
        BatchSampler(run.open_examples(store, n), run.settings, n, interleaved=run.interleaved)
        for n in (0, 1)
    ]
    return [
        [
            tuple(ids)
            for each in samplers
            for batch in each.batches(epoch, step)
            for ids in batch["input_ids"].to_pylist()
        ]
        for step in range(run.schedule.steps_per_epoch)
    ]


@pytest.mark.parametrize("interleaved", [False, True])
def test_with_an_example_a_row_the_batches_are_the_same(runs, tmp_path, interleaved):
    task = Task(text_classification={"problem_type": "single_label_classification"})
    store, (whole, ahead) = runs(
        task, tiny_encoder(), Labels(list(LABELS), "string"), interleaved=interleaved
    )
    assert len(store.list("examples/receipts")) == FIRST_BLOCKS
    assert steps_of(store, ahead, 0) == steps_of(store, whole, 0)
    # As a power cut may leave it.
    (tmp_path / "examples" / "receipts" / "96.json").write_bytes(b"")
    assert steps_of(store, ahead, 1) == steps_of(store, whole, 1)


@pytest.mark.parametrize("interleaved", [False, True])
def test_with_packing_an_epoch_still_has_each_example_once(runs, interleaved):
    task = Task(causal_lm={"text": "text", "max_length": 16, "packing": True})
    store, (whole, ahead) = runs(task, causal(), None, interleaved=interleaved)
    assert ahead.examples.rows != whole.examples.rows
    for epoch in (0, 1):
        found, expected = (Counter(itertools.chain(*steps_of(store, run, epoch))) for run in (ahead, whole))
        assert found == expected


def test_a_job_trains_validates_and_counts_all_rows(loom):
    rows = topic_rows(9 * 4096)
    job = loom.train(
        tiny_encoder().as_uri(),
        rows,
        task=sl.TextClassification(max_length=8),
        workers=2,
        epochs=1,
        batch_size=256,
        validation=0.05,
        learning_rate=1e-2,
    )
    model, counts = job.wait(timeout=300, progress=False), job.info()["counts"]
    assert any("encoded while training runs" in note for note in job.notes)
    assert model.metrics["accuracy"] > 0.95
    assert sum(each["examples"] for each in job.history()) == counts["examples"] == round(0.95 * len(rows))
    assert counts["validation_examples"] == round(0.05 * len(rows))
    assert counts["truncated_rows"] == sum(len(row["text"].split()) > 6 for row in rows)
