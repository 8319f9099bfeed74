"""A stored model, as the functions that Spark runs refer to it, and the engine that it gets here."""

from __future__ import annotations

import re
from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import torch

from sparkloom_server.executor import gpu_memory, model_cache
from sparkloom_server.executor.device import claim_device
from sparkloom_server.executor.environment import Environment
from sparkloom_server.inference.adapters import Held, hold_adapter, sharing_for, take_turn
from sparkloom_server.inference.engines.int8 import quantize_linear_layers
from sparkloom_server.inference.engines.onednn import speed_up_wide_layers
from sparkloom_server.inference.engines.openvino_engine import OpenVinoEngine
from sparkloom_server.inference.engines.torch_engine import TorchEngine
from sparkloom_server.inference.finite import CheckedEngine
from sparkloom_server.inference.loans import Loan
from sparkloom_server.inference.metering.client import count, report_loaded
from sparkloom_server.inference.metering.receipts import Predicted
from sparkloom_server.inference.metering.wire import Account, Loaded
from sparkloom_server.models.arithmetic import narrowest_type
from sparkloom_server.models.batching import device_of
from sparkloom_server.models.engine import Engine
from sparkloom_server.models.precision import Loading, Precision
from sparkloom_server.store import codec
from sparkloom_server.store.cache import cached_folder, cached_version
from sparkloom_server.store.store import are_public
from sparkloom_server.store.uris import without_options
from sparkloom_server.tasks.base import InferenceTask
from sparkloom_server.tasks.model_spec import ModelSpec
from sparkloom_server.tasks.opening import open_task
from sparkloom_server.tasks.text.local_backend import LocalBackend

# By content, for as long as some tenant's model holds them.
_public_engines = WeakValueDictionary[Hashable, TorchEngine]()
# A larger model may have no room in fp32. bf16 has the same range in half the memory.
_LARGEST_IN_FP32 = 2 << 30
# A hub model is counted under its id, whatever its commit.
_COMMIT, _LONGEST_NAME = re.compile("@[0-9a-f]{40}$"), 200
# By store, and then by their keys in the cache.
_reported: dict[str, dict[Hashable, Loaded]] = {}


@dataclass(frozen=True)
class ModelOnExecutor:
    """It is loaded on first use, and then kept by the process."""

    environment: Environment
    id: str
    model_spec: ModelSpec
    precision: str
    # Who runs it, which for a shared model is not its owner.
    tenant: str = ""
    # Set if it is another tenant's.
    loan: Loan | None = None
    # The job that its predictions and tokens are counted for, if any.
    job: str = ""
    # Its name and version. A model without one is not counted.
    title: str = ""

    @property
    def account(self) -> Account:
        name = _COMMIT.sub("", without_options(self.title))[:_LONGEST_NAME]
        return Account(self.tenant, f"{self.loan.owner}/{name}" if self.loan and name else name, self.job)

    def count(self, predicted: Predicted) -> None:
        count(self.environment.store.uri, self.account, predicted)

    def task(self) -> InferenceTask[Any]:
        self.environment.check()
        return open_task(self.model_spec, self.environment.store)

    def load(self) -> tuple[InferenceTask[Any], Engine]:
        device, precision = claim_device(), Precision.named(self.precision)
        self.environment.check()
        how = (cached_version(self.environment.store, self.model_spec.files), device, precision)
        key = (self.environment.store_id, self.tenant, self.id, how)
        try:
            held = model_cache.get(key) or self._hold(key, how)
        finally:
            # Even a load that fails may have pushed others out.
            if self.title:
                loaded = Loaded(self.tenant, self.account.model, str(device))
                _reported.setdefault(self.environment.store.uri, {})[key] = loaded
                _report_loaded()
        if held.base:
            take_turn(held)
        held.engine.serve(self.tenant)
        return held.task, held.engine

    # A wider model is loaded in the middle of a batch, and its weights may serve others long after.
    @torch.inference_mode(False)
    def _hold(self, key: Hashable, how: tuple[str, Any, Precision]) -> Held:
        task, (_, device, precision) = self.task(), how
        sharing = sharing_for(task, self.model_spec, self.environment.store, self.tenant, device, precision)
        if sharing and task.folder.has_adapter:
            return hold_adapter(key, task, sharing, precision, partial(with_engine, task, device, precision))
        task.folder.sharing = sharing
        return model_cache.get_or_load(key, lambda: Held(*self._load(task, how)))

    def _load(
        self, task: InferenceTask[Any], how: tuple[str, Any, Precision]
    ) -> tuple[InferenceTask[Any], TorchEngine]:
        spec, (_, device, precision) = self.model_spec, how
        if spec.has_user_code or not are_public(spec.files):
            return with_engine(task, device, precision)
        key = (how, cached_folder(self.environment.store, spec.files), codec.encode(replace(spec, files={})))
        if (engine := _public_engines.get(key)) is None:
            task, engine = with_engine(task, device, precision)
            _public_engines[key] = engine
        return task, engine


def open_local(model: ModelOnExecutor) -> tuple[InferenceTask[Any], LocalBackend]:
    task, engine = model.load()
    is_large = sum(file.size for file in model.model_spec.files.values()) > _LARGEST_IN_FP32
    wider = replace(model, precision=Precision.BF16 if is_large else Precision.FP32)
    return task, LocalBackend(task, CheckedEngine(engine, lambda: wider.load()[1]))


def _report_loaded() -> None:
    kept = model_cache.loaded_keys()
    for uri, models in _reported.items():
        _reported[uri] = {key: models[key] for key in kept if key in models}
        report_loaded(uri, _reported[uri].values())


gpu_memory.after_dropping.append(_report_loaded)


def loaded_ids() -> tuple[str, ...]:
    """Of the models that this process keeps."""
    return tuple(sorted({model_id for _, _, model_id, _ in model_cache.loaded_keys()}))


def with_engine(
    task: InferenceTask[Any], device: Any, precision: str
) -> tuple[InferenceTask[Any], TorchEngine]:
    task = task.with_loading(Loading(Precision(precision).dtype or task.stored_type))
    return task, engine_for(task.load_model(for_training=False).to(device), precision)


def engine_for(model: torch.nn.Module, precision: str) -> TorchEngine:
    """For a model that only predicts. It is changed in place."""
    speed_up_wide_layers(model)
    if Precision(precision).bits:
        quantize_linear_layers(model)
    if device_of(model).type == "cpu":
        return OpenVinoEngine(model.eval())
    tf32 = precision != Precision.FP32 and narrowest_type(model) == torch.float32
    return TorchEngine(model.eval(), frozen=True, tf32=tf32)
