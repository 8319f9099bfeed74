"""The files of a checkpoint, which both exchanges read and write."""

from __future__ import annotations

import io
import os
import tempfile
import weakref
from collections.abc import Iterator
from typing import IO, Any

import safetensors.torch
import torch
from torch.utils.serialization import config as serialization

from sparkloom_protos.rules import CHUNK_BYTES
from sparkloom_server.executor.environment import scratch_folder
from sparkloom_server.store.store import Store
from sparkloom_server.training.model import TrainingModel
from sparkloom_server.training.replica import Replica
from sparkloom_server.training.run import Checkpoint
from sparkloom_server.training.state.base import ModelState
from sparkloom_server.training.strategies.base import OuterState

CHECKPOINTS = "checkpoints"
# Above this, state is streamed to and from the store rather than copied in memory.
_LARGE_BYTES = 512 << 20


def is_large(values: int) -> bool:
    """Whether a checkpoint of that many trained values is, with Adam's two moments for each."""
    return 12 * values > _LARGE_BYTES


class SpilledState:
    """A replica's state in a file without a name, which goes with this object or with the process."""

    def __init__(self, state: dict[str, Any]) -> None:
        self._file = tempfile.TemporaryFile(dir=scratch_folder())  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        _save_state(state, self._file)
        self._file.flush()

    def load(self) -> dict[str, Any]:
        self._file.seek(0)
        return torch.load(self._file, "cpu", weights_only=True)

    def chunks(self) -> Iterator[bytes]:
        """Safe beside a `load` in another thread."""
        offset = 0
        while chunk := os.pread(self._file.fileno(), CHUNK_BYTES, offset):
            offset += len(chunk)
            yield chunk


ReplicaState = dict[str, Any] | SpilledState


def _save_state(state: dict[str, Any], target: IO[bytes]) -> None:
    # An optimizer's state nests, and may hold plain values, which safetensors cannot.
    with serialization.patch({"save.compute_crc32": False}):  # type: ignore[attr-defined]
        torch.save(state, target)


class CheckpointShare:
    """The files that one task adds to a checkpoint. They count once the coordinator has committed them."""

    def __init__(self, store: Store, job_folder: str, step: int) -> None:
        self.files = Checkpoint(step)
        self._store = store
        self._folder = f"{job_folder}/{CHECKPOINTS}/{step}"

    def put_slice(self, number: int, weights: torch.Tensor, outer: OuterState) -> None:
        for files, tensors in ((self.files.weights, {"weights": weights}), (self.files.outer, outer)):
            if tensors:
                files[number] = self._store.put(self._folder, safetensors.torch.save(tensors), ".safetensors")

    def put_replica(self, index: int, state: ReplicaState) -> None:
        if isinstance(state, SpilledState):
            self.files.replicas[index] = self._store.put(self._folder, state.chunks(), ".pt")
        else:
            _save_state(state, buffer := io.BytesIO())
            self.files.replicas[index] = self._store.put(self._folder, buffer.getbuffer(), ".pt")


def get_weights(store: Store, checkpoint: Checkpoint, number: int) -> torch.Tensor:
    return safetensors.torch.load(store.get(checkpoint.weights[number]))["weights"]


def get_outer(store: Store, checkpoint: Checkpoint, number: int, device: torch.device) -> OuterState:
    state = safetensors.torch.load(store.get(checkpoint.outer[number])) if number in checkpoint.outer else {}
    return {name: tensor.to(device) for name, tensor in state.items()}


def get_replica_state(store: Store, checkpoint: Checkpoint, index: int) -> dict[str, Any] | None:
    """None at step 0."""
    if (file := checkpoint.replicas.get(index)) is None:
        return None
    if file.size <= _LARGE_BYTES // 2:
        return torch.load(io.BytesIO(store.get(file)), "cpu", weights_only=True)
    with tempfile.NamedTemporaryFile(dir=scratch_folder()) as copy:
        copy.writelines(store.stream(file))
        copy.flush()
        return torch.load(copy.name, "cpu", weights_only=True, mmap=True)


def restore_weights(store: Store, checkpoint: Checkpoint, state: ModelState) -> None:
    """A sharded job stores none at step 0. Its model is always new, and has them from the seed."""
    for number, part in enumerate(state.slices if checkpoint.weights else ()):
        state.put(part, get_weights(store, checkpoint, state.file_number(number)))


def restore_model(store: Store, checkpoint: Checkpoint, model: TrainingModel) -> None:
    """The averaged weights, with the first replica's integer buffers."""
    restore_weights(store, checkpoint, model.state)
    _load_counters(model, get_replica_state(store, checkpoint, 0))


def restore_replica(store: Store, checkpoint: Checkpoint, replica: Replica) -> None:
    state = replica.model.state
    restore_weights(store, checkpoint, state)
    load_replica(replica, get_replica_state(store, checkpoint, state.file_number(replica.index)))


def load_replica(replica: Replica, state: dict[str, Any] | None) -> None:
    _load_counters(replica.model, state)
    if state is not None:
        replica.load_state(state)


def _load_counters(model: TrainingModel, state: dict[str, Any] | None) -> None:
    for name, counter in model.state.counters().items():
        counter.copy_((state["counters"] if state else model.first_counters)[name])
