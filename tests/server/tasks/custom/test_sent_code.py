"""Hooks, and the two forms of user code."""

import sys
from types import SimpleNamespace

import pytest
import torch
import transformers

import sparkloom as sl
from tests.comparing import near
from tests.server.tasks.jobs import PLAIN_SGD, changed_weights, train, weights_in
from tests.server.tasks.text.text_models import TAGS, causal, sentences, tagger
from tests.topics import tiny_encoder, topic_rows

NUMBERS = {"features": [[-1.0], [-2.0]], "label": [[-0.5], [-1.0]]}
INSTALLED = sl.CustomTask(model_fn="torch.nn:PReLU", loss="torch.nn.functional:mse_loss")


def test_hooks_decide_batches_loss_and_optimizer(loom, tmp_path):
    def all_outside(examples, default):
        batch = default(examples)
        return {**batch, "labels": batch["labels"].clamp(max=0)}

    def doubled(model, batch):
        return 2 * model(**batch).loss

    def head_only(model):
        return torch.optim.SGD(model.classifier.parameters(), lr=0.1)

    hooks = {"collate_fn": all_outside, "loss_fn": doubled, "optimizer_fn": head_only, "optimizer": None}
    rows = [{"text": "ada likes rome", "label": ["B-PER", "O", "B-LOC"]}]
    _, model = train(loom, tagger(), rows, task=sl.TokenClassification(), max_steps=1, **PLAIN_SGD | hooks)

    plain = transformers.AutoModelForTokenClassification.from_pretrained(tagger())
    inputs = transformers.AutoTokenizer.from_pretrained(tagger())(rows[0]["text"], return_tensors="pt")
    doubled(plain, {**inputs, "labels": torch.tensor([[-100, 0, 0, 0, -100]])}).backward()
    head_only(plain).step()
    weights = weights_in(model.download(tmp_path))
    assert model.labels == list(TAGS)
    assert changed_weights(weights_in(tagger()), weights) == {"classifier.weight", "classifier.bias"}
    torch.testing.assert_close(weights, dict(plain.state_dict()))


def test_metrics_fn_chooses_the_best_model_and_stays_with_it(loom):
    def hits(predictions, labels):
        pairs = zip(predictions, labels, strict=True)
        return {"hits": sum(prediction["label"] == label for prediction, label in pairs), "rows": len(labels)}

    held_out, options = topic_rows(9, seed=1), {"metrics_fn": hits, "metric_for_best_model": "hits"}
    task = sl.TextClassification()
    _, model = train(
        loom, tiny_encoder(), topic_rows(12), task=task, validation=held_out, workers=2, **options
    )
    assert [model.metrics["hits"], model.metrics["rows"]] == near([9 * model.metrics["accuracy"], 9])
    assert model.evaluate(held_out) == near(model.metrics)


def test_metrics_fn_gets_generated_text(loom):
    def lengths(predictions, labels):
        texts = [prediction["text"] for prediction in predictions]
        return {"written": sum(map(len, texts)), "wanted": sum(map(len, labels))}

    rows = {"prompt": sentences(4, longest=3), "completion": ["yes", "no"] * 2}
    task = sl.CausalLM(prompt="prompt", completion="completion")
    _, model = train(loom, causal(), rows, task=task, validation=rows, metrics_fn=lengths)
    written = sum(len(answer["text"]) for answer in model.generate(rows["prompt"]))
    assert (model.metrics["written"], model.metrics["wanted"]) == (written, 10)


def test_installed_code_is_named_by_its_import_path(loom):
    _, model = train(loom, None, NUMBERS, task=INSTALLED, max_steps=30, **PLAIN_SGD)
    assert model.predict([[-4.0], [3.0]]) == near([[-2.0], [3.0]])
    with pytest.raises(sl.SetupError, match="lacks the module 'our_models'"):
        train(loom, None, NUMBERS, task=sl.CustomTask(model_fn="our_models:make", loss="mse"))


@pytest.mark.parametrize("exchange", ["gang", "waves"])
def test_an_exception_in_training_comes_with_the_users_traceback(loom, exchange):
    def check_sign(target):
        if target.max() < -0.7:
            raise ValueError("too negative")

    def strict_loss(output, target):
        check_sign(target)
        return (output - target).square().mean()

    task = sl.CustomTask(model_fn="torch.nn:PReLU", loss=strict_loss)
    with pytest.raises(sl.UserCodeError) as raised:
        train(loom, None, NUMBERS, task=task, workers=2, exchange=exchange)
    assert raised.match(r"(?s)test_sent_code\.py.*in strict_loss.*in check_sign.*ValueError: too negative")
    assert "sparkloom_server" not in str(raised.value)


def test_code_is_opened_on_executors_only_and_its_errors_reach_predict(loom, server, tmp_path):
    log = tmp_path / "processes"

    def failing_output(output):
        return {}["missing"]

    def on_unpickling():
        import os

        with log.open("a") as lines:
            print(os.getpid(), file=lines)
        return failing_output

    class Witness:
        __call__ = failing_output

        def __reduce__(self):
            return on_unpickling, ()

    task = sl.CustomTask(model_fn="torch.nn:PReLU", loss="mse", output_fn=Witness())
    _, model = train(loom, None, NUMBERS, task=task)
    with pytest.raises(sl.UserCodeError, match=r"(?s)in failing_output.*KeyError: 'missing'"):
        model.predict([[1.0]])
    coordinators = {process.pid for process in server.descendants("sparkloom_server.coordinator")}
    opened_in = set(map(int, log.read_text().split()))
    assert coordinators and opened_in and not coordinators & opened_in


def test_a_function_from_another_python_is_refused_at_submission(loom, monkeypatch):
    monkeypatch.setattr(
        "sparkloom.options.user_code.sys", SimpleNamespace(version_info=(3, 8), modules=sys.modules)
    )
    task = sl.CustomTask(model_fn="torch.nn:PReLU", loss=lambda output, target: output.sum())
    with pytest.raises(sl.PlanError, match=rf"Python 3\.8.*Python 3\.{sys.version_info.minor}"):
        loom.train(None, NUMBERS, task=task)


def test_a_server_runs_neither_form_unless_its_operator_allows_it(second):
    loom = second.loom
    base, before = loom.upload(tiny_encoder(), name="base"), {job.id for job in loom.jobs()}
    for code in ("torch.nn:PReLU", lambda *arguments: None):
        with pytest.raises(sl.NotAllowedError, match="allowUserCode"):
            loom.train(None, NUMBERS, task=sl.CustomTask(model_fn=code, loss="mse"))
        with pytest.raises(sl.NotAllowedError, match="allowUserCode"):
            loom.train(base, topic_rows(3), task=sl.TextClassification(), metrics_fn=code)
    assert {job.id for job in loom.jobs()} == before
