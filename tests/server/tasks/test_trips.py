"""Whatever shapes a prediction travels with the model, for every task and on every trip."""

import base64
import json
from dataclasses import dataclass
from functools import cached_property
from operator import itemgetter
from pathlib import Path

import onnxruntime
import pandas as pd
import pytest
import torch

import sparkloom as sl
from sparkloom.tasks import TASKS
from tests.comparing import near
from tests.server.tasks.jobs import train
from tests.server.tasks.trips import TRIPS, Trip
from tests.topics import tiny_classifier

pytestmark = pytest.mark.filterwarnings("ignore:.*were cut to fit")


@dataclass
class Traveller:
    trip: Trip
    model: sl.Model
    folder: Path
    inputs: list

    def predictions_of(self, model):
        return model.predict(self.inputs, **self.trip.case.options)

    @cached_property
    def predictions(self):
        return self.predictions_of(self.model)

    def require_same(self, other):
        assert self.predictions_of(other) == near(self.predictions)
        # 1 equals 1.0 and True.
        assert repr(other.labels) == repr(self.model.labels)

    @property
    def essence(self):
        return near(list(map(self.trip.essence, self.predictions)), 1e-3)


@pytest.fixture(scope="module", params=TRIPS)
def traveller(request, loom, tmp_path_factory):
    trip = TRIPS[request.param]
    base, rows = trip.folder(), trip.rows(12, 0)
    if trip.task._trains:
        model = train(loom, base, rows, task=trip.task, learning_rate=trip.case.lr)[1]
    else:
        model = loom.pretrained(base.as_uri(), task=trip.task)
    inputs = list(map(itemgetter(*list(rows[0])[: trip.case.inputs]), trip.rows(3, 1)))
    return Traveller(trip, model, model.download(tmp_path_factory.mktemp("trip"), progress=False), inputs)


def test_every_task_travels():
    assert {trip.case.kind for trip in TRIPS.values()} == set(TASKS)


@torch.no_grad()
def test_a_download_in_its_own_library(traveller):
    assert traveller.trip.plain(traveller.folder, traveller.inputs) == traveller.essence


def test_onnx(traveller, tmp_path):
    if traveller.trip.onnx is None:
        with pytest.raises(sl.PlanError, match="cannot be downloaded as ONNX"):
            traveller.model.download(tmp_path, format="onnx", progress=False)
        return
    folder = traveller.model.download(tmp_path, format="onnx", progress=False)
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    assert traveller.trip.onnx(session.run, folder, traveller.inputs) == traveller.essence


def test_mlflow(traveller, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "mlruns").as_uri())
    import mlflow.pyfunc
    from mlflow.models.utils import _enforce_schema

    loaded = mlflow.pyfunc.load_model(traveller.model.to_mlflow(name="trip"))
    expected, first = traveller.model.predict(traveller.inputs), traveller.inputs[0]
    alone = [first] if isinstance(first, tuple | list) and not isinstance(first[0], dict) else first
    rows = [each if isinstance(each, tuple) else (each,) for each in traveller.inputs]
    signature = loaded.metadata.signature
    assert signature.inputs.input_names() == list(traveller.model.input_columns)
    table = pd.DataFrame(rows, columns=signature.inputs.input_names()[: len(rows[0])])
    # By MLflow's own check, the signature describes what goes in and what comes out.
    _enforce_schema(table, signature.inputs)
    found = loaded.predict(table)
    _enforce_schema(
        found if isinstance(found, pd.DataFrame) else pd.Series(found.tolist()), signature.outputs
    )
    calls = [(traveller.inputs, expected), (alone, expected[:1]), (table, expected)]
    if isinstance(first, bytes):
        calls.append(([base64.b64encode(first).decode()], expected[:1]))
    for given, wanted in calls:
        found = loaded.predict(given)
        assert (found.to_dict("records") if isinstance(found, pd.DataFrame) else found.tolist()) == near(
            wanted
        )


def test_an_upload(loom, traveller):
    bare = traveller.trip.case.task
    # A folder never brings code, and a task that only predicts has nothing but its settings.
    tasks = [bare] if isinstance(bare, sl.CustomTask) else [None, bare] if bare._trains else [None]
    for task in tasks:
        again = loom.upload(traveller.folder, name="trip", task=task, progress=False)
        assert (again.task, again.input_columns) == (traveller.model.task, traveller.model.input_columns)
        traveller.require_same(again)


@pytest.mark.parametrize("source", ["model", "folder"])
def test_further_training_that_names_only_the_columns(loom, traveller, source):
    trip, start = traveller.trip, getattr(traveller, source)
    if not trip.task._trains:
        with pytest.raises(sl.PlanError):
            train(loom, start, trip.rows(12, 0), task=trip.task)
        return
    further = train(loom, start, trip.rows(12, 0), task=trip.case.task, learning_rate=1e-12, max_steps=1)[1]
    traveller.require_same(further)


def test_a_model_that_was_only_imported_takes_its_settings_along(loom, tmp_path):
    trip = TRIPS["embedding"]
    model, texts = loom.pretrained(trip.case.model().as_uri(), task=trip.task), ["the cat " * 20, "ada"]
    assert trip.plain(model.download(tmp_path, progress=False), texts) == near(model.predict(texts))


def test_labels_that_were_renamed_in_a_download_stand(loom, tmp_path):
    rows = [{"text": "cat", "label": 1}, {"text": "ada", "label": 2}]
    model = train(loom, tiny_classifier(), rows, task=sl.TextClassification())[1]
    file = model.download(tmp_path, progress=False) / "config.json"
    config = json.loads(file.read_text())
    names = [f"name {number}" for number in config["id2label"]]
    file.write_text(json.dumps(config | {"id2label": dict(enumerate(names)), "label2id": None}))
    assert loom.upload(tmp_path, name="renamed", progress=False).labels == names


def test_a_folder_brings_no_code(loom, tmp_path):
    trip = TRIPS["custom-task"]
    model = train(loom, None, trip.rows(8, 0), task=trip.task)[1]
    file = model.download(tmp_path, progress=False) / "sparkloom_task.json"
    saved = json.loads(file.read_text())
    assert "model_fn" not in saved["task"]["custom_task"]
    saved["task"]["custom_task"]["model_fn"] = {"import_path": "tests.server.tasks.cases:small_network"}
    file.write_text(json.dumps(saved))
    with pytest.raises(sl.PlanError, match="does not say what it is for"):
        loom.upload(tmp_path, name="coded", progress=False)
    file.write_text("{")
    with pytest.raises(sl.PlanError, match=r"sparkloom_task\.json cannot be read"):
        loom.upload(tmp_path, name="coded", progress=False)
