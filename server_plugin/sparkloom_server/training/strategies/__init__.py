"""How replicas are combined into one model."""

from __future__ import annotations

from typing import Any

from sparkloom_protos.errors import PlanError
from sparkloom_protos.v1 import training_pb2
from sparkloom_server.training.strategies.allreduce import AllReduce
from sparkloom_server.training.strategies.base import Strategy
from sparkloom_server.training.strategies.local_steps import DiLoCo, FedAdam, FedAvg

# By their fields in the Strategy message.
_STRATEGIES = {"allreduce": AllReduce, "diloco": DiLoCo, "fedadam": FedAdam, "fedavg": FedAvg}


def strategy_for(message: training_pb2.Strategy) -> Strategy[Any]:
    kind = message.WhichOneof("kind")
    if kind is None:
        raise PlanError("The strategy is empty. Name one, such as sl.FedAvg(), or leave it out.")
    return _STRATEGIES[kind](getattr(message, kind))
