"""The optimizer that each worker runs."""

from __future__ import annotations

from dataclasses import dataclass

from sparkloom.options.base import Options
from sparkloom_protos.v1 import training_pb2


@dataclass(frozen=True, kw_only=True)
class Optimizer(Options):
    """Base of the optimizers.

    Attributes:
        lr: The peak learning rate. By default the server chooses, or 0.01 for SGD.
        weight_decay: By default 0. It is not applied to biases and normalization layers.
    """

    lr: float | None = None
    weight_decay: float | None = None


@dataclass(frozen=True, kw_only=True)
class Adam(Optimizer):
    """`torch.optim.Adam`, whose weight decay is added to the gradient.

    Attributes:
        betas: The decay rates of the gradient's mean and of its square's. By default 0.9 and 0.999.
        eps: Added to the denominator of each step. By default 1e-8.
    """

    betas: tuple[float, float] | None = None
    eps: float | None = None

    _message_type = training_pb2.Adam
    _kind = "adam"


@dataclass(frozen=True, kw_only=True)
class AdamW(Adam):
    """`torch.optim.AdamW`, the default."""

    _kind = "adamw"


@dataclass(frozen=True, kw_only=True)
class SGD(Optimizer):
    """`torch.optim.SGD`.

    Attributes:
        momentum: The share of each step that is carried into the next. By default 0.
        nesterov: Uses Nesterov's form of momentum. Off by default.
    """

    momentum: float | None = None
    nesterov: bool | None = None

    _message_type = training_pb2.SGD
    _kind = "sgd"


@dataclass(frozen=True, kw_only=True)
class Adafactor(Optimizer):
    """transformers' Adafactor, set up as its Trainer does. It needs far less memory than Adam."""

    _message_type = training_pb2.Adafactor
    _kind = "adafactor"
