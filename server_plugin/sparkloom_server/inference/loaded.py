"""A stored model, as the functions that Spark runs refer to it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from sparkloom_server.executor import model_cache
from sparkloom_server.executor.device import claim_device
from sparkloom_server.executor.environment import Environment
from sparkloom_server.inference.engines.precisions import DEFAULT_PRECISION, engine_for, type_to_load
from sparkloom_server.models.engine import Engine
from sparkloom_server.store.cache import cached_version
from sparkloom_server.tasks.base import InferenceTask
from sparkloom_server.tasks.model_spec import ModelSpec
from sparkloom_server.tasks.opening import open_task


@dataclass(frozen=True)
class ModelOnExecutor:
    """It is loaded on first use, and then kept by the Python worker."""

    environment: Environment
    id: str
    model_spec: ModelSpec
    precision: str

    def task(self) -> InferenceTask[Any]:
        self.environment.check()
        return open_task(self.model_spec, self.environment.store)

    def load(self) -> tuple[InferenceTask[Any], Engine]:
        device, precision = claim_device(), self.precision or DEFAULT_PRECISION
        self.environment.check()
        version = cached_version(self.environment.store, self.model_spec.files)
        return model_cache.get_or_load(
            (self.environment.store_id, self.id, version, device, precision),
            lambda: with_engine(self.task(), device, precision),
        )


def with_engine(task: InferenceTask[Any], device: Any, precision: str) -> tuple[InferenceTask[Any], Engine]:
    task.folder.dtype = type_to_load(precision, task.stored_type)
    return task, engine_for(task.load_model(for_training=False).to(device), precision)
