"""The files of a checkpoint, which both exchanges read and write."""

from __future__ import annotations

import io
from typing import Any

import safetensors.torch
import torch
from torch.utils.serialization import config as serialization

from sparkloom_server.store.store import Store, StoredFile
from sparkloom_server.training.replica import Replica
from sparkloom_server.training.run import Checkpoint
from sparkloom_server.training.strategies.base import OuterState
from sparkloom_server.training.trainee import Trainee

CHECKPOINTS = "checkpoints"


def put_tensors(store: Store, folder: str, tensors: dict[str, torch.Tensor]) -> StoredFile:
    return store.put(folder, safetensors.torch.save(tensors), ".safetensors")


def get_tensors(store: Store, file: StoredFile) -> dict[str, torch.Tensor]:
    return safetensors.torch.load(store.get(file))


class CheckpointShare:
    """The files that one task adds to a checkpoint. They count once the coordinator has committed them."""

    def __init__(self, store: Store, job_folder: str, step: int) -> None:
        self.files = Checkpoint(step)
        self._store = store
        self._folder = f"{job_folder}/{CHECKPOINTS}/{step}"

    def put_slice(self, number: int, weights: torch.Tensor, outer: OuterState) -> None:
        self.files.weights[number] = put_tensors(self._store, self._folder, {"weights": weights})
        if outer:
            self.files.outer[number] = put_tensors(self._store, self._folder, outer)

    def put_replica(self, index: int, state: dict[str, Any]) -> None:
        # An optimizer's state nests, and may hold plain values, which safetensors cannot.
        buffer = io.BytesIO()
        with serialization.patch({"save.compute_crc32": False}):  # type: ignore[attr-defined]
            torch.save(state, buffer)
        self.files.replicas[index] = self._store.put(self._folder, buffer.getbuffer(), ".pt")


def get_weights(store: Store, checkpoint: Checkpoint, number: int) -> torch.Tensor:
    return get_tensors(store, checkpoint.weights[number])["weights"]


def get_outer(store: Store, checkpoint: Checkpoint, number: int, device: torch.device) -> OuterState:
    state = get_tensors(store, checkpoint.outer[number]) if number in checkpoint.outer else {}
    return {name: tensor.to(device) for name, tensor in state.items()}


def restore_model(
    store: Store, checkpoint: Checkpoint, trainee: Trainee, index: int = 0
) -> dict[str, Any] | None:
    """Loads the averaged weights and one replica's integer buffers. Returns that replica's state."""
    for number, part in enumerate(trainee.weights.slices):
        part.of(trainee.weights.vector).copy_(get_weights(store, checkpoint, number))
    file = checkpoint.replicas.get(index)
    state = torch.load(io.BytesIO(store.get(file)), "cpu", weights_only=True) if file else None
    for name, counter in trainee.weights.counters().items():
        counter.copy_((state["counters"] if state else trainee.first_counters)[name])
    return state


def restore_replica(store: Store, checkpoint: Checkpoint, replica: Replica) -> None:
    state = restore_model(store, checkpoint, replica.trainee, replica.index)
    if state is not None:
        replica.load_state(state)
