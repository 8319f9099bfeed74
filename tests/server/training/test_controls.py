"""Training controls through the server, against one process in plain torch where there is arithmetic."""

import math

import pytest
import torch
import transformers
from safetensors.torch import load_file

import sparkloom as sl
from tests.server.tasks.text.text_models import causal, sentences
from tests.topics import LABELS, tiny_classifier, tiny_encoder, topic_rows

IN_ORDER = {"shuffle": False, "warmup_steps": 0}


def weights_of(job, folder):
    return load_file(job.wait(timeout=300, progress=False).download(folder) / "model.safetensors")


def train_classifier(loom, rows, task=None, **options):
    return loom.train(tiny_classifier().as_uri(), rows, task=task or sl.TextClassification(), **options)


def one_process(
    rows, batch_size, make_optimizer, lr_factor=lambda step: 1, clip=math.inf, class_weights=None
):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(tiny_classifier()).train()
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_classifier())
    optimizer = make_optimizer(model)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lr_factor)
    for start in range(0, len(rows), batch_size):
        batch = rows[start : start + batch_size]
        logits = model(**tokenizer([row["text"] for row in batch], padding=True, return_tensors="pt")).logits
        targets = torch.tensor([LABELS.index(row["label"]) for row in batch])
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(logits, targets, weight=class_weights).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
        schedule.step()
    return model.state_dict()


def test_allreduce_with_warm_up_clipping_decay_and_class_weights_equals_one_process(loom, tmp_path):
    # The last step has one row, so one replica joins it with nothing.
    rows = topic_rows(25)
    job = train_classifier(
        loom,
        rows,
        sl.TextClassification(class_weights={"people": 3}),
        strategy=sl.AllReduce(),
        workers=2,
        global_batch_size=8,
        gradient_accumulation_steps=2,
        epochs=1,
        shuffle=False,
        warmup_steps=1,
        max_grad_norm=0.5,
        lr_scaling="linear",
        optimizer=sl.AdamW(lr=1e-3, weight_decay=0.5, eps=1e-3),
    )

    def adamw(model):
        matrices, vectors = (
            [p for p in model.parameters() if (p.ndim > 1) == kind] for kind in (True, False)
        )
        groups = [{"params": matrices, "weight_decay": 0.5}, {"params": vectors, "weight_decay": 0}]
        return torch.optim.AdamW(groups, lr=2e-3, eps=1e-3)

    expected = one_process(
        rows, 8, adamw, lambda step: [0, 1, 2 / 3, 1 / 3, 0][step], 0.5, torch.tensor([1.0, 3, 1])
    )
    torch.testing.assert_close(weights_of(job, tmp_path / "model"), dict(expected), atol=1e-5, rtol=1e-4)


def test_allreduce_sends_only_the_used_rows_of_a_vocabulary(loom, tmp_path):
    model, rows = tiny_encoder(vocab_size=5000), topic_rows(9)
    options = {"task": sl.TextClassification(), "epochs": 1, "optimizer": sl.SGD(lr=0.1), **IN_ORDER}
    options["config_overrides"] = {"classifier_dropout": 0.0}
    alone = loom.train(model.as_uri(), rows, workers=1, batch_size=4, **options)
    together = loom.train(model.as_uri(), rows, workers=2, batch_size=2, strategy=sl.AllReduce(), **options)
    torch.testing.assert_close(
        weights_of(together, tmp_path / "a"), weights_of(alone, tmp_path / "b"), atol=1e-6, rtol=1e-5
    )
    sizes = {name: each.nbytes for name, each in load_file(model / "model.safetensors").items()}
    table = sizes.pop("embeddings.word_embeddings.weight")
    a_step = sum(each["bytes_exchanged"] for each in together.history()) / 3
    assert 0 < a_step - sum(sizes.values()) < table / 10


def test_allreduce_divides_by_the_tokens_of_all_replicas(loom, tmp_path):
    rows = [{"text": text} for text in sentences(8, seed=3)]
    options = {"task": sl.CausalLM(), "epochs": 2, "optimizer": sl.SGD(lr=0.1), **IN_ORDER}
    alone = loom.train(causal().as_uri(), rows, workers=1, batch_size=8, **options)
    together = loom.train(
        causal().as_uri(), rows, workers=2, batch_size=4, strategy=sl.AllReduce(), **options
    )
    torch.testing.assert_close(
        weights_of(together, tmp_path / "a"), weights_of(alone, tmp_path / "b"), atol=1e-5, rtol=1e-4
    )


