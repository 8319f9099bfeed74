"""McMahan et al. 2017, "Communication-Efficient Learning of Deep Networks from Decentralized Data"."""

from __future__ import annotations

from typing import Any, ClassVar

from sparkloom_protos.v1 import training_pb2
from sparkloom_server.training.strategies.base import Strategy


class FedAvg(Strategy[training_pb2.FedAvg]):
    """The weighted mean itself."""

    defaults: ClassVar[dict[str, Any]] = {"sync_every": 0, "compression": "none"}


STRATEGY = FedAvg
