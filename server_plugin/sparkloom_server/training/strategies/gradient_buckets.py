"""Summing DistributedDataParallel's buckets of gradients, without the vocabulary's rows that no one used."""

# Without `from __future__ import annotations`, since DistributedDataParallel checks those of a hook.
from types import EllipsisType

import torch
import torch.distributed as dist
from torch.futures import Future


class BucketSums:
    """A batch uses few rows of the embedding table, which is much of a small model."""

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