@pytest.mark.parametrize(
    ("options", "make_optimizer"),
    [
        (
            {
                "optimizer": sl.SGD(lr=0.05, momentum=0.9, nesterov=True),
                "batch_size": 2,
                "gradient_accumulation_steps": 4,
            },
            lambda model: torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9, nesterov=True),
        ),
        (
            {"optimizer": sl.Adam(lr=1e-3, eps=1e-3), "batch_size": 8, "gradient_checkpointing": True},
            lambda model: torch.optim.Adam(model.parameters(), lr=1e-3, eps=1e-3),
        ),
    ],
    ids=["accumulation", "checkpointing"],
)
def test_saving_memory_does_not_change_the_update(loom, tmp_path, options, make_optimizer):
    rows = topic_rows(40)
    job = train_classifier(
        loom,
        rows,
        workers=1,
        max_steps=3,
        max_grad_norm=0,
        lr_scheduler_type="constant",
        **IN_ORDER,
        **options,
    )
    expected = one_process(rows[:24], 8, make_optimizer)
    torch.testing.assert_close(weights_of(job, tmp_path / "model"), dict(expected), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(
    ("options", "bytes_a_weight"),
    [
        ({"strategy": sl.DiLoCo(sync_every=4, compression="int8"), "learning_rate": 3e-3}, 1),
        ({"strategy": sl.FedAdam(sync_every=4, compression="bf16"), "optimizer": sl.Adafactor(lr=3e-3)}, 2),
    ],
    ids=["DiLoCo int8", "FedAdam bf16 Adafactor"],
)
def test_compressed_strategies_learn_from_data_sorted_by_label(loom, options, bytes_a_weight):
    rows = sorted(topic_rows(240), key=lambda row: row["label"])
    job = loom.train(
        tiny_encoder().as_uri(),
        rows,
        task=sl.TextClassification(),
        workers=2,
        batch_size=8,
        epochs=5,
        validation=0.1,
        **options,
    )
    model = job.wait(timeout=300, progress=False)
    weights = sum(each.numel() for each in load_file(tiny_encoder() / "model.safetensors").values())
    assert model.metrics["accuracy"] > 0.9
    assert job.history()[0]["bytes_exchanged"] == pytest.approx(bytes_a_weight * weights, rel=0.1)


def test_early_stopping_keeps_the_best_model(loom):
    # The better the model learns these rows, the worse it does on the same texts with other labels.
    rows = topic_rows(96)
    contrary = [{**row, "label": LABELS[LABELS.index(row["label"]) - 1]} for row in rows[:24]]
    job = train_classifier(
        loom,
        rows,
        validation=contrary,
        workers=2,
        batch_size=8,
        epochs=50,
        learning_rate=5e-3,
        eval_steps=5,
        early_stopping_patience=2,
    )
    model = job.wait(timeout=300, progress=False)
    losses = [each["metrics"]["loss"] for each in job.history() if each["metrics"]]
    assert job.info()["step"] < job.info()["total_steps"]
    assert losses.index(min(losses)) == len(losses) - 3
    assert model.evaluate(contrary)["loss"] == pytest.approx(min(losses), rel=1e-4)


def test_bf16_trains_on_any_hardware(loom):
    job = train_classifier(loom, topic_rows(16), workers=1, max_steps=2, bf16=True)
    job.wait(timeout=300, progress=False)
    assert math.isfinite(job.history()[-1]["loss"])


def test_a_sweep_shares_one_snapshot_and_gives_the_best_model(loom, server):
    def snapshots():
        return set(server.store.glob("owners/*/snapshots/*"))

    before = snapshots()
    sweep = loom.sweep(
        tiny_encoder().as_uri(),
        topic_rows(120),
        search={"learning_rate": [1e-6, 5e-3, 1e30]},
        metric="accuracy",
        task=sl.TextClassification(),
        name="search",
        workers=1,
        batch_size=8,
        epochs=4,
        validation=0.2,
    )
    best = sweep.wait(timeout=300, progress=False)
    trials = sweep.trials()
    assert [(row["learning_rate"], row["status"]) for row in trials] == [
        (5e-3, "succeeded"),
        (1e-6, "succeeded"),
        (1e30, "failed"),
    ]
    assert (best.name, best.metrics["accuracy"]) == ("search-trial-2", trials[0]["accuracy"])
    assert "NaN" in trials[2]["error"]
    assert len(snapshots() - before) == 1


@pytest.mark.parametrize("order", [[True, False], [False, True]])
def test_each_trial_of_a_sweep_over_shuffle_has_its_own_order(loom, order):
    rows = sorted(topic_rows(24), key=lambda row: row["label"])
    options = {"validation": topic_rows(6), "workers": 1, "batch_size": 4, "max_steps": 3}
    sweep = loom.sweep(
        tiny_classifier().as_uri(), rows, search={"shuffle": order}, task=sl.TextClassification(), **options
    )
    alone = train_classifier(loom, rows, shuffle=order[1], **options)
    for each in (sweep, alone):
        each.wait(timeout=300, progress=False)
    first, second, expected = (job.history()[-1]["loss"] for job in (*sweep.jobs, alone))
    assert first != second == expected
