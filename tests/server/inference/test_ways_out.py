"""ONNX Runtime and MLflow give the server's predictions."""

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
import transformers

import sparkloom as sl
from sparkloom_server.inference import onnx_export
from tests.server.tasks.jobs import near, train
from tests.server.tasks.text.text_models import causal, encoder, sentences, tagger
from tests.topics import tiny_encoder, topic_rows

TEXTS = sentences(5)


@pytest.fixture(scope="module")
def models(loom):
    _, classifier = train(loom, tiny_encoder(), topic_rows(12), task=sl.TextClassification(), lora=sl.LoRA())
    return {
        "classifier": classifier,
        "tagger": loom.pretrained(tagger().as_uri()),
        "embedder": loom.pretrained(encoder().as_uri(), task=sl.Embedding(pooling="max", normalize=True)),
    }


@pytest.mark.parametrize("kind", ["classifier", "tagger", "embedder"])
def test_onnx_runtime(models, kind, tmp_path):
    model = models[kind]
    folder = model.download(tmp_path / "model", format="onnx", progress=False)
    inputs = transformers.AutoTokenizer.from_pretrained(folder)(TEXTS, padding=True, return_tensors="np")
    [output] = onnxruntime.InferenceSession(folder / "model.onnx").run(None, dict(inputs))
    expected = model.predict(TEXTS)
    if kind == "embedder":
        assert output.tolist() == near(expected)
    elif kind == "tagger":
        tags = (np.array(model.labels)[row.argmax(-1)] for row in output)
        found = [list(row[1 : 1 + len(text.split())]) for row, text in zip(tags, TEXTS, strict=True)]
        assert found == [each["tags"] for each in expected]
    else:
        scores, best = torch.tensor(output).softmax(-1).max(-1)
        found = [
            {"label": model.labels[n], "score": float(score)} for n, score in zip(best, scores, strict=True)
        ]
        assert found == near(expected)


def test_what_onnx_cannot_hold_is_refused(loom, models, tmp_path):
    with pytest.raises(sl.PlanError, match="CausalLM model cannot be downloaded as ONNX"):
        loom.pretrained(causal().as_uri()).download(tmp_path / "model", format="onnx")
    with pytest.raises(sl.PlanError, match="adapter alone"):
        models["classifier"].download(tmp_path / "model", format="onnx", adapter=True)


def test_a_file_that_differs_from_torch_is_not_handed_over(tmp_path):
    model, batches = torch.nn.Linear(2, 2), [{"x": torch.randn(rows, 2)} for rows in (3, 1)]
    graph = onnx_export.Graph(lambda model, inputs: model(inputs["x"]), "y", batches, ("batch",))
    module = onnx_export.Exported(model, graph).eval()
    onnx_export.write(module, graph, tmp_path / "model.onnx")
    onnx_export.check(module, graph, tmp_path / "model.onnx")
    model.bias.data += 0.01
    with pytest.raises(sl.PlanError, match="other outputs than torch"):
        onnx_export.check(module, graph, tmp_path / "model.onnx")


@pytest.mark.parametrize("kind", ["classifier", "tagger", "embedder"])
def test_mlflows_own_loader(models, kind, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "mlruns").as_uri())
    import mlflow.pyfunc

    model = models[kind]
    assert [model.to_mlflow(name=kind) for _ in range(2)] == [f"models:/{kind}/1", f"models:/{kind}/2"]
    loaded = mlflow.pyfunc.load_model(f"models:/{kind}/2")
    for given in (TEXTS, pd.DataFrame({"id": range(5), "Text": TEXTS})):
        found = loaded.predict(given)
        assert (found.tolist() if kind == "embedder" else found.to_dict("records")) == near(
            model.predict(TEXTS)
        )
