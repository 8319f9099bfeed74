"""How much memory the Python workers of an executor have between them."""

from __future__ import annotations

import math
import os
from contextlib import suppress
from dataclasses import dataclass

import psutil

from sparkloom_server.executor.channel import Channel
from sparkloom_server.executor.device import claim_device, executor_process, has_instructions_for
from sparkloom_server.executor.gpus import visible_gpus
from sparkloom_server.executor.memory import control_group_file, oom_kill_counter


@dataclass(frozen=True)
class Capacity:
    # A GPU's memory, or else the host's or the container's, less what the JVM holds.
    memory_bytes: int
    on_gpu: bool = False
    cores: int = 1
    has_bf16: bool = True
    # Of the executor.
    gpus: int = 1


def measure_capacity(_: Channel | None = None) -> Capacity:
    import torch

    device, cores = claim_device(), os.cpu_count() or 1
    has_bf16 = has_instructions_for(device, torch.bfloat16)
    if device.type == "cuda":
        total = torch.cuda.get_device_properties(device).total_memory
        return Capacity(total, True, cores, has_bf16, max(1, len(visible_gpus())))
    jvm = 0
    with suppress(psutil.Error):
        jvm = executor.memory_info().rss if (executor := executor_process()) else 0
    return Capacity(max(0, host_memory() - jvm), False, cores, has_bf16)


def host_cores() -> int:
    """Those that this process may run on, or the container's CPU limit if that is less."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if file := control_group_file("cpu.cfs_quota_us", "cpu.max"):
        # Without a limit, version 1 says -1 and version 2 "max".
        with suppress(OSError, ValueError):
            quota, *rest = map(int, file.read_text().split())
            period = rest[0] if rest else int(file.with_name("cpu.cfs_period_us").read_text())
            return min(cores, math.ceil(quota / period)) if quota > 0 else cores
    return cores


def host_memory() -> int:
    """Or the container's, if that is less."""
    return min(psutil.virtual_memory().total, *_container_limits())


def _container_limits() -> list[int]:
    """Those of this process's control group, of version 1 or 2. A group without one says "max"."""
    limits = [1 << 62]
    if counter := oom_kill_counter():
        for name in ("memory.max", "memory.limit_in_bytes"):
            with suppress(OSError, ValueError):
                limits.append(int(counter.with_name(name).read_text()))
    return limits
