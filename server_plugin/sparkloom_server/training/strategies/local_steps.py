"""The strategies whose replicas each take steps of their own, and then average their changes."""

from __future__ import annotations

import torch

from sparkloom_protos.v1 import training_pb2
from sparkloom_server.training.strategies.base import OuterState, Strategy


class FedAvg(Strategy[training_pb2.FedAvg]):
    """The weighted mean itself.

    McMahan et al. 2017, "Communication-Efficient Learning of Deep Networks from Decentralized Data".
    """


class DiLoCo(Strategy[training_pb2.DiLoCo]):
    """SGD with Nesterov momentum on the mean change.

    Douillard et al. 2023, "DiLoCo: Distributed Low-Communication Training of Language Models".
    """

    kept_copies = 2

    def outer_step(self, mean_change: torch.Tensor, state: OuterState) -> torch.Tensor:
        if not state:
            state["momentum"] = torch.zeros_like(mean_change)
        momentum = state["momentum"].mul_(self.spec.outer_momentum).add_(mean_change)
        return mean_change.add(momentum, alpha=self.spec.outer_momentum).mul_(self.spec.outer_lr)


class FedAdam(Strategy[training_pb2.FedAdam]):
    """Adam on the mean change, without bias correction. The second moment starts at tau squared.

    Reddi et al. 2021, "Adaptive Federated Optimization", algorithm 2.
    """

    kept_copies = 3

    def outer_step(self, mean_change: torch.Tensor, state: OuterState) -> torch.Tensor:
        first_beta, second_beta = self.spec.betas
        if not state:
            state["first"] = torch.zeros_like(mean_change)
            state["second"] = torch.full_like(mean_change, self.spec.tau**2)
        state["first"].lerp_(mean_change, 1 - first_beta)
        state["second"].lerp_(mean_change.square(), 1 - second_beta)
        return self.spec.outer_lr * state["first"] / (state["second"].sqrt() + self.spec.tau)
