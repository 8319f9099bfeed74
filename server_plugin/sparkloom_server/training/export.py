"""Writing a trained model's folder to the store, in the narrowest type that keeps what it has learned."""

from __future__ import annotations

import json
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from sparkloom_protos.v1.user_code_pb2 import Hooks
from sparkloom_server.executor.allocator import collecting_later, freeing_at_once, release_dropped_models
from sparkloom_server.executor.capacity import measure_capacity
from sparkloom_server.executor.channel import Channel
from sparkloom_server.executor.device import claim_device
from sparkloom_server.executor.environment import scratch_folder
from sparkloom_server.inference.conversion import load_and_save
from sparkloom_server.models.arithmetic import HALVES
from sparkloom_server.models.model_folder import MERGING_FILE, ModelFolder
from sparkloom_server.models.precision import Loading, Precision
from sparkloom_server.models.products import speed_up_products
from sparkloom_server.store.folders import put_folder
from sparkloom_server.store.store import Files, Store
from sparkloom_server.store.tables import TableReader
from sparkloom_server.tasks.base import TrainableTask, trainable
from sparkloom_server.tasks.opening import open_task, with_user_code
from sparkloom_server.training.adaptation import AdaptedModel, merge_in_fp32
from sparkloom_server.training.checkpoints import restore_model
from sparkloom_server.training.fidelity import Behaviour, Learning, Sample
from sparkloom_server.training.model_cache import drop_kept_model, take_model
from sparkloom_server.training.paged_model import PagedModel
from sparkloom_server.training.preparation import Widening
from sparkloom_server.training.rounds import divergence
from sparkloom_server.training.run import Checkpoint, Run

_TRAINING_EXAMPLES = 2
# The loss of fewer is too noisy to go by, unless there are no more.
_FEWEST_HELD_OUT, _MOST_HELD_OUT = 8, 64
# Bytes of weights times tokens, for each pass over those: some seconds on one core.
_MOST_WORK = 6e11
_TOKENS_WITHOUT_LENGTHS = 256


@dataclass(frozen=True)
class Written:
    files: Files
    # Whether the job's validation computed what a prediction will.
    as_validated: bool
    # Sentences for the user, if the model or its merged weights are wider than its base.
    why_wider: str = ""


def write_model(
    run: Run,
    checkpoint: Checkpoint,
    base_model: str,
    target: str,
    channel: Channel,
    widening: Widening | None = None,
) -> Written:
    """Raises unless the saved files, opened as for inference, keep what the trained model has learned."""
    # Paging and giving memory back would take most of the time, and are of no use to a small model.
    in_memory = widening is not None and run.shards == 1 and widening.is_ample(measure_capacity())
    with (
        collecting_later() if in_memory else freeing_at_once(),
        tempfile.TemporaryDirectory(prefix="sparkloom-model-", dir=scratch_folder()) as scratch,
    ):
        export = _Export(run, channel.store, Path(scratch), in_memory=in_memory)
        learning = export.save(checkpoint, base_model)
        dtype, why_wider = export.settle_type(learning)
        files = put_folder(channel.store, export.folder, target)
    as_validated = not export.precision.mixed and dtype == torch.float32
    return Written({**run.model_spec.files, **files} if export.is_adapter else files, as_validated, why_wider)


