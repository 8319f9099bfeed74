"""Making torch use just what Spark gave the task."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from pyspark import TaskContext

if TYPE_CHECKING:
    import torch


def claim_device() -> torch.device:
    """Sets the thread count to the task's cores, and returns its GPU, or else the CPU."""
    import torch
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    context = TaskContext.get()
    cores = max(1, int(context.cpus())) if context else torch.get_num_threads()
    torch.set_num_threads(cores)
    os.environ["RAYON_NUM_THREADS"] = str(cores)
    os.environ["TOKENIZERS_PARALLELISM"] = str(cores > 1).lower()
    gpus = context.resources().get("gpu") if context else None
    if not gpus or not torch.cuda.is_available():
        return torch.device("cpu")
    device = torch.device("cuda", gpu_index(gpus.addresses[0], os.environ.get("CUDA_VISIBLE_DEVICES")))
    torch.cuda.set_device(device)
    return device


def gpu_index(address: str, visible: str | None) -> int:
    """Spark names a GPU as the host does, while CUDA numbers the visible ones from 0."""
    listed = [name.strip() for name in (visible or "").split(",")]
    return listed.index(address) if address in listed else int(address)
