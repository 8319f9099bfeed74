"""Tables of more than eight blocks, which are encoded while training runs."""

import itertools
from collections import Counter
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest
from transformers import AutoTokenizer

import sparkloom as sl
from sparkloom_protos.v1.tasks_pb2 import Task
from sparkloom_protos.v1.training_pb2 import TrainingOptions
from sparkloom_server.coordinator.training.planning import resolve
from sparkloom_server.store.folders import put_folder
from sparkloom_server.store.store import Store
from sparkloom_server.store.tables import put_block, put_table
from sparkloom_server.tasks.labels import Labels
from sparkloom_server.tasks.model_spec import ModelSpec
from sparkloom_server.training.data import encoding
from sparkloom_server.training.data.encoding import RowsToEncode, block_starts, encode_blocks
from sparkloom_server.training.data.encoding_ahead import FIRST_BLOCKS, Unencoded, training_rows
from sparkloom_server.training.data.sampler import BatchSampler
from sparkloom_server.training.run import Run
from tests.server.tasks.text.text_models import causal, sentences
from tests.server.training.splits import held_rows
from tests.topics import LABELS, tiny_encoder, topic_rows


@pytest.fixture
def runs(tmp_path, monkeypatch):
    """Makes a job on blocks of 32 rows twice: encoded whole, and encoded ahead."""
    monkeypatch.setattr(encoding, "_MOST_ROWS_PER_BLOCK", 32)
    store = Store(str(tmp_path))

    def make(task, model, labels, *, interleaved, marked=False):
        spec = ModelSpec(task, put_folder(store, model, "model"), labels)
        rows = pa.Table.from_pylist(topic_rows(300)).select(["text", "label"][: 1 + bool(labels)])
        snapshot = put_table(store, "snapshot", [put_block(store, "snapshot", rows)])
        held = np.random.default_rng(0).random(len(rows)) < 0.1
        marks = store.put("examples", np.packbits(held).tobytes()) if marked else None

        def encoded(starts, receipts):
            wanted = RowsToEncode(snapshot, starts, receipts=receipts, marks=marks)
            return put_table(store, "examples", encode_blocks(spec, wanted, "examples", store).training)

        whole, starts = encoded(block_starts(snapshot), False), block_starts(snapshot)[:FIRST_BLOCKS]
        first, counted = encoded(starts, True), training_rows(store, snapshot, marks)
        sizes = np.round(counted * first.rows / counted[:FIRST_BLOCKS].sum()).astype(np.int64)
        rest = Unencoded(snapshot, "examples", marks, store.put("examples", sizes.tobytes()))
        first = replace(first, rows=int(sizes.sum()))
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
@pytest.mark.parametrize("marked", [False, True])
def test_with_an_example_a_row_the_batches_are_the_same(runs, tmp_path, interleaved, marked):
    task = Task(text_classification={"problem_type": "single_label_classification"})
    store, (whole, ahead) = runs(
        task, tiny_encoder(), Labels(list(LABELS), "string"), interleaved=interleaved, marked=marked
    )
    assert len(store.list("examples/receipts")) == FIRST_BLOCKS
    assert steps_of(store, ahead, 0) == steps_of(store, whole, 0)
    # As a power cut may leave it.
    (tmp_path / "examples" / "receipts" / "96.json").write_bytes(b"")
    assert steps_of(store, ahead, 1) == steps_of(store, whole, 1)


@pytest.mark.parametrize("interleaved", [False, True])
def test_a_job_whose_examples_were_miscounted_still_has_each_example_once_an_epoch(runs, interleaved):
    task = Task(causal_lm={"text": "text", "max_length": 16, "packing": True})
    store, (whole, ahead) = runs(task, causal(), None, interleaved=interleaved)
    assert ahead.examples.rows != whole.examples.rows
    for epoch in (0, 1):
        found, expected = (Counter(itertools.chain(*steps_of(store, run, epoch))) for run in (ahead, whole))
        assert found == expected


def test_a_job_trains_validates_and_counts_all_rows(loom):
    rows = topic_rows(9 * 4096)
    held = held_rows(rows, 0.05)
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
    assert sum(each["examples"] for each in job.history()) == counts["examples"] == len(rows) - len(held)
    assert counts["validation_examples"] == len(held) == pytest.approx(0.05 * len(rows), rel=0.5)
    assert model.evaluate(held) == pytest.approx(model.metrics, rel=1e-3)
    assert counts["truncated_rows"] == sum(len(row["text"].split()) > 6 for row in rows)


@pytest.mark.parametrize(
    ("packing", "odd_rows", "ahead"),
    [(True, ["the cat sat " * 20_000], False), (False, [" "] * 3, False), (False, [], True)],
    ids=["packed", "blanks", "plain"],
)
def test_steps_and_counts_are_as_if_the_table_had_been_encoded_first(loom, packing, odd_rows, ahead):
    texts, tokenizer = sentences(9 * 4096), AutoTokenizer.from_pretrained(causal())
    task = sl.CausalLM(text="text", packing=packing, max_length=32)
    rows = [{"text": text} for text in (*texts, *odd_rows)]
    job = loom.train(causal().as_uri(), rows, task=task, workers=1, batch_size=8, max_steps=3)
    job.wait(timeout=300, progress=False)
    assert any("encoded while training runs" in note for note in job.notes) == ahead
    assert sum(each["examples"] for each in job.history()) == 3 * 8
    examples = job.info()["counts"]["examples"]
    if packing:
        ids = tokenizer([*texts, *odd_rows], add_special_tokens=False).input_ids
        # Each text is ended by a token, and each of the ten blocks of rows ends in a short example.
        assert examples == pytest.approx((sum(map(len, ids)) + len(ids)) / 32, abs=10)
    else:
        assert examples == len(texts)
