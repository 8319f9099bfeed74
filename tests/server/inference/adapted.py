"""Stored models whose adapters have random values, as a job would have written them."""

import tempfile
import uuid
from dataclasses import replace
from pathlib import Path

import pyarrow as pa
import torch

from sparkloom_protos.v1.training_pb2 import ModelOptions
from sparkloom_server.executor.environment import Environment
from sparkloom_server.inference.loaded import ModelOnExecutor
from sparkloom_server.store.folders import put_folder
from sparkloom_server.store.layout import open_format, owner_folder
from sparkloom_server.store.store import Store
from sparkloom_server.tasks.model_spec import ModelSpec
from sparkloom_server.tasks.opening import open_task
from sparkloom_server.training.adaptation import AdaptedModel
from tests.devices.whole_job import settled, task_message


class Base:
    """A case's model in one tenant's namespace."""

    def __init__(self, folder, case, tenant="ada", *, is_public=False):
        self.store = store = Store(str(folder / "store"))
        self.case, self.tenant, self._folder = case, tenant, f"{owner_folder(tenant)}/files"
        self._environment = Environment(store, open_format(store).store_id)
        files = put_folder(store, case.model(), self._folder)
        files = {name: replace(file, is_public=is_public) for name, file in files.items()}
        self._spec = ModelSpec(task_message(case), files)

    def itself(self, precision=""):
        return self._model(self._spec, precision)

    def adapter(self, precision="", *, rows=None, **lora):
        spec = replace(self._spec, options=ModelOptions(lora={"r": 2, **lora}))
        task = settled(open_task(spec, self.store), pa.Table.from_pylist(rows or self.case.rows(16, 0)))
        spec = replace(spec, task=spec.settled_by(task), labels=task.labels)
        model = AdaptedModel(open_task(spec, self.store), 0, torch.device("cpu"), torch.float32, paged=False)
        draws = torch.Generator().manual_seed(len(self.store.list(self._folder, recursive=True)))
        for weight in filter(lambda each: each.requires_grad, model.module.parameters()):
            weight.data = weight.data + 0.2 * torch.randn(weight.shape, generator=draws)
        with tempfile.TemporaryDirectory() as saved:
            model.save(Path(saved), "base")
            files = put_folder(self.store, Path(saved), self._folder)
        return self._model(spec.trained(spec.files | files), precision)

    def _model(self, spec, precision):
        return ModelOnExecutor(self._environment, uuid.uuid4().hex, spec, precision, self.tenant)


def memory_of(model):
    """Where each of its parameters lies."""
    return {name: weight.data_ptr() for name, weight in model.load()[1].module.named_parameters()}


def share_weights(first, second):
    return bool({*memory_of(first).values()} & {*memory_of(second).values()})
