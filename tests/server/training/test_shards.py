"""A replica that is split over slots learns what a whole one does."""

import pytest
import torch
import transformers

import sparkloom as sl
from tests.comparing import near
from tests.server.tasks.jobs import train, weights_in
from tests.server.tasks.text.text_models import causal, encoder, in_16_bits, masked, sentences
from tests.servers import until

# An odd batch, and a last one of a single row, which leaves a shard without any.
TEXTS = [{"text": text} for text in sentences(21)]
HELD_OUT = [{"text": text} for text in sentences(5, seed=1)]
LANGUAGE = {"task": sl.CausalLM(text="text"), "validation": HELD_OUT, "epochs": 2, "batch_size": 5}
# Adam's first steps are all as long, so with a tiny eps they would magnify rounding.
ADAM = sl.AdamW(lr=1e-2, eps=1e-3, weight_decay=0.1)
PAIRS = [{"a": a, "b": b} for a, b in zip(sentences(19), sentences(19, seed=2), strict=True)]


def outcome(loom, folder, model, rows, **options):
    job, trained = train(loom, model, rows, **{"optimizer": ADAM, **options})
    return job, weights_in(trained.download(folder, progress=False))


def losses(job):
    return [[each["step"], each["loss"], each["metrics"].get("loss")] for each in job.history()]


def assert_shards_change_nothing(loom, folder, model, rows, tolerance=1e-4, **options):
    whole, expected = outcome(loom, folder / "whole", model, rows, **options)
    sharded, weights = outcome(loom, folder / "sharded", model, rows, shards=2, **options)
    assert losses(sharded) == near(losses(whole), tolerance)
    torch.testing.assert_close(weights, expected, atol=tolerance, rtol=tolerance)
    assert any(
        not weight.equal(weights.get(f"bert.{name}", weights.get(name, weight)))
        for name, weight in weights_in(model).items()
    )


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"gradient_checkpointing": True, "gradient_accumulation_steps": 2, "micro_batch_tokens": 40},
        {"lora": sl.LoRA(r=3), "strategy": sl.FedAdam(sync_every=3)},
    ],
    ids=["in full", "in small passes", "LoRA with FedAdam"],
)
def test_a_language_model(loom, tmp_path, options):
    model = causal("llama", tie_word_embeddings=True)
    assert_shards_change_nothing(loom, tmp_path, model, TEXTS, **LANGUAGE, **options)


@pytest.mark.parametrize("options", [{}, {"lora": sl.LoRA(), "precision": "int4"}], ids=["bf16", "int4"])
def test_a_16_bit_model(loom, tmp_path, options):
    model = in_16_bits(causal("llama"))
    assert_shards_change_nothing(loom, tmp_path, model, TEXTS, 2e-2, **LANGUAGE, **options)


def test_random_masks_and_a_start_from_scratch(loom, tmp_path):
    options = {
        "task": sl.MaskedLM(mlm_probability=0.5),
        "max_steps": 4,
        "batch_size": 6,
        "from_scratch": True,
    }
    assert_shards_change_nothing(loom, tmp_path, masked(), TEXTS, **options)


def test_a_new_head_with_fewer_rows_than_shards(loom, tmp_path):
    rows = [{**row, "label": len(row["text"]) / 10} for row in TEXTS]
    options = {"task": sl.TextClassification(), "max_steps": 4, "batch_size": 6}
    assert_shards_change_nothing(loom, tmp_path, encoder(), rows, **options)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"shards": 3}, "needs 3 slots, and the cluster has 2"),
        ({"shards": 2, "workers": 2}, "needs 4 slots, and the cluster has 2"),
        ({"shards": 2, "exchange": "waves"}, "must run together"),
        ({"shards": 2, "optimizer": sl.Adafactor()}, "Adafactor"),
        ({"shards": 2, "optimizer_fn": lambda model: None}, "optimizer_fn"),
        ({"shards": 0}, "from 1 to"),
    ],
)
def test_what_cannot_be_sharded_is_refused_at_once(loom, options, cause):
    jobs = len(loom.jobs())
    with pytest.raises(sl.PlanError, match=cause):
        loom.train(causal("llama").as_uri(), TEXTS, **LANGUAGE, **options)
    assert len(loom.jobs()) == jobs


@pytest.mark.parametrize(
    ("strategy", "tolerance"),
    [
        (sl.AllReduce(), 1e-4),
        (sl.DiLoCo(sync_every=2), 1e-4),
        # A shard rounds its own groups of values.
        (sl.FedAvg(sync_every=2, compression="int8"), 1e-2),
    ],
    ids=["AllReduce", "DiLoCo", "FedAvg int8"],
)
def test_two_replicas_of_two_shards(second, tmp_path, strategy, tolerance):
    options = {**LANGUAGE, "workers": 2, "strategy": strategy}
    assert_shards_change_nothing(second.loom, tmp_path, causal("llama"), TEXTS, tolerance, **options)


def test_sharded_replicas_share_their_negatives(second, tmp_path):
    options = {"workers": 2, "strategy": sl.AllReduce(), "epochs": 1, "batch_size": 3}
    task = sl.Embedding(text="a", text_pair="b")
    assert_shards_change_nothing(second.loom, tmp_path, encoder(), PAIRS, task=task, **options)


def test_a_killed_shard_costs_only_the_steps_since_the_last_checkpoint(second, tmp_path):
    server, loom = second.server, second.loom
    options = {**LANGUAGE, "epochs": 20, "workers": 2, "strategy": sl.DiLoCo(sync_every=3), "save_steps": 6}
    options["optimizer"] = sl.AdamW(lr=1e-3, eps=1e-3)
    whole, expected = outcome(loom, tmp_path / "whole", causal("llama"), TEXTS, **options)

    job = loom.train(causal("llama").as_uri(), TEXTS, shards=2, **options)
    until(lambda: len(job.history()) >= 4)
    max(server.workers(), key=lambda worker: len(worker.net_connections())).kill()
    folder = job.wait(timeout=300, progress=False).download(tmp_path / "sharded", progress=False)

    [resumed] = [note for note in job.notes if "Continuing from step" in note]
    assert int(resumed.rstrip(".").split()[-1]) >= 6
    assert losses(job) == near(losses(whole), 1e-3)
    torch.testing.assert_close(
        transformers.AutoModelForCausalLM.from_pretrained(folder).state_dict(), expected, atol=1e-3, rtol=1e-3
    )
