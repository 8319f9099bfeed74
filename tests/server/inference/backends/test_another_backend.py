"""One registration gives a backend all that the tasks do above tokens."""

import json
import subprocess
import sys

import numpy as np
import pytest

import sparkloom as sl
from sparkloom_protos.v1.tasks_pb2 import Task
from sparkloom_server.inference.backends import BACKENDS
from sparkloom_server.models.backend import Image, Text
from sparkloom_server.store.store import Store
from sparkloom_server.tasks.model_spec import ModelSpec
from tests.server.inference.backends.calling import PNG, evaluate, on_executor, predict
from tests.server.inference.backends.scripted import REFUSED, Scripted


@pytest.fixture
def backend(monkeypatch):
    backend = Scripted()
    monkeypatch.setitem(BACKENDS, "scripted", lambda model: (model.task(), backend))
    return backend


@pytest.fixture
def model_of(backend, tmp_path):
    return lambda **task: on_executor(Store(str(tmp_path)), ModelSpec(Task(**task), {}, backend="scripted"))


@pytest.fixture
def model(model_of):
    return model_of(causal_lm={"prompt": "prompt"})


def test_it_imports_no_torch(request):
    script = f"import sys; sys.modules.update(torch=None, transformers=None); import {Scripted.__module__}"
    subprocess.run([sys.executable, "-c", script], cwd=request.config.rootpath, check=True)


def test_a_template_is_filled_and_equal_rows_are_asked_once(model, backend):
    options = {
        "template": "{who} has {cats}",
        "system": "Count.",
        "examples": '[[{"who": "Al", "cats": 0}, "no"]]',
    }
    found = predict(model, ["Bo", "Cy", "Bo", None], [1, 2, 1, 3], **options)
    assert [each and each["text"] for each in found] == ["Bo has 1", "Cy has 2", "Bo has 1", None]
    [request] = backend.asked
    assert len(request.chats) == 2
    said = [("system", "Count."), ("user", "Al has 0"), ("assistant", "no"), ("user", "Bo has 1")]
    assert [(each["role"], each["content"]) for each in request.chats[0]] == said


def test_chats_arrive_in_one_form_with_their_tools(model_of, backend):
    tool = {"type": "function", "function": {"name": "look"}}
    chats = ['[{"from": "human", "value": "Hi"}]', "Plain"]
    predict(model_of(causal_lm={"messages": "chat", "tools": "tools"}), chats, [[json.dumps(tool)], None])
    [request] = backend.asked
    assert request.chats == [[{"role": "user", "content": each}] for each in ("Hi", "Plain")]
    assert request.tools == [[tool], None]


def test_a_binary_cell_arrives_as_an_image(model, backend):
    predict(model, [PNG], [b"total"], template="In {photo}, the {what}")
    predict(model, [[{"role": "user", "content": PNG}]])
    filled, whole = (request.chats[0][0]["content"] for request in backend.asked)
    assert filled == (Text("In "), Image(PNG), Text(", the "), Text("total", is_cell=True))
    assert whole == (Image(PNG),)


def test_a_row_that_fails_has_its_error_and_nothing_is_asked_again(model, backend):
    assert predict(model, ["good", "bad"], details=True) == [
        {"text": "good", "finish_reason": "stop", "error": None, "truncated": False, "model": "title"},
        {"text": None, "finish_reason": None, "error": REFUSED, "truncated": False, "model": "title"},
    ]
    assert len(backend.asked) == 1


def test_a_choice_has_scores_only_if_the_backend_gives_them(model):
    sure, unsure, failed = predict(model, ["y y y x", "neither", "bad"], choices=["x", "y"], all_scores=True)
    assert (sure["text"], sure["score"]) == ("y", 0.75)
    assert sure["scores"] == [{"label": "x", "score": 0.25}, {"label": "y", "score": 0.75}]
    assert (unsure["text"], unsure["score"], unsure["scores"], failed) == ("x", None, None, None)


def test_answers_are_checked_against_the_schema(model):
    schema = json.dumps({"type": "object", "properties": {"n": {"type": "integer", "maximum": 5}}})
    found = predict(model, ['{"n": 3}', '{"n": 9}', "Sure!", "bad"], schema=schema, details=True)
    assert [each["value"] for each in found] == [{"n": 3}, None, None, None]
    assert all("breaks its schema" in each["error"] for each in found[1:3]) and found[3]["error"] == REFUSED


def test_texts_are_embedded_with_the_tasks_prompt_or_the_calls(model_of):
    assert predict(model_of(embedding={}), ["abb", "bad", None]) == [[1, 2, 0], None, None]
    prompted = model_of(embedding={"text_prompt": "c"})
    assert predict(prompted, ["a"]) == [[1, 0, 1]] and predict(prompted, ["a"], prompt="bb") == [[1, 2, 0]]


def test_written_texts_are_evaluated_without_a_loss(model):
    found = evaluate(model, {"prompt": ["a", "bad", "b", "c"], "completion": ["a", "bad", "b", "d"]}, {})
    assert found.metrics["exact_match"] == pytest.approx(2 / 3) and "loss" not in found.metrics
    assert list(found.warnings) == [f"1 of 4 rows were left out. For example: {REFUSED}"]
    with pytest.raises(sl.PlanError, match="generate=True"):
        evaluate(model, {"prompt": ["a"], "completion": ["a"]})


def test_embeddings_are_evaluated(model_of):
    pairs = {"text": ["a", "b", "bad", "c"], "text_pair": ["aa", "bb", "a", "abb"]}
    found = evaluate(model_of(embedding={}), pairs)
    # "c" is as far from every candidate, and a tie ranks last.
    assert found.metrics["mrr"] == pytest.approx((1 + 1 + 1 / 3) / 3) and found.counts["skipped_rows"] == 1
    found = evaluate(model_of(embedding={"score": "score"}), pairs | {"score": [5, 3, 0, 1]})
    assert found.metrics["pearson"] == pytest.approx(np.corrcoef([1, 1, 0], [5, 3, 1])[0, 1])


def test_a_call_below_tokens_is_refused(model):
    with pytest.raises(sl.PlanError, match="weights"):
        predict(model, [[1, 2]], method="forward")
