"""The one local training loop."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
import torch.distributed as dist

from sparkloom_server.models.arithmetic import Tf32, fast_kernels
from sparkloom_server.models.precision import Precision
from sparkloom_server.store.store import Store
from sparkloom_server.training.adaptation import seed_torch
from sparkloom_server.training.data.sampler import BatchSampler
from sparkloom_server.training.dropout import FastDropout, takes_fast_dropout
from sparkloom_server.training.gradients import Gradients, ShardGradients
from sparkloom_server.training.micro_batches import by_length, micro_batches, rows_are_independent
from sparkloom_server.training.model import TrainingModel
from sparkloom_server.training.objectives import BORROWED, ENOUGH_EXAMPLES
from sparkloom_server.training.optimizers import make_optimizer
from sparkloom_server.training.run import Run, Work
from sparkloom_server.training.state.base import Slice
from sparkloom_server.training.state.compression import Packed, pack
from sparkloom_server.training.strategies import strategy_for

# The share of the displayed loss that comes from the latest step.
_SMOOTHING = 0.1


class Replica:
    def __init__(
        self,
        run: Run,
        store: Store,
        model: TrainingModel,
        index: int,
        peers: int = 0,
        group: dist.ProcessGroup | None = None,
    ) -> None:
        """`peers` counts the other replicas that step at the same time, in `group` or the default group."""
        self.model = model
        self.index = index
        self.examples = run.open_examples(store, index)
        self._run = run
        self._strategy = strategy_for(run.settings.strategy)
        self.sampler = BatchSampler(self.examples, run.settings, index, interleaved=run.interleaved)
        state = model.state
        self._users_optimizer = model.task.make_optimizer(model.module)
        self._optimizer = self._users_optimizer or make_optimizer(run.settings.optimizer, state.parameters)
        bf16 = model.precision.mixed
        self._type = torch.bfloat16 if bf16 else torch.float32
        uses_tf32 = model.device.type == "cuda" and run.settings.precision == Precision.AUTO and not bf16
        self._tensor_cores = Tf32(model.module).allowed if uses_tf32 else nullcontext
        self._pass_tokens = run.settings.micro_batch_tokens if rows_are_independent(model) else 0
        on_cpu = model.device.type == "cpu"
        self._dropout = FastDropout if on_cpu and takes_fast_dropout(model.module) else nullcontext
        # A GPU gains more from a full batch, and a user's hook may count on getting one.
        plain = on_cpu and not hasattr(model.task, "unhooked")
        self._avoids_padding = plain and state.shards == 1 and rows_are_independent(model)
        own = (ShardGradients if state.shards > 1 else Gradients)(model)
        own.for_users_optimizer = self._users_optimizer is not None
        shares = run.shares_negatives
        self.gradients = (
            self._strategy.gradients(own, self.examples, group, shares_negatives=shares) if peers else own
        )
        borrows = shares and run.interleaved and not self._strategy.needs_gang
        self._borrowed = max(0, ENOUGH_EXAMPLES - run.settings.batch_size) if borrows else 0
        self._base_lrs = [group["lr"] for group in self._optimizer.param_groups]
        self._residual = None
        if self._strategy.compresses:
            self._residual = torch.zeros(state.slices[-1].stop, device=model.device)
        self._shown_loss: float | None = None

    def train(self, start: int, end: int, report: Callable[[int, float | None], None]) -> Work:
        """Takes the steps from `start` up to `end`, or until the loss is no longer finite."""
        work, began = Work(), time.perf_counter()
        self.gradients.waited_seconds, self.gradients.sent_bytes = 0.0, 0
        self.model.module.train()
        for step in range(start, end):
            if not self._step(step, work):
                work.diverged_at = step + 1
                work.diverged_untrained = not any(map(self._run.schedule.lr_factor, range(step)))
                break
            report(step + 1, self._shown_loss)
        self._optimizer.zero_grad()
        self.model.state.collect_moved()
        work.compute_seconds = time.perf_counter() - began - self.gradients.waited_seconds
        work.bytes_exchanged = self.gradients.sent_bytes
        return work

    def packed_change(self, part: Slice, before: torch.Tensor) -> Packed:
        """How far a slice has moved from `before`, in the form that the strategy exchanges."""
        residual = None if self._residual is None else part.of(self._residual)
        return pack(self.model.state.values(part) - before, self._strategy.compression(part), residual)

    def state(self, *, resumable: bool) -> dict[str, Any]:
        """What only this replica holds. The tensors are live: copy them before training goes on."""
        state: dict[str, Any] = {"counters": self.model.state.counters()}
        if resumable:
            state |= {"optimizer": self._optimizer.state_dict(), "residual": self._residual}
        return state

    def load_state(self, state: dict[str, Any]) -> None:
        saved = state["optimizer"]
        if self._users_optimizer is None:
            # The settings decide the betas, which change when a job falls back from a gang to waves.
            saved = {**saved, "param_groups": self._optimizer.state_dict()["param_groups"]}
        self._optimizer.load_state_dict(saved)
        if self._residual is not None:
            self._residual.copy_(state["residual"])

    def _step(self, step: int, work: Work) -> bool:
        settings, schedule, task = self._run.settings, self._run.schedule, self.model.task
        seed_torch(self.model.device, settings.seed, 1 + self.index, step)
        for group, base_lr in zip(self._optimizer.param_groups, self._base_lrs, strict=True):
            group["lr"] = base_lr * schedule.lr_factor(step)
        work.learning_rate = float(self._optimizer.param_groups[0]["lr"])

        tables = self.sampler.batches(*divmod(step, schedule.steps_per_epoch))
        if self._avoids_padding:
            tables = [part for table in tables for part in by_length(table, self.model)]
        batches = [task.collate(table, training=True) for table in tables]
        if self._borrowed:
            others = self.sampler.others(*divmod(step, schedule.steps_per_epoch), self._borrowed)
            batches = [
                {**batch, BORROWED: task.collate(table, training=True)} if len(table) else batch
                for batch, table in zip(batches, others, strict=True)
            ]
        weight = float(sum(self.model.objective.weight(batch) for batch in batches))
        self._optimizer.zero_grad()
        if tokens := self._pass_tokens:
            shards = self.model.state.shards
            batches = [part for batch in batches for part in micro_batches(batch, tokens, shards)]
        with fast_kernels(self.model.device, self._type), self._tensor_cores(), self._dropout():
            loss, has_gradient = self.gradients.backward(batches, weight)
        if not has_gradient:
            return True
        limit = settings.max_grad_norm
        if self.gradients.diverged(loss, self.gradients.clip(limit) if limit else 0.0):
            return False
        self._optimizer.step()

        work.weight += weight
        work.loss_sum += loss
        work.examples += sum(len(table) for table in tables)
        if weight:
            previous = loss / weight if self._shown_loss is None else self._shown_loss
            self._shown_loss = previous + _SMOOTHING * (loss / weight - previous)
        return True
