"""How the workers' models are combined."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

from sparkloom.options.base import Options
from sparkloom_protos.errors import PlanError
from sparkloom_protos.v1 import training_pb2


class Strategy(Options):
    """Base of the strategies. The server chooses whatever you leave out, also the strategy itself."""


@dataclass(frozen=True, kw_only=True)
class _LocalSteps(Strategy):
    sync_every: int | Literal["epoch"] | None = None
    compression: Literal["none", "bf16", "int8"] | None = None

    def _values(self) -> dict[str, Any]:
        if self.sync_every == "epoch":
            return {**super()._values(), "sync_every": 0}
        if isinstance(self.sync_every, str) or self.sync_every == 0:
            raise PlanError(f'sync_every must be a number of steps or "epoch", not {self.sync_every!r}.')
        return super()._values()


@dataclass(frozen=True, kw_only=True)
class FedAvg(_LocalSteps):
    """Workers train independently, and their models are averaged, weighted by the examples that each saw.

    Attributes:
        sync_every: The optimizer steps between two averages, or "epoch". By default the server chooses.
        compression: "bf16" sends half the bytes, and "int8" a quarter. The rounding error is carried into
            the next round. By default "none".
        lr_factor: Multiplies the workers' learning rate, since the mean of their changes is shorter than one
            worker's. By default the server chooses.
    """

    lr_factor: float | None = None

    _message_type = training_pb2.FedAvg
    _kind = "fedavg"


@dataclass(frozen=True, kw_only=True)
class FedAdam(_LocalSteps):
    """Like FedAvg, but an outer Adam optimizer applies the workers' mean update.

    Attributes:
        outer_lr: The outer optimizer's learning rate. By default the server chooses.
        betas: The outer Adam's two decay rates. By default the server chooses.
        tau: The outer Adam's epsilon. A larger value makes it less adaptive. By default the server chooses.
    """

    outer_lr: float | None = None
    betas: tuple[float, float] | None = None
    tau: float | None = None

    _message_type = training_pb2.FedAdam
    _kind = "fedadam"


@dataclass(frozen=True, kw_only=True)
class DiLoCo(_LocalSteps):
    """Like FedAvg, but outer SGD with Nesterov momentum applies the workers' mean update.

    Attributes:
        outer_lr: The outer optimizer's learning rate. By default the server chooses.
        outer_momentum: The outer optimizer's momentum. By default the server chooses.
    """

    outer_lr: float | None = None
    outer_momentum: float | None = None

    _message_type = training_pb2.DiLoCo
    _kind = "diloco"


@dataclass(frozen=True, kw_only=True)
class AllReduce(Strategy):
    """Averages gradients at every step, which equals one process at the global batch size.

    All workers must run at the same time, so it needs the "gang" exchange.
    """

    _message_type = training_pb2.AllReduce
    _kind = "allreduce"
