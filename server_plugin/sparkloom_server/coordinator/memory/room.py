"""What the executors have for each task of a job."""

from __future__ import annotations

import math
import time
from contextlib import suppress
from dataclasses import dataclass

from sparkloom_protos.errors import SparkloomError
from sparkloom_server.config import Config
from sparkloom_server.coordinator.memory.estimate import Estimate
from sparkloom_server.coordinator.spark.cluster import Cluster
from sparkloom_server.coordinator.spark.stages import Interrupted, StageLauncher
from sparkloom_server.coordinator.tenancy.namespace import Namespace
from sparkloom_server.executor.capacity import Capacity, measure_capacity
from sparkloom_server.store.progress import doing

# Python with torch and transformers, or what CUDA itself takes of a GPU.
_IDLE_WORKER_BYTES = 600 << 20
_PATIENCE_SECONDS = 30
_VALID_SECONDS = 600


@dataclass(frozen=True)
class Room:
    config: Config
    cluster: Cluster
    # None if no executor has said.
    capacity: Capacity | None

    def for_task(self, estimate: Estimate, tasks: int) -> int | None:
        """In bytes, if the job's tasks are spread evenly and have their executors to themselves."""
        capacity, properties = self.capacity, self.cluster.properties
        if self.config.worker_memory_gb:
            return int(self.config.worker_memory_gb * 1e9)
        if capacity is None:
            return None
        if capacity.on_gpu:
            share = min(1.0, float(properties.get("spark.task.resource.gpu.amount") or 1))
            if self.cluster.in_one_process:
                share = 1 / math.ceil(max(1, min(tasks, self.cluster.slots)) / capacity.gpus)
            return max(0, int(capacity.memory_bytes * max(share, 1 / tasks)) - _IDLE_WORKER_BYTES)
        slots = max(1, self.cluster.slots)
        cores = int(properties.get("spark.executor.cores") or capacity.cores)
        together = max(1, cores // math.ceil(float(properties.get("spark.task.cpus") or 1)))
        executors = 1 if self.cluster.in_one_process else math.ceil(slots / together)
        neighbours, shared = math.ceil(min(tasks, slots) / executors), estimate.shared_bytes
        return max(0, (capacity.memory_bytes - shared) // neighbours + shared - _IDLE_WORKER_BYTES)


class Surveyor:
    """Asks an executor, now and then."""

    def __init__(self, config: Config, cluster: Cluster, launcher: StageLauncher) -> None:
        self._config = config
        self._cluster = cluster
        self._launcher = launcher
        self._capacity: Capacity | None = None
        self._asked_at = -math.inf

    def room(self, namespace: Namespace, *, ask: bool) -> Room:
        if ask and not self._config.worker_memory_gb and time.monotonic() - self._asked_at > _VALID_SECONDS:
            # A busy cluster is no reason to refuse a job. Its first stage will ask again.
            with (
                suppress(Interrupted, SparkloomError),
                doing("asking an executor for its memory"),
                self._launcher.errand(namespace, _PATIENCE_SECONDS) as stages,
            ):
                [self._capacity] = stages.run([measure_capacity], Capacity, packages=("torch",))
                self._asked_at = time.monotonic()
        return Room(self._config, self._cluster, self._capacity)
