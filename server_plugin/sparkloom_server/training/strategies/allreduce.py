"""Li et al. 2020, "PyTorch Distributed: Experiences on Accelerating Data Parallel Training"."""

from __future__ import annotations

import torch.distributed as dist

from sparkloom_protos.v1 import training_pb2
from sparkloom_protos.v1.training_pb2 import TrainingOptions
from sparkloom_server.store.tables import TableReader
from sparkloom_server.training.gradients import Gradients, ShardGradients
from sparkloom_server.training.state.base import Slice
from sparkloom_server.training.strategies.base import Strategy
from sparkloom_server.training.strategies.host_gradients import HostGradients
from sparkloom_server.training.strategies.host_group import join_host_group
from sparkloom_server.training.strategies.shared_gradients import SharedGradients, SharedShardGradients

# Its rounds only serve to report progress, and perhaps to save a checkpoint.
_ROUND_STEPS = 100


class AllReduce(Strategy[training_pb2.AllReduce]):
    """Gradients are averaged at every step, so replicas never part and a round averages only buffers."""

    needs_gang = True
    kept_copies = 0
    interleaves_batches = True

    def round_periods(self, settings: TrainingOptions, steps_per_epoch: int) -> list[int]:
        return [steps_per_epoch, _ROUND_STEPS, *filter(None, (settings.eval_steps, settings.save_steps))]

    def averagings(self, steps: int, steps_per_epoch: int) -> int:
        return steps

    def gradients(
        self,
        own: Gradients,
        examples: TableReader,
        group: dist.ProcessGroup | None,
        *,
        shares_negatives: bool,
    ) -> Gradients:
        if isinstance(own, ShardGradients):
            return SharedShardGradients(own, group, shares_negatives)
        # A user's optimizer may demand sparse gradients, or write into them.
        if host := join_host_group(own.model.device.type == "cpu" and not own.for_users_optimizer):
            return HostGradients(own, host, shares_negatives)
        return SharedGradients(own, examples, shares_negatives)

    def averages(self, part: Slice) -> bool:
        return part.is_buffer