class _Export:
    def __init__(self, run: Run, store: Store, scratch: Path, *, in_memory: bool) -> None:
        self._run, self._store, self._scratch, self._in_memory = run, store, scratch, in_memory
        # Without hooks, which shape training alone.
        self._spec = replace(run.model_spec, hooks=Hooks())
        self._base_type = self._base_task().stored_type
        self.precision = Precision.for_training(run.settings.precision, self._base_type in HALVES)
        # Loaded in this type again, a model draws the same values for what is new and frozen.
        self._type_in_training = self.precision.type_to_train(self._base_type)
        self.is_adapter = run.model_spec.options.HasField("lora")
        self.folder = scratch / "trained"
        self._paged = not in_memory and (self.precision.mixed or run.shards > 1)
        # Those of the saved files, which every folder that is opened has alike.
        self._stored_tokenizer: dict[str, Any] = {}
        # Whether the saved files have given the trained model's outputs in fp32.
        self._is_checked = False
        device = claim_device()
        self._device = torch.device("cpu") if self._paged else device
        self._sample = _sample(run, store, may_round=self._base_type in HALVES)

    def save(self, checkpoint: Checkpoint, base_model: str) -> Learning:
        """Writes the trained values as they are, in fp32."""
        model = self._restored(checkpoint)
        trained = self._as_trained(model)
        # The last step may leave weights that are finite, yet so large that every output is NaN.
        if not trained.is_finite:
            raise divergence(checkpoint.step)
        untrained = None
        # Only rounding is sure to need it, and this spares a load.
        if self._base_type in HALVES and self._in_memory and (as_at_start := model.without_adapter()):
            with as_at_start:
                untrained = self._as_trained(model)
        self.folder.mkdir()
        model.save(self.folder, base_model)
        return Learning(trained, lambda: untrained or self._as_untrained(self._type_in_training))

    def settle_type(self, learning: Learning) -> tuple[torch.dtype, str]:
        """The type that the model predicts in, and why anything is wider than its base."""
        dtype, why_wider = torch.float32, ""
        if self._base_type in HALVES:
            dtype, why_wider = (self._narrow_adapter if self.is_adapter else self._narrow_weights)(learning)
        if dtype == torch.float32 and not self._is_checked:
            stored = self._as_stored(self.folder, dtype)
            if self._type_in_training != dtype and learning.lost_by(stored):
                # Loaded in 16 bits, a model also rounds constants that no file holds, as Gemma does a scale.
                learning = learning.starting_from(self._as_untrained(dtype))
            learning.require_kept_by(stored, lambda: self._as_stored(self.folder, dtype))
        if self.is_adapter:
            config = json.loads((file := self.folder / "config.json").read_bytes())
            file.write_text(json.dumps({**config, "dtype": str(dtype).removeprefix("torch.")}, indent=2))
        return dtype, why_wider

    def _restored(self, checkpoint: Checkpoint) -> AdaptedModel:
        """The model that was trained, if that is just what is published. Else one whose base is as stored."""
        if not self._paged and (self.is_adapter or not self.precision.mixed):
            model = take_model(self._run, self._store, self._device)
            if not model.rounds_frozen_weights:
                restore_model(self._store, checkpoint, model)
                return model
            del model
        drop_kept_model()
        paged = PagedModel(self._base_task(), self._run.settings.seed, self._type_in_training)
        paged.restore(self._store, checkpoint, self._run.shards)
        return paged

    def _narrow_weights(self, learning: Learning) -> tuple[torch.dtype, str]:
        narrow, name = self._base_type, Precision.of_type(self._base_type)
        with tempfile.TemporaryDirectory(dir=self._scratch) as rounded:
            load_and_save(self._open(self.folder, Loading(narrow, paged=True, merges=True)), Path(rounded))
            if cause := learning.lost_by_rounding(self._as_stored(Path(rounded), narrow)):
                return torch.float32, (
                    f"The model is stored in fp32, at twice the size of its base, because in {name} {cause}. "
                    f'download(precision="{name}") rounds it all the same.'
                )
            self.folder = Path(rounded).rename(self._scratch / "rounded")
        return narrow, ""

    def _narrow_adapter(self, learning: Learning) -> tuple[torch.dtype, str]:
        narrow, name = self._base_type, Precision.of_type(self._base_type)
        task, module = self._load(self.folder, narrow)
        beside = learning.lost_by_rounding(Behaviour(task, module, self._sample, exact=False))
        if beside and self._in_memory and merge_in_fp32(module):
            # What a load in fp32 would compute, without widening the whole base. Any doubt is left to one.
            self._is_checked = learning.is_kept_exactly_by(Behaviour(task, module, self._sample, exact=True))
        del module
        merged = beside or learning.lost_by_rounding(self._as_stored(self.folder, narrow, merges=True))
        (self.folder / MERGING_FILE).write_text(json.dumps({"precision": "fp32" if merged else name}))
        if not merged:
            return narrow, ""
        if not beside:
            return narrow, (
                f"The model predicts in {name}. A download merges it in fp32, at twice the size of its base, "
                f'because merged in {name} {merged}. download(precision="{name}") rounds it all the same.'
            )
        return torch.float32, (
            f"The model predicts and is downloaded in fp32, at twice the size of its base, because in {name} "
            f'{beside}. Pass precision="{name}" to round it all the same.'
        )

    def _base_task(self) -> TrainableTask[Any]:
        return trainable(open_task(self._spec, self._store))

    def _as_untrained(self, dtype: torch.dtype) -> Behaviour:
        seed, cpu = self._run.settings.seed, torch.device("cpu")
        return self._as_trained(AdaptedModel(self._base_task(), seed, cpu, dtype, paged=not self._in_memory))

    def _as_trained(self, model: AdaptedModel) -> Behaviour:
        return Behaviour(getattr(model.task, "unhooked", model.task), model.module, self._sample, exact=True)

    def _as_stored(self, path: Path, dtype: torch.dtype, *, merges: bool = False) -> Behaviour:
        return Behaviour(*self._load(path, dtype, merges=merges), self._sample, exact=False)

    def _load(
        self, path: Path, dtype: torch.dtype, *, merges: bool = False
    ) -> tuple[TrainableTask[Any], torch.nn.Module]:
        if not self._in_memory:
            release_dropped_models()
        # As in another process, so that what a module draws at random cannot come out the same by chance.
        torch.seed()
        task = self._open(path, Loading(dtype, self._paged, merges))
        module = task.load_model(for_training=False).to(self._device)
        self._stored_tokenizer = {
            name: each for name, each in vars(task.folder).items() if name == "tokenizer"
        }
        if self._in_memory and task.has_base_model:
            speed_up_products(module)
        return task, module

    def _open(self, path: Path, loading: Loading) -> TrainableTask[Any]:
        if self.is_adapter:
            path = self._over_base(path)
        folder = ModelFolder.on_disk(path, trust_remote_code=self._spec.trust_remote_code)
        vars(folder).update(self._stored_tokenizer)
        return trainable(with_user_code(self._spec.trained({}).task_in(folder))).with_loading(loading)

    def _over_base(self, path: Path) -> Path:
        """A folder of links to the adapter's files and its base's, as the stored model will have them."""
        joined = Path(tempfile.mkdtemp(dir=self._scratch))
        folders = (self._spec.folder(self._store), ModelFolder.on_disk(path))
        for name, source in {name: folder for folder in folders for name in folder.names}.items():
            (joined / name).parent.mkdir(parents=True, exist_ok=True)
            (joined / name).symlink_to((source.path / name).resolve())
        return joined


def _sample(run: Run, store: Store, *, may_round: bool) -> Sample:
    training = TableReader(store, run.examples).slice(0, _TRAINING_EXAMPLES)
    reader = TableReader(store, run.validation) if may_round and run.validation else None
    if reader is None or not reader.block_rows.any():
        return Sample(training)
    block = reader.block(int(reader.block_rows.argmax()))
    tokens = block["length"].to_numpy().sum() if "length" in block.column_names else 0
    weight_bytes = sum(file.size for file in run.model_spec.files.values())
    affordable = int(_MOST_WORK / weight_bytes / (tokens / max(1, len(block)) or _TOKENS_WITHOUT_LENGTHS))
    count = min(len(block), _MOST_HELD_OUT, affordable)
    if count < min(len(block), _FEWEST_HELD_OUT):
        return Sample(training)
    return Sample(training, block.take(np.linspace(0, len(block) - 1, count).astype(int)))
