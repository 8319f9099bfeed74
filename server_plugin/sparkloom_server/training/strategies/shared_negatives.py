"""In-batch negatives under the AllReduce strategy."""

from __future__ import annotations

import time
from typing import Any

import torch
import torch.distributed as dist

from sparkloom_server.models.batching import Batch
from sparkloom_server.training.gathering import all_gather
from sparkloom_server.training.gradients import Gradients
from sparkloom_server.training.objectives.in_batch_negatives import SWAP

# Every replica scores all pairs against one another, which takes memory with the square of their number.
_MOST_SHARED_EXAMPLES = 2048


def with_swaps(gradients: Gradients, batches: list[Batch], group: dist.ProcessGroup | None) -> list[Batch]:
    """In each forward pass of these batches, the replicas swap their vectors."""
    model = gradients.model
    largest = max(map(model.objective.weight, batches), default=0)
    most = torch.tensor([len(batches), largest], device=model.device)
    dist.all_reduce(most, dist.ReduceOp.MAX, group)
    passes, largest = most.tolist()
    circle = max(1, _MOST_SHARED_EXAMPLES // max(1, int(largest)))

    def swap(mine: Any) -> list[Any]:
        began, me = time.perf_counter(), dist.get_rank(group)
        shares = all_gather(mine, group)
        gradients.waited_seconds += time.perf_counter() - began
        near = (share for rank, share in enumerate(shares) if rank // circle == me // circle and rank != me)
        return [share for share in near if share is not None]

    # An epoch's last step may lack a replica's last passes. They come first, since no swap can follow
    # the pass in which a replica sends its gradients.
    for _ in range(passes - len(batches)):
        swap(None)
    return [{**batch, SWAP: swap} for batch in reversed(batches)]
