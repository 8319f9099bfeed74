"""A job's model with its weights in files rather than in memory."""

from __future__ import annotations

from typing import Any

import torch

from sparkloom_server.models.arithmetic import HALVES
from sparkloom_server.models.paging import Paging
from sparkloom_server.store.store import Store
from sparkloom_server.tasks.base import TrainableTask
from sparkloom_server.training.adaptation import AdaptedModel
from sparkloom_server.training.checkpoints import get_replica_state, restore_weights
from sparkloom_server.training.run import Checkpoint
from sparkloom_server.training.state.base import saved_buffers, trained_parameters
from sparkloom_server.training.state.sharded import RowsState


class PagedModel(AdaptedModel):
    """Use its module under `Paging`."""

    def __init__(self, task: TrainableTask[Any], seed: int, dtype: torch.dtype | None = None) -> None:
        super().__init__(task, seed, torch.device("cpu"), dtype or task.stored_type, paged=True)

    def restore(self, store: Store, checkpoint: Checkpoint, shards: int) -> None:
        """All that `save` writes is then in fp32. Only an adapter's base keeps its type."""
        written = trained_parameters(self.module) if self.has_adapter else self.module.parameters()
        with Paging(spill=True):
            for tensor in (*written, *saved_buffers(self.module).values()):
                dtype = torch.float32 if tensor.dtype in HALVES else tensor.dtype
                tensor.data = tensor.data.to(dtype, copy=True, memory_format=torch.contiguous_format)
        for module in () if self.has_adapter else self.module.modules():
            # A part of a model has a config of its own, which from_pretrained may go by.
            if hasattr(getattr(module, "config", None), "sub_configs"):
                module.config.dtype = torch.float32
        with Paging():
            # Last comes the first shard, whose buffers are the ones that are published.
            for shard in reversed(range(shards)):
                restore_weights(store, checkpoint, RowsState(self.module, shard, shards))
        for name, counter in (get_replica_state(store, checkpoint, 0) or {}).get("counters", {}).items():
            self.module.get_buffer(name).copy_(counter)
