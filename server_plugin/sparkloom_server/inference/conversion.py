"""Writing a model's weights in another type, with any adapter merged into them."""

from __future__ import annotations

import re
import tempfile
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from sparkloom_protos.errors import PlanError
from sparkloom_server.executor.allocator import freeing_at_once
from sparkloom_server.executor.channel import Channel
from sparkloom_server.executor.device import claim_cores
from sparkloom_server.executor.environment import scratch_folder
from sparkloom_server.models.model_folder import ADAPTER_WEIGHTS
from sparkloom_server.models.paging import Paging
from sparkloom_server.models.precision import Loading, Precision
from sparkloom_server.store.folders import put_folder
from sparkloom_server.store.store import Files
from sparkloom_server.tasks.base import InferenceTask
from sparkloom_server.tasks.model_spec import ModelSpec
from sparkloom_server.tasks.opening import with_user_code

_WEIGHTS = re.compile(r"[^/]*\.(safetensors|bin)(\.index\.json)?")


def convert_weights(
    precision: str, save_again: bool, model_spec: ModelSpec, target: str, channel: Channel
) -> Files:
    claim_cores()
    task = with_user_code(model_spec.plan(channel.store))
    dtype = Precision.named(precision).dtype or task.stored_type
    task = task.with_loading(Loading(dtype, paged=True, merges=True))
    folder = task.folder
    # from_pretrained goes by the config.
    if not (save_again or folder.has_adapter) and folder.stored_type == dtype == folder.named_type:
        return model_spec.files
    with (
        freeing_at_once(),
        tempfile.TemporaryDirectory(prefix="sparkloom-model-", dir=scratch_folder()) as scratch,
    ):
        try:
            module = load_and_save(task, Path(scratch))
        except PlanError:
            # Without trained weights for its task, a model has no predictions for settings to shape.
            if folder.new_parameters and not (precision or folder.has_adapter):
                return model_spec.files
            raise
        _require_in_range(module.state_dict(), dtype)
        files = put_folder(channel.store, Path(scratch), target)
    if hasattr(task, "save_processor"):
        return files
    return {name: file for name, file in model_spec.files.items() if not _WEIGHTS.fullmatch(name)} | files


def load_and_save(task: InferenceTask[Any], target: Path) -> torch.nn.Module:
    """Returns the model that was saved."""
    module: Any = task.load_model(for_training=False)
    task.name_labels(module)
    task.save_model(module, target)
    if hasattr(task, "save_processor"):
        task.save_processor(target)
    return module


def convert_adapter(precision: str, model_spec: ModelSpec, target: str, channel: Channel) -> Files:
    claim_cores()
    dtype, stored = Precision(precision).dtype, channel.store.get(model_spec.files[ADAPTER_WEIGHTS])
    tensors = {
        name: each.to(dtype) if each.is_floating_point() else each
        for name, each in safetensors.torch.load(stored).items()
    }
    _require_in_range(tensors, dtype)
    converted = channel.store.put(target, safetensors.torch.save(tensors, {"format": "pt"}))
    channel.store.make_durable(converted.path)
    return {ADAPTER_WEIGHTS: converted}


def _require_in_range(tensors: dict[str, torch.Tensor], dtype: torch.dtype | None) -> None:
    with Paging():
        for name, tensor in tensors.items() if dtype == torch.float16 else ():
            if tensor.dtype == dtype and tensor.isinf().any():
                raise PlanError(
                    f"{name} has values beyond 65,504, the largest in fp16, which would become infinite. "
                    'Pass precision="bf16" or "fp32".'
                )
