"""Detectors whose ResNet was saved by timm, such as the original DETR, without needing timm.

timm cannot be imported without torchvision. Its ResNet is the same network as transformers' own, under
other names, so such a checkpoint is renamed as it is loaded. What is then saved needs neither library.
"""

from __future__ import annotations

import json
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from sparkloom_server.models.model_folder import ADAPTER_FOLDER, ModelFolder

_BASIC = {"layer_type": "basic", "hidden_sizes": [64, 128, 256, 512]}
_BOTTLENECK = {"layer_type": "bottleneck", "hidden_sizes": [256, 512, 1024, 2048]}
_RESNETS: dict[str, dict[str, Any]] = {
    "resnet18": {**_BASIC, "depths": [2, 2, 2, 2]},
    "resnet34": {**_BASIC, "depths": [3, 4, 6, 3]},
    "resnet50": {**_BOTTLENECK, "depths": [3, 4, 6, 3]},
    "resnet101": {**_BOTTLENECK, "depths": [3, 4, 23, 3]},
}
_TIMM_SETTINGS = ("backbone", "backbone_kwargs", "use_pretrained_backbone", "use_timm_backbone")

_WEIGHT_NAME = re.compile(
    r"(?P<prefix>.*\bbackbone\.(?:conv_encoder\.)?model\.)(?:layer(?P<stage>\d)\.(?P<block>\d+)\.)?"
    r"(?P<part>conv|bn|downsample\.)(?P<number>\d)(?P<suffix>\.\w+)"
)


@contextmanager
def without_timm(folder: ModelFolder) -> Iterator[ModelFolder]:
    """The folder itself, or else a renamed copy that lasts while the model is loaded."""
    backbone = _native_backbone(folder)
    weights = _weights_file(folder)
    if backbone is None or (weights is None and not folder.options.from_scratch):
        yield folder
        return
    stored = folder.read_json("config.json")
    config = {name: value for name, value in stored.items() if name not in _TIMM_SETTINGS}
    with tempfile.TemporaryDirectory(prefix="sparkloom-", ignore_cleanup_errors=True) as scratch:
        path = Path(scratch)
        (path / "config.json").write_text(json.dumps({**config, "backbone_config": backbone}))
        if weights is not None:
            renamed = {_native_name(name): tensor for name, tensor in _read(weights).items()}
            save_file(renamed, path / "model.safetensors", {"format": "pt"})
        (path / ADAPTER_FOLDER).mkdir()
        for file in (folder.path / ADAPTER_FOLDER).glob("*"):
            (path / ADAPTER_FOLDER / file.name).symlink_to(file.resolve())
        copy = ModelFolder.on_disk(path, folder.options).with_loading(folder.loading)
        yield copy
        folder.new_parameters = copy.new_parameters


def _native_backbone(folder: ModelFolder) -> dict[str, Any] | None:
    timm = getattr(folder.load_config(), "backbone_config", None)
    if timm is None or timm.model_type != "timm_backbone" or timm.backbone not in _RESNETS:
        return None
    # transformers' ResNet has no dilated form.
    if getattr(timm, "output_stride", None) not in (None, 32):
        return None
    shape = {"num_channels": timm.num_channels, "out_indices": list(timm.out_indices)}
    return {"model_type": "resnet", **_RESNETS[timm.backbone], **shape}


def _weights_file(folder: ModelFolder) -> Path | None:
    names = ("model.safetensors", "pytorch_model.bin")
    return next((folder.path / name for name in names if name in folder.names), None)


def _read(file: Path) -> dict[str, torch.Tensor]:
    if file.suffix == ".safetensors":
        return load_file(file)
    # Copied, since safetensors refuses tensors that share memory.
    tensors = torch.load(file, map_location="cpu", weights_only=True)
    return {name: tensor.contiguous().clone() for name, tensor in tensors.items()}


def _native_name(name: str) -> str:
    found = _WEIGHT_NAME.fullmatch(name)
    if found is None:
        return name
    part, number = found["part"], int(found["number"])
    is_convolution = part == "conv" or (part, number) == ("downsample.", 0)
    if found["stage"] is None:
        place = "embedder.embedder"
    else:
        branch = "shortcut" if part == "downsample." else f"layer.{number - 1}"
        place = f"encoder.stages.{int(found['stage']) - 1}.layers.{found['block']}.{branch}"
    return f"{found['prefix']}{place}.{'convolution' if is_convolution else 'normalization'}{found['suffix']}"
