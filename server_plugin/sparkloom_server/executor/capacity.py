"""What an executor has: memory, cores, GPUs, and packages, which are found without importing them."""

from __future__ import annotations

import importlib.metadata
import math
import os
import socket
from contextlib import suppress
from dataclasses import dataclass

import psutil

from sparkloom_server.executor.channel import Channel
from sparkloom_server.executor.device import claim_device, executor_process, has_instructions_for
from sparkloom_server.executor.gpus import visible_gpus
from sparkloom_server.executor.memory import control_group_file, oom_kill_counter

PACKAGES = ("torch", "transformers", "safetensors", "peft", "pillow", "pyarrow")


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
    limits = [psutil.virtual_memory().total]
    if counter := oom_kill_counter():
        for name in ("memory.max", "memory.limit_in_bytes"):
            # In a control group of version 2, no limit is "max".
            with suppress(OSError, ValueError):
                limits.append(int(counter.with_name(name).read_text()))
    return min(limits)


@dataclass(frozen=True)
class Host:
    name: str
    versions: dict[str, str]
    gpus: int
    uses_gpu: bool


def versions() -> dict[str, str]:
    """Empty for a package that is missing."""
    return {name: _version(name) for name in PACKAGES}


def report(_: Channel) -> Host:
    gpus = len(visible_gpus())
    return Host(socket.gethostname(), versions(), gpus, gpus > 0 and claim_device().type == "cuda")


def _version(name: str) -> str:
    try:
        # A GPU's build on an executor matches the CPU's on the driver.
        return importlib.metadata.version(name).partition("+")[0]
    except importlib.metadata.PackageNotFoundError:
        return ""
