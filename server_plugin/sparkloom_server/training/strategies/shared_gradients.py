"""The step of the AllReduce strategy."""

# Without `from __future__ import annotations`, since DistributedDataParallel checks those of a hook.
import time
from abc import abstractmethod
from contextlib import nullcontext
from itertools import compress
from types import EllipsisType
from typing import Any

import torch
import torch.distributed as dist
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel

from sparkloom_server.models.batching import Batch
from sparkloom_server.store.tables import TableReader
from sparkloom_server.torch_versions import without_buffer_syncs
from sparkloom_server.training.gathering import all_gather
from sparkloom_server.training.gradients import Gradients
from sparkloom_server.training.objectives import SWAP

# Every replica scores all pairs against one another, which takes memory with the square of their number.
_MOST_SHARED_EXAMPLES = 2048


class AcrossReplicas(Gradients):
    """Gives every replica the gradient of the mean loss over all replicas' batches."""

    leaves_hooks = True

    def __init__(self, own: Gradients, group: dist.ProcessGroup | None, shares_negatives: bool) -> None:
        super().__init__(own.model)
        self._own = own
        self._group = group
        self._shares_negatives = shares_negatives
        self._loss_everywhere = 0.0

    def backward(self, batches: list[Batch], weight: float) -> tuple[float, bool]:
        weight_everywhere = self._sum(weight)
        if not weight_everywhere:
            return 0.0, False
        if self._shares_negatives:
            batches = with_swaps(self, batches, self._group)
        total = self._sum_gradients(batches if weight else [], weight_everywhere)
        self._loss_everywhere = self._sum(total)
        return total, True

    def diverged(self, loss: float, gradient_norm: float) -> bool:
        # Every replica must stop at the same step, or the others would wait for it forever.
        return super().diverged(self._loss_everywhere, gradient_norm)

    @abstractmethod
    def _sum_gradients(self, batches: list[Batch], weight: float) -> float:
        """Returns the summed loss of these batches."""

    def _sum(self, value: float) -> float:
        began = time.perf_counter()
        total = torch.tensor(value, dtype=torch.float64, device=self.model.device)
        dist.all_reduce(total, group=self._group)
        self.waited_seconds += time.perf_counter() - began
        return total.item()


class SharedGradients(AcrossReplicas):
    """DistributedDataParallel sends each bucket of gradients while the backward pass works on the next."""

    def __init__(self, own: Gradients, examples: TableReader, shares_negatives: bool) -> None:
        super().__init__(own, None, shares_negatives)
        self._parallel = DistributedDataParallel(
            own,
            init_sync=False,
            find_unused_parameters=True,
            gradient_as_bucket_view=True,
            **without_buffer_syncs(DistributedDataParallel),
        )
        self._sums = _BucketSums(self.module)
        self._parallel.register_comm_hook(None, self._sums.hook)
        self._any_example = examples.slice(0, 2)
        self._gradient_ready_at = 0.0
        self._hooks = [
            parameter.register_post_accumulate_grad_hook(self._note_gradient)
            for parameter in self.model.state.parameters
        ]

    def close(self) -> None:
        # Python's collector cannot see the cycle through these hooks, so the model would never be freed.
        for hook in self._hooks:
            hook.remove()

    def _sum_gradients(self, batches: list[Batch], weight: float) -> float:
        # Summed where it is, so that a GPU is not waited for after each batch.
        losses = torch.zeros((), dtype=torch.float64, device=self.model.device)
        for batch in batches:
            with nullcontext() if batch is batches[-1] else self._parallel.no_sync():
                loss = self._parallel(batch)
                (loss / weight).backward()
            losses += loss.detach()
        if not batches:
            self._join_with_nothing()
        total = losses.item()
        self.sent_bytes += self._sums.sent_bytes
        self._sums.sent_bytes = 0
        self.waited_seconds += time.perf_counter() - self._gradient_ready_at
        return total

    def _join_with_nothing(self) -> None:
        # In evaluation mode, so that the stand-in batch leaves BatchNorm's statistics alone.
        self.module.eval()
        (self._parallel(self.model.task.collate(self._any_example, training=True)) * 0).backward()
        self.module.train()

    def _note_gradient(self, parameter: torch.Tensor) -> None:
        self._gradient_ready_at = time.perf_counter()


class _BucketSums:
    """Leaves out the rows of the embedding table that no batch used, which are much of a small model."""

    def __init__(self, model: torch.nn.Module) -> None:
        tables = [each.weight for each in model.modules() if isinstance(each, torch.nn.Embedding)]
        self._table = max(tables, key=torch.numel, default=None)
        self.sent_bytes = 0

    def hook(self, _state: None, bucket: dist.GradBucket) -> Future[torch.Tensor]:
        buffer, gradients = bucket.buffer(), bucket.gradients()
        if buffer.is_sparse:
            return self._sum(buffer)
        rows = [self._rows_to_send(*pair) for pair in zip(bucket.parameters(), gradients, strict=True)]
        if all(each is ... for each in rows):
            return self._sum(buffer)
        parts = [gradient[each] for gradient, each in zip(gradients, rows, strict=True)]

        def put_back(summed: Future[torch.Tensor]) -> torch.Tensor:
            sums = summed.value().split([part.numel() for part in parts])
            for gradient, each, part, total in zip(gradients, rows, parts, sums, strict=True):
                gradient[each] = total.view(part.shape)
            return buffer

        return self._sum(torch.cat([part.flatten() for part in parts])).then(put_back)

    def _rows_to_send(self, parameter: torch.Tensor, gradient: torch.Tensor) -> torch.Tensor | EllipsisType:
        if parameter is not self._table:
            return ...
        used = ((gradient.amax(1) != 0) | (gradient.amin(1) != 0)).to(torch.uint8)
        # Waiting here costs no overlap, since a table's gradient is the last to be ready.
        dist.all_reduce(used, dist.ReduceOp.MAX)
        self.sent_bytes += used.nbytes
        rows = used.nonzero()[:, 0]
        # A table that is tied to the output has a gradient in every row.
        return rows if 2 * len(rows) < len(used) else ...

    def _sum(self, tensor: torch.Tensor) -> Future[torch.Tensor]:
        self.sent_bytes += (tensor.coalesce().values() if tensor.is_sparse else tensor).nbytes
        return dist.all_reduce(tensor, async_op=True).get_future().then(lambda summed: summed.value()[0])


class SharedShardGradients(AcrossReplicas):
    """After the backward passes, each shard sums its rows' gradients with the same shard of the others."""

    def _sum_gradients(self, batches: list[Batch], weight: float) -> float:
        total = self._own.backward(batches, weight)[0] if batches else 0.0
        began, parameters = time.perf_counter(), self.model.state.parameters
        # A weight that no replica used gets no gradient, so that the optimizer leaves it alone.
        used = torch.tensor([int(each.grad is not None) for each in parameters], device=self.model.device)
        dist.all_reduce(used, group=self._group)
        sums = []
        for parameter in compress(parameters, used.tolist()):
            gradient = parameter.grad = (
                torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            )
            sums.append(dist.all_reduce(gradient, group=self._group, async_op=True))
            self.sent_bytes += gradient.nbytes
        for each in sums:
            each.wait()
        self.waited_seconds += time.perf_counter() - began
        return total


def with_swaps(gradients: Gradients, batches: list[Batch], group: dist.ProcessGroup | None) -> list[Batch]:
    """For in-batch negatives: in each forward pass of these batches, the replicas swap their vectors."""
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
