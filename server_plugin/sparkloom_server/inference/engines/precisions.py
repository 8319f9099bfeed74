"""The engine that each value of `precision` stands for."""

from __future__ import annotations

import torch

from sparkloom_server.inference.engines.onednn import quantize_linear_layers, speed_up_wide_layers
from sparkloom_server.inference.engines.openvino_engine import OpenVinoEngine
from sparkloom_server.inference.engines.torch_engine import Tf32Engine, TorchEngine
from sparkloom_server.models.arithmetic import narrowest_type
from sparkloom_server.models.batching import device_of
from sparkloom_server.models.precision import Precision


def engine_for(model: torch.nn.Module, precision: str) -> TorchEngine:
    """For a model that only predicts. It is changed in place."""
    speed_up_wide_layers(model)
    if Precision(precision).bits:
        quantize_linear_layers(model)
    if device_of(model).type == "cpu":
        return OpenVinoEngine(model.eval())
    if Precision(precision).allows_tf32 and narrowest_type(model) == torch.float32:
        return Tf32Engine(model.eval())
    return TorchEngine(model.eval(), frozen=True)
