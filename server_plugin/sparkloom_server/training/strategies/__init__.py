"""One module a strategy, named as its field in the Strategy message, with its class in `STRATEGY`."""

from __future__ import annotations

import importlib
from typing import Any

from sparkloom_protos.errors import PlanError
from sparkloom_protos.v1 import training_pb2
from sparkloom_server.training.strategies.base import Strategy


def strategy_for(message: training_pb2.Strategy) -> Strategy[Any]:
    kind = message.WhichOneof("kind")
    if kind is None:
        raise PlanError("The strategy is empty. Name one, such as sl.FedAvg(), or leave it out.")
    return importlib.import_module(f"{__name__}.{kind}").STRATEGY(getattr(message, kind))
