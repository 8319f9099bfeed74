"""What every strategy provides."""

from __future__ import annotations

import math
from typing import ClassVar, Generic, TypeVar

import torch
import torch.distributed as dist
from google.protobuf.message import Message

from sparkloom_protos.v1.training_pb2 import TrainingOptions
from sparkloom_server.store.tables import TableReader
from sparkloom_server.training.gradients import Gradients
from sparkloom_server.training.state.base import Slice

Spec = TypeVar("Spec", bound=Message)

# An outer optimizer's memory for one slice. Empty before the first round.
OuterState = dict[str, torch.Tensor]


class Strategy(Generic[Spec]):
    """The arithmetic of a round: an outer optimizer on the weighted mean of the replicas' changes.

    It works value by value, so each slice can be updated in a different process.
    """

    # Whether all workers must run at the same time.
    needs_gang: ClassVar[bool] = False
    # Whether replicas split one process's batches between them, rather than each taking a range of rows.
    interleaves_batches: ClassVar[bool] = False

    # How many copies of the trained weights a worker keeps for it: at a round's start, and as outer state.
    kept_copies: ClassVar[int] = 1

    def __init__(self, spec: Spec) -> None:
        self.spec = spec
        self.name = spec.DESCRIPTOR.name
        self.sync_every: int = getattr(spec, "sync_every", 0)
        self._compression: str = getattr(spec, "compression", "") or "none"

    @property
    def has_sync_every(self) -> bool:
        return hasattr(self.spec, "sync_every") and self.spec.HasField("sync_every")

    @property
    def compresses(self) -> bool:
        return self._compression != "none"

    @property
    def copies(self) -> int:
        """With that of what compression has left over."""
        return self.kept_copies + self.compresses

    def compression(self, part: Slice) -> str:
        return "none" if part.is_buffer else self._compression

    def round_periods(self, settings: TrainingOptions, steps_per_epoch: int) -> list[int]:
        """A round ends at each multiple of any of these numbers of steps."""
        return [self.sync_every or steps_per_epoch]

    def averagings(self, steps: int, steps_per_epoch: int) -> int:
        """How often the replicas are brought together in a job of that many steps."""
        return math.ceil(steps / (self.sync_every or steps_per_epoch))

    def gradients(
        self,
        own: Gradients,
        examples: TableReader,
        group: dist.ProcessGroup | None,
        *,
        shares_negatives: bool,
    ) -> Gradients:
        """What a replica in a gang steps along."""
        return own

    def averages(self, part: Slice) -> bool:
        """Whether the replicas can differ in this slice at the end of a round."""
        return True

    def update(
        self, part: Slice, weights: torch.Tensor, mean_change: torch.Tensor, state: OuterState
    ) -> None:
        """Moves a slice's `weights` and `state`, in place."""
        weights.add_(mean_change if part.is_buffer else self.outer_step(mean_change, state))

    def outer_step(self, mean_change: torch.Tensor, state: OuterState) -> torch.Tensor:
        """What to add to the weights."""
        return mean_change
