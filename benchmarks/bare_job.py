"""A text classification job with the workers' own code, and with neither Spark nor the client."""

from pathlib import Path

import pyarrow as pa
import torch

from sparkloom_protos.v1.inference_pb2 import InferenceOptions
from sparkloom_protos.v1.tasks_pb2 import Task
from sparkloom_protos.v1.training_pb2 import ModelOptions, TrainingOptions
from sparkloom_server.coordinator.training.planning import resolve
from sparkloom_server.store.folders import put_folder
from sparkloom_server.store.store import Store
from sparkloom_server.store.tables import put_block, put_table
from sparkloom_server.tasks.labels import Labels
from sparkloom_server.tasks.model_spec import ModelSpec
from sparkloom_server.tasks.opening import open_task
from sparkloom_server.tasks.text.local_backend import LocalBackend
from sparkloom_server.training.model import TrainingModel
from sparkloom_server.training.replica import Replica
from sparkloom_server.training.run import Run


class BareJob:
    def __init__(self, folder: Path, model: Path, rows: list[dict], *, lora: bool = False, **options) -> None:
        """`options` are fields of TrainingOptions."""
        self.store = store = Store(str(folder))
        spec = ModelSpec(
            Task(text_classification={"problem_type": "single_label_classification"}),
            put_folder(store, model, "model"),
            Labels(sorted({row["label"] for row in rows}), "string"),
            ModelOptions(lora={} if lora else None),
        )
        block = put_block(
            store, "examples", open_task(spec, store).encode(pa.Table.from_pylist(rows)).examples
        )
        options = {"epochs": 3, "optimizer": {"adamw": {"lr": 5e-5}}} | options
        settings = resolve(
            TrainingOptions(**options), options.get("workers", 1), block.rows, gang=True
        ).settings
        self.run = Run("job", "job", spec, settings, put_table(store, "examples", [block]), None, False)

    def replica(self, device: str, index: int = 0) -> Replica:
        settings = self.run.settings
        model = TrainingModel(open_task(self.run.model_spec, self.store), settings, torch.device(device))
        return Replica(self.run, self.store, model, index, peers=settings.workers - 1)

    def train(self, replica: Replica, start: int = 0, end: int | None = None) -> Replica:
        replica.train(start, end or self.run.schedule.total_steps, lambda *_: None)
        return replica


def predict(replica: Replica, texts: list[str]) -> list[str]:
    model = replica.model
    model.module.eval()
    with torch.inference_mode():
        backend = LocalBackend(model.task, model.engine)
        answers = model.task.predictor(InferenceOptions()).answers(backend, pa.table({"text": texts}))
    return answers.values.field("label").to_pylist()
