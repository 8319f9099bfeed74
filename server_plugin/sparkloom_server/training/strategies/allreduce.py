"""Li et al. 2020, "PyTorch Distributed: Experiences on Accelerating Data Parallel Training"."""

from __future__ import annotations

from sparkloom_protos.v1 import training_pb2
from sparkloom_server.training.strategies.base import Strategy


class AllReduce(Strategy[training_pb2.AllReduce]):
    """Gradients are averaged at every step, so replicas never part and a round averages only buffers."""

    averages_gradients = True


STRATEGY = AllReduce
