"""The built model that a Python worker keeps between the tasks of one job."""

from __future__ import annotations

import torch
import torch.distributed as dist

from sparkloom_protos.v1.training_pb2 import TrainingOptions
from sparkloom_server.executor import gpu_memory
from sparkloom_server.executor.allocator import release_dropped_models
from sparkloom_server.store.cache import cached_version
from sparkloom_server.store.progress import doing
from sparkloom_server.store.store import Store
from sparkloom_server.tasks.base import trainable
from sparkloom_server.tasks.model_spec import ModelSpec
from sparkloom_server.tasks.opening import open_task
from sparkloom_server.training.model import TrainingModel
from sparkloom_server.training.run import Run

# At most one, by job folder, version of the cached files and device.
_kept: dict[tuple[str, str, torch.device], TrainingModel] = gpu_memory.releasable_cache()
# A process whose task was just cancelled, or has just ended, may still be busy.
_PATIENCE_SECONDS = 3


def build_model(
    model_spec: ModelSpec,
    options: TrainingOptions,
    store: Store,
    device: torch.device,
    shards: dist.ProcessGroup | None = None,
) -> TrainingModel:
    drop_kept_model()
    clear_gpu()
    with doing("loading the model"):
        return TrainingModel(trainable(open_task(model_spec, store)), options, device, shards)


def clear_gpu() -> None:
    """A job's plan counts as free all that is only kept on its GPU, and a step cannot be tried twice."""
    gpu_memory.make_room(patience_seconds=_PATIENCE_SECONDS)


def drop_kept_model() -> None:
    _kept.clear()
    release_dropped_models()


def take_model(run: Run, store: Store, device: torch.device) -> TrainingModel:
    """It may have the weights of any earlier task of the job, so restore a checkpoint into it."""
    key = (run.folder, cached_version(store, run.model_spec.files), device)
    model = _kept.pop(key, None)
    # The job took its precision from its first worker's host, which may differ from this one.
    if model is None or not model.has_precision(run.settings.precision):
        del model
        model = build_model(run.model_spec, run.settings, store, device)
    else:
        clear_gpu()
    # The memory plan may have asked for it since the model was built.
    model.use_checkpointing(run.settings)
    # A task that failed may have left a gradient, or a buffer that a module replaced.
    model.module.zero_grad()
    model.state.collect_moved()
    return model


def keep_model(job_folder: str, model_spec: ModelSpec, store: Store, model: TrainingModel) -> None:
    _kept[job_folder, cached_version(store, model_spec.files), model.device] = model
