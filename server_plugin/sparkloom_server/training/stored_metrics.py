"""Validating a model again as it is stored, where a prediction computes otherwise than the job did."""

from __future__ import annotations

import json
from contextlib import nullcontext
from typing import Any

import pyarrow as pa
import torch

from sparkloom_server.evaluation.tallies import add_tallies, metrics_of, tally_examples
from sparkloom_server.executor.allocator import freeing_at_once
from sparkloom_server.executor.capacity import measure_capacity
from sparkloom_server.executor.channel import Channel
from sparkloom_server.executor.device import claim_device
from sparkloom_server.inference.engines.torch_engine import TorchEngine
from sparkloom_server.models.arithmetic import fast_kernels, narrowest_type
from sparkloom_server.models.paging import Paging
from sparkloom_server.models.precision import Loading, Precision
from sparkloom_server.store.store import Store
from sparkloom_server.tasks.base import TrainableTask, trainable
from sparkloom_server.tasks.model_spec import ModelSpec
from sparkloom_server.tasks.opening import open_task
from sparkloom_server.training.model_cache import clear_gpu, drop_kept_model
from sparkloom_server.training.run import Run
from sparkloom_server.training.validation import validation_share

# The rest is for activations.
_SHARE_OF_A_GPU = 0.8


def tally_stored(run: Run, stored: ModelSpec, parts: int, channel: Channel) -> str:
    """A share's tally, as JSON. Empty if the model does not fit this slot's GPU."""
    drop_kept_model()
    store, device = channel.store, claim_device()
    # What a quantized base said of the examples is no reference for an adapter on the original one.
    rescores = (
        Precision.named(run.settings.precision).bits > 0 and trainable(run.model_spec.plan(store)).annotates
    )
    loaded = [_paged(spec, store) for spec in (stored, run.model_spec)[: 1 + rescores]]
    if device.type == "cuda":
        size = sum(weight.nbytes for _, module in loaded for weight in module.parameters())
        if size > _SHARE_OF_A_GPU * measure_capacity().memory_bytes:
            return ""
        clear_gpu()
    task, (engine, *base) = loaded[0][0], [TorchEngine(module.to(device).eval()) for _, module in loaded]
    tallies = []
    paging = Paging() if device.type == "cpu" else nullcontext()
    with torch.no_grad(), fast_kernels(device, narrowest_type(engine.module)), paging:
        for examples in validation_share(store, run, channel.index, parts):
            if base:
                scored = task.annotate(base[0], examples)
                examples = pa.table(dict(zip(scored.column_names, scored.columns, strict=True)))
            tallies.append(tally_examples(task, engine, examples))
    return json.dumps(add_tallies(task, tallies))


def stored_metrics(stored: ModelSpec, tallies: list[str], channel: Channel) -> dict[str, str]:
    """As text, like a model's record. An executor computes them, as that may run the user's metrics_fn."""
    task = trainable(open_task(stored, channel.store))
    metrics = metrics_of(task, add_tallies(task, map(json.loads, tallies)))
    return {name: repr(float(value)) for name, value in metrics.items()}


def _paged(spec: ModelSpec, store: Store) -> tuple[TrainableTask[Any], torch.nn.Module]:
    task = trainable(open_task(spec, store))
    task = task.with_loading(Loading(task.stored_type, paged=True))
    with freeing_at_once():
        return task, task.load_model(for_training=False)
