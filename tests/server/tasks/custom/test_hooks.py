import pyarrow as pa
import pytest
import torch
from sklearn.metrics import roc_auc_score
from torch.nn import functional

from sparkloom import ImageClassification
from sparkloom.options.user_code import to_code
from sparkloom_protos.errors import UserCodeError
from sparkloom_server.tasks.custom.hooks import HookedTask
from sparkloom_server.tasks.custom.unpickling import UserFunction
from tests.server.tasks import by_hand
from tests.server.tasks.by_hand import loss_of, weight_of
from tests.server.tasks.vision.pictures import rectangles, save_tiny_model

ROWS = rectangles(10)


@pytest.fixture(scope="module")
def task(tmp_path_factory):
    folder = save_tiny_model("vit", tmp_path_factory.mktemp("vit"))
    return by_hand.for_training(ImageClassification(), folder, ROWS)


@pytest.fixture
def model(task):
    return task.load_model(for_training=True)


def hooked(task, **functions):
    return HookedTask(
        task, **{name: UserFunction(name, to_code(name, value)) for name, value in functions.items()}
    )


def training_batch(task):
    return task.collate(by_hand.encode(task, ROWS).examples, training=True)


def test_optimizer_fn_decides_what_is_updated(task, model):
    before = {name: weight.clone() for name, weight in model.named_parameters()}
    head_only = hooked(task, optimizer_fn=lambda model: torch.optim.SGD([model.classifier.bias], lr=0.1))
    by_hand.fit(head_only, model, ROWS, steps=1)
    changed = [name for name, weight in model.named_parameters() if not weight.equal(before[name])]
    assert changed == ["classifier.bias"]


def test_loss_fn_gives_a_mean_and_leaves_validation_alone(task, model):
    def smoothed(model, batch):
        return functional.cross_entropy(
            model(batch["pixel_values"]).logits, batch["labels"], label_smoothing=0.5
        )

    smooth, batch = hooked(task, loss_fn=smoothed), training_batch(task)
    torch.testing.assert_close(loss_of(smooth, model, batch), 10 * smoothed(model, batch))
    assert by_hand.evaluate(smooth, model, ROWS) == by_hand.evaluate(task, model, ROWS)


def test_collate_fn_may_build_on_the_default_and_leaves_validation_alone(task, model):
    def swap_labels(examples, default):
        return default([{**example, "labels": 1 - example["labels"]} for example in examples[:4]])

    swapped = hooked(task, collate_fn=swap_labels)
    batch, plain = training_batch(swapped), training_batch(task)
    wanted = loss_of(
        task, model, {"pixel_values": plain["pixel_values"][:4], "labels": 1 - plain["labels"][:4]}
    )
    assert weight_of(swapped, batch) == 4
    torch.testing.assert_close(loss_of(swapped, model, batch), wanted)
    assert by_hand.evaluate(swapped, model, ROWS) == by_hand.evaluate(task, model, ROWS)


def test_with_both_hooks_a_batch_may_hold_anything(task, model):
    both = hooked(
        task,
        collate_fn=lambda examples: {"ids": torch.tensor([example["labels"] for example in examples])},
        loss_fn=lambda model, batch: model.classifier.bias.sum() * 0 + len(batch) + batch["ids"].sum(),
        metrics_fn=lambda predictions, labels: {},
    )
    batch = training_batch(both)
    assert (weight_of(both, batch), loss_of(both, model, batch).item()) == (10, 60)


@pytest.mark.parametrize("batch_size", [1, 4])
def test_metrics_fn_sees_every_usable_row_once(task, model, batch_size):
    def metrics_fn(predictions, labels):
        red = [prediction["scores"][1]["score"] for prediction in predictions]
        return {"auc": roc_auc_score([label == "red" for label in labels], red), "rows": len(labels)}

    junk = ROWS[:3].set_column(0, "image", pa.array([b"junk"] * 3))
    measured = hooked(task, metrics_fn=metrics_fn)
    wanted = metrics_fn(by_hand.predict(task, model, ROWS, all_scores=True), ROWS["label"].to_pylist())
    metrics = by_hand.evaluate(measured, model, pa.concat_tables([junk, ROWS]), batch_size)
    assert metrics == pytest.approx({**by_hand.evaluate(task, model, ROWS), **wanted})
    assert len(measured.encode_for_evaluation(junk).examples) == 0


@pytest.mark.parametrize(
    ("functions", "message"),
    [
        ({"optimizer_fn": lambda model: None}, "optimizer_fn must return a torch optimizer"),
        ({"loss_fn": lambda model, batch: 0.5}, "loss_fn must return"),
        ({"loss_fn": lambda model: 0.5}, "loss_fn raised TypeError"),
        ({"collate_fn": lambda examples: examples}, "collate_fn must return a dict"),
        ({"collate_fn": lambda examples: {}}, "collate_fn's batch raised KeyError"),
        ({"metrics_fn": lambda predictions, labels: 0.5}, "metrics_fn must return a dict"),
        ({"metrics_fn": lambda predictions, labels: {"best": "red"}}, "'best' is a str"),
    ],
)
def test_a_hook_that_breaks_its_contract_is_named(task, model, functions, message):
    with pytest.raises(UserCodeError, match=message):
        by_hand.fit(hooked(task, **functions), model, ROWS, steps=1)
        by_hand.evaluate(hooked(task, **functions), model, ROWS)
