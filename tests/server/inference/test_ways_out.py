"""ONNX Runtime and MLflow give the server's predictions."""

import json
import platform
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
import transformers

import sparkloom as sl
from sparkloom_server.inference import onnx_export
from tests.comparing import near
from tests.server.inference.built_environment import link_packages, run_in
from tests.server.tasks.jobs import train
from tests.server.tasks.text.text_models import ONE_LAYER, causal, encoder, sentences, tagger
from tests.topics import tiny_encoder, topic_rows

TEXTS = sentences(5)


@pytest.fixture(scope="module")
def models(loom):
    _, classifier = train(loom, tiny_encoder(), topic_rows(12), task=sl.TextClassification(), lora=sl.LoRA())
    return {
        "classifier": classifier,
        "tagger": loom.pretrained(tagger(**ONE_LAYER).as_uri()),
        "embedder": loom.pretrained(
            encoder(**ONE_LAYER).as_uri(), task=sl.Embedding(pooling="max", normalize=True)
        ),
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


@pytest.fixture
def mlflow(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "mlruns").as_uri())
    import mlflow.pyfunc

    return mlflow


@pytest.mark.parametrize("kind", ["classifier", "tagger", "embedder"])
def test_mlflows_own_loader(models, kind, mlflow):
    model = models[kind]
    assert [model.to_mlflow(name=kind) for _ in range(2)] == [f"models:/{kind}/1", f"models:/{kind}/2"]
    loaded = mlflow.pyfunc.load_model(f"models:/{kind}/2")
    for given in (TEXTS, pd.DataFrame({"id": range(5), "Text": TEXTS})):
        found = loaded.predict(given)
        assert (found.tolist() if kind == "embedder" else found.to_dict("records")) == near(
            model.predict(TEXTS)
        )


WITHOUT_SPARKLOOM = """
import importlib.util, json
import mlflow.pyfunc
from mlflow.pyfunc import scoring_server

for absent in ("sparkloom", "sparkloom_protos", "sparkloom_server", "pyspark"):
    assert not importlib.util.find_spec(absent)
model = mlflow.pyfunc.load_model(sys.argv[1])
schema = model.metadata.get_input_schema()
print(scoring_server.invocations(sys.argv[2], "application/json", model, schema).response)

from sparkloom_protos.v1.tasks_pb2 import Task
from sparkloom_server.tasks.registry import task_class

assert all(map(task_class, Task.DESCRIPTOR.fields_by_name))
"""


def test_an_mlflow_model_is_served_with_its_requirements_alone(models, mlflow, tmp_path, monkeypatch):
    with monkeypatch.context() as patched:
        # A client's Python need not be the server's.
        patched.setattr("mlflow.utils.environment.PYTHON_VERSION", "3.10.1")
        uri = models["classifier"].to_mlflow(name="alone")
    folder = Path(mlflow.artifacts.download_artifacts(uri, dst_path=str(tmp_path / "model")))
    requirements = (folder / "requirements.txt").read_text().split()
    assert f"torch=={torch.__version__.partition('+')[0]}" in requirements
    assert not [each for each in requirements if "spark" in each or "==" not in each]
    assert f"python: {platform.python_version()}\n" in (folder / "python_env.yaml").read_text()
    assert f"- python={platform.python_version()}\n" in (folder / "conda.yaml").read_text()
    link_packages(requirements, tmp_path / "packages")
    request = json.dumps({"inputs": [{"text": text} for text in TEXTS]})
    answer = run_in(tmp_path / "packages", WITHOUT_SPARKLOOM, folder, request)
    assert json.loads(answer)["predictions"] == near(models["classifier"].predict(TEXTS))


def test_an_mlflow_model_of_an_earlier_release(models, mlflow, tmp_path):
    """It has no code and no signature, and names the installed loader."""
    folder = Path(mlflow.artifacts.download_artifacts(models["tagger"].to_mlflow(name="earlier")))
    mlflow.pyfunc.save_model(
        str(tmp_path / "earlier"),
        loader_module="sparkloom_server.inference.mlflow_loader",
        data_path=str(folder / "data" / "files"),
        pip_requirements=["sparkloom[server]>=0.1"],
    )
    found = mlflow.pyfunc.load_model(str(tmp_path / "earlier")).predict(TEXTS)
    assert found.to_dict("records") == near(models["tagger"].predict(TEXTS))
