"""The step of the AllReduce strategy for CPU workers on one host, which sum gradients in shared memory."""

from __future__ import annotations

import time
from functools import partial
from typing import Any

import torch

from sparkloom_server.models.batching import Batch
from sparkloom_server.store.tables import share
from sparkloom_server.torch_versions import used_rows
from sparkloom_server.training.gradients import Gradients
from sparkloom_server.training.strategies.host_group import HostGroup
from sparkloom_server.training.strategies.shared_gradients import AcrossReplicas

# Few enough that a sum is still in the CPU's cache when it is handed back.
_VALUES_AT_ONCE = 1 << 16


class HostGradients(AcrossReplicas):
    """A batch uses few rows of the vocabulary's table, so only those are summed, clipped and cleared."""

    leaves_hooks = False

    def __init__(self, own: Gradients, host: HostGroup, shares_negatives: bool) -> None:
        super().__init__(own, None, shares_negatives)
        self._host, layer = host, _largest_table(own.module)
        self._table_layer, table = layer, layer.weight if layer else torch.zeros(0, 1)
        # The table comes last.
        self._trained = [*(each for each in own.model.state.parameters if each is not table), table]
        sizes = [each.numel() for each in self._trained[:-1]]
        # These have a row for each worker.
        self._others = host.shared_zeros(sum(sizes), torch.float32)
        self._tables = host.shared_zeros(table.numel(), torch.float32).unflatten(1, tuple(table.shape))
        self._has_gradient = host.shared_zeros(len(self._trained), torch.bool)
        self._has_row = host.shared_zeros(len(table), torch.bool)
        # Two sets that take turns, so that one barrier is enough for a sum.
        self._numbers = list(host.shared_zeros(2, torch.float64).T)

        pieces = zip(self._others[host.rank].split(sizes), self._trained[:-1], strict=True)
        self._mine = [*(piece.view(each.shape) for piece, each in pieces), self._tables[host.rank]]
        self._arrived = [False] * len(self._trained)
        # Those that the last step used, or None for all.
        self._rows: torch.Tensor | None = None
        self._hooks = [
            parameter.register_post_accumulate_grad_hook(partial(self._take, number))
            for number, parameter in enumerate(self._trained)
            if parameter.requires_grad
        ]
        if layer:
            self._was_sparse, layer.sparse = layer.sparse, True

    def close(self) -> None:
        self._host.close()
        for hook in self._hooks:
            hook.remove()
        if self._table_layer:
            self._table_layer.sparse = self._was_sparse
        self.module.zero_grad()

    def clip(self, limit: float) -> float:
        others, table = self._others[self._host.rank], self._mine[-1]
        used = table if self._rows is None else table.index_select(0, self._rows)
        # In pieces, since one long sum in fp32 loses digits.
        pieces = [piece for each in (others, used.view(-1)) for piece in each.split(16 * _VALUES_AT_ONCE)]
        norm = torch.nn.utils.get_total_norm(pieces, foreach=True).item()
        if norm > limit:
            # As torch's clip_grad_norm_.
            for each in (others, used):
                each.mul_(limit / (norm + 1e-6))
            if self._rows is not None:
                table.index_copy_(0, self._rows, used)
        return norm

    def _sum(self, value: float) -> float:
        self._numbers.reverse()
        self._numbers[0][self._host.rank] = value
        self._wait()
        return self._numbers[0].sum().item()

    def _sum_gradients(self, batches: list[Batch], weight: float) -> float:
        self._clear()
        total = self._own.backward(batches, weight)[0] if batches else 0.0
        self._has_gradient[self._host.rank] = torch.tensor(self._arrived)
        for mine, has_arrived in zip(self._mine[:-1], self._arrived, strict=False):
            if not has_arrived:
                mine.zero_()
        self._wait()
        began = time.perf_counter()
        self._sum_all(self._others)
        self._sum_table()
        # A weight that no replica used gets no gradient, so that the optimizer leaves it alone.
        for number in self._has_gradient.any(0).nonzero()[:, 0].tolist():
            self._trained[number].grad = self._mine[number]
        self.waited_seconds += time.perf_counter() - began
        self._wait()
        return total

    def _clear(self) -> None:
        self._arrived = [False] * len(self._trained)
        self._has_row[self._host.rank] = False
        self._mine[-1][slice(None) if self._rows is None else self._rows] = 0

    def _take(self, number: int, parameter: Any) -> None:
        """Moves a gradient into shared memory as soon as it is ready, so that it is not held twice."""
        gradient, parameter.grad, mine = parameter.grad, None, self._mine[number]
        if mine is self._mine[-1]:
            # A table that is tied to the output has a gradient in every row.
            rows = used_rows(gradient) if gradient.is_sparse else slice(None)
            self._has_row[self._host.rank, rows] = True
            mine.add_(gradient)
        elif self._arrived[number]:
            mine.add_(gradient)
        else:
            mine.copy_(gradient.to_dense())
        self._arrived[number] = True

    def _sum_all(self, everyones: torch.Tensor) -> None:
        """Each worker sums its own part, for all."""
        start, stop = share(everyones.shape[1], self._host.rank, self._host.size)
        for part in everyones[:, start:stop].split(_VALUES_AT_ONCE, 1):
            total, *others = part.unbind()
            for other in others:
                total.add_(other)
            for other in others:
                other.copy_(total)
        self.sent_bytes += everyones[0].nbytes

    def _sum_table(self) -> None:
        rows = self._has_row.view(torch.uint8).amax(0).nonzero()[:, 0]
        self._rows = rows if 2 * len(rows) < self._has_row.shape[1] else None
        if self._rows is None:
            return self._sum_all(self._tables.flatten(1))
        own = rows.tensor_split(self._host.size)[self._host.rank]
        total = torch.stack([table.index_select(0, own) for table in self._tables]).sum(0)
        for table in self._tables:
            table.index_copy_(0, own, total)
        self.sent_bytes += len(rows) * self._tables[0, 0].nbytes

    def _wait(self) -> None:
        began = time.perf_counter()
        self._host.barrier()
        self.waited_seconds += time.perf_counter() - began


def _largest_table(model: torch.nn.Module) -> torch.nn.Embedding | None:
    tables = [
        each
        for each in model.modules()
        if isinstance(each, torch.nn.Embedding)
        and isinstance(each.weight, torch.nn.Parameter)
        and each.weight.requires_grad
        and not each.scale_grad_by_freq
    ]
    return max(tables, key=lambda each: each.weight.numel(), default=None)
