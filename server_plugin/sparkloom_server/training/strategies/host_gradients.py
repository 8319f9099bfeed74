"""The step of the AllReduce strategy for CPU workers on one host, which sum gradients in shared memory."""

from __future__ import annotations

import time
from functools import partial
from typing import Any

import torch

from sparkloom_server.models.batching import Batch
from sparkloom_server.store.tables import share
from sparkloom_server.training.gradients import Gradients
from sparkloom_server.training.strategies.host_group import HostGroup
from sparkloom_server.training.strategies.shared_gradients import AcrossReplicas

# Few enough that a sum is still in the CPU's cache when it is handed back.
_VALUES_AT_ONCE = 1 << 16


def suits_shared_memory(own: Gradients) -> bool:
    """A user's sparse layer must keep its sparse gradient, which its optimizer may demand."""
    sparse = any(getattr(each, "sparse", None) is True for each in own.module.modules())
    return own.model.device.type == "cpu" and not sparse


class HostGradients(AcrossReplicas):
    """A batch uses few rows of the vocabulary's table, so only those are written and summed."""

    leaves_hooks = False

    def __init__(self, own: Gradients, host: HostGroup, shares_negatives: bool) -> None:
        super().__init__(own, None, shares_negatives)
        self._own, self._host, self._trained = own, host, own.model.state.parameters
        self._table = table = _largest_table(self.module)
        sizes = [each.numel() for each in self._trained]
        # These have a row for each worker.
        self._gradients = host.shared_zeros(sum(sizes), torch.float32).split(sizes, 1)
        self._has_gradient = host.shared_zeros(len(sizes), torch.bool)
        self._has_row = host.shared_zeros(len(table.weight) if table else 0, torch.bool)
        # Two sets that take turns, so that one barrier is enough for a sum.
        self._numbers = list(host.shared_zeros(2, torch.float64).T)
        self._mine = [
            each[host.rank].view(parameter.shape)
            for each, parameter in zip(self._gradients, self._trained, strict=True)
        ]
        self._arrived: set[int] = set()
        self._hooks = [
            parameter.register_post_accumulate_grad_hook(partial(self._take, number))
            for number, parameter in enumerate(self._trained)
        ]
        if table:
            table.sparse = True

    def close(self) -> None:
        self._host.close()
        for hook in self._hooks:
            hook.remove()
        if self._table:
            self._table.sparse = False
        self.module.zero_grad()

    def _sum(self, value: float) -> float:
        self._numbers.reverse()
        self._numbers[0][self._host.rank] = value
        self._wait()
        return self._numbers[0].sum().item()

    def _sum_gradients(self, batches: list[Batch], weight: float) -> float:
        self._arrived.clear()
        self._has_row[self._host.rank] = False
        for parameter in self._trained:
            parameter.grad = None
        total = self._own.backward(batches, weight)[0] if batches else 0.0
        arrived = [number in self._arrived for number in range(len(self._trained))]
        self._has_gradient[self._host.rank] = torch.tensor(arrived)
        for mine, has_arrived in zip(self._mine, arrived, strict=True):
            if not has_arrived:
                mine.zero_()
        self._wait()
        began = time.perf_counter()
        # A weight that no replica used gets no gradient, so that the optimizer leaves it alone.
        for number in self._has_gradient.any(0).nonzero()[:, 0].tolist():
            parameter = self._trained[number]
            (self._sum_rows if self._is_table(parameter) else self._sum_all)(self._gradients[number])
            parameter.grad = self._mine[number]
        self.waited_seconds += time.perf_counter() - began
        self._wait()
        return total

    def _is_table(self, parameter: torch.Tensor) -> bool:
        return self._table is not None and parameter is self._table.weight

    def _take(self, number: int, parameter: Any) -> None:
        """Moves a gradient into shared memory as soon as it is ready, so that it is not held twice."""
        gradient, parameter.grad, mine = parameter.grad, None, self._mine[number]
        is_first = number not in self._arrived
        self._arrived.add(number)
        rows: Any = slice(None)
        if gradient.is_sparse:
            rows = gradient._indices()[0]
            (mine.zero_() if is_first else mine).add_(gradient)
        else:
            # So it is for a table that is tied to the output.
            mine.copy_(gradient) if is_first else mine.add_(gradient)
        if self._is_table(parameter):
            self._has_row[self._host.rank, rows] = True

    def _sum_all(self, everyones: torch.Tensor) -> None:
        """Each worker sums its own part, for all."""
        start, stop = share(everyones.shape[1], self._host.rank, self._host.size)
        for part in everyones[:, start:stop].split(_VALUES_AT_ONCE, 1):
            total, *others = part.unbind()
            for other in others:
                total.add_(other)
            part[1:] = total
        self.sent_bytes += everyones[0].nbytes

    def _sum_rows(self, everyones: torch.Tensor) -> None:
        rows = self._has_row.any(0).nonzero()[:, 0]
        if 2 * len(rows) > self._has_row.shape[1]:
            return self._sum_all(everyones)
        tables = everyones.unflatten(1, (self._has_row.shape[1], -1))
        own = rows.tensor_split(self._host.size)[self._host.rank]
        total = torch.stack([table.index_select(0, own) for table in tables]).sum(0)
        for table in tables:
            table.index_copy_(0, own, total)
        self.sent_bytes += len(rows) * tables[0, 0].nbytes

    def _wait(self) -> None:
        began = time.perf_counter()
        self._host.barrier()
        self.waited_seconds += time.perf_counter() - began


def _largest_table(model: torch.nn.Module) -> torch.nn.Embedding | None:
    tables = [
        each
        for each in model.modules()
        if isinstance(each, torch.nn.Embedding) and each.weight.requires_grad and not each.scale_grad_by_freq
    ]
    return max(tables, key=lambda each: each.weight.numel(), default=None)
