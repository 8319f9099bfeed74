"""Replicas in one process, through the server's own planning, encoding, training loop and strategies."""

import random
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import torch
import transformers

from sparkloom import plans
from sparkloom_server.coordinator.training import planning
from sparkloom_server.evaluation.tallies import tally_examples
from sparkloom_server.store.folders import put_folder
from sparkloom_server.store.store import Store
from sparkloom_server.store.tables import put_block, put_table
from sparkloom_server.tasks.labels import Labels
from sparkloom_server.tasks.model_spec import ModelSpec
from sparkloom_server.tasks.opening import open_task
from sparkloom_server.training.data.sampler import BatchSampler
from sparkloom_server.training.model import TrainingModel
from sparkloom_server.training.profile import profile_job, profile_weights
from sparkloom_server.training.replica import Replica
from sparkloom_server.training.rounds import mean_weights
from sparkloom_server.training.run import Run
from sparkloom_server.training.state.compression import unpack
from sparkloom_server.training.strategies import strategy_for


def use_one_quiet_thread() -> None:
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()


def simulate(model: Path, training: list[dict], test: list[dict], *, gang: bool, **options) -> dict:
    """`options` are those of loom.train."""
    plan = plans.train_message(model.as_uri(), options)
    training = random.Random(plan.options.seed).sample(training, len(training))
    with tempfile.TemporaryDirectory() as folder:
        store = Store(folder)
        files = put_folder(store, model, "model")
        model_spec = _settled(ModelSpec(plan.task, files, None, plan.model_options), store, training + test)
        task = open_task(model_spec, store)
        block = put_block(store, "examples", task.encode(pa.Table.from_pylist(training)).examples)
        first = TrainingModel(open_task(model_spec, store), plan.options, torch.device("cpu"))
        profile = replace(profile_job(model_spec), weights=profile_weights(first.module))
        resolved = planning.resolve(plan.options, plan.options.workers, block.rows, gang, profile=profile)
        settings, table = resolved.settings, put_table(store, "examples", [block])
        run = Run(
            "job", "job", model_spec, settings, table, None, resolved.interleaved, profile.shares_negatives
        )
        began = time.process_time()
        train = _share_gradients if strategy_for(settings.strategy).needs_gang else _average_changes
        trained = train(Replica(run, store, first, 0), run, store)
        seconds = time.process_time() - began
        examples = task.encode_for_evaluation(pa.Table.from_pylist(test)).examples
        trained.module.eval()
        metrics = task.metrics(tally_examples(trained.task, trained.engine, examples))
    used = {"lr": settings.optimizer.adamw.lr, "epochs": settings.epochs, "batch": settings.global_batch_size}
    return {**metrics, **used, "cpu_seconds": seconds, "steps": run.schedule.total_steps}


def _settled(model_spec: ModelSpec, store: Store, rows: list[dict]) -> ModelSpec:
    task, table = model_spec.plan(store), pa.Table.from_pylist(rows)
    task.settle(table.schema)
    labels = None
    if role := task.class_role():
        values = pc.list_flatten(table[role]) if pa.types.is_list(table[role].type) else table[role]
        labels = Labels(sorted(pc.unique(values).to_pylist()), str(values.type))
    return replace(model_spec, task=model_spec.settled_by(task), labels=labels)


def _replica(run: Run, store: Store, index: int) -> Replica:
    return Replica(
        run, store, TrainingModel(open_task(run.model_spec, store), run.settings, torch.device("cpu")), index
    )


class _EverySampler:
    def __init__(self, samplers: list[BatchSampler], *, joined: bool) -> None:
        self._samplers = samplers
        self._joined = joined

    def batches(self, epoch: int, step: int) -> list[pa.Table]:
        tables = [table for sampler in self._samplers for table in sampler.batches(epoch, step)]
        return [pa.concat_tables(tables).combine_chunks()] if self._joined else tables


def _share_gradients(replica: Replica, run: Run, store: Store) -> TrainingModel:
    """Replicas that never part are one model, on which each one's gradient adds up.

    If they swap their vectors, their batches are one too, as tests/server/training/test_negatives.py shows.
    """
    workers = range(run.settings.workers)
    samplers = [BatchSampler(replica.examples, run.settings, k, interleaved=True) for k in workers]
    replica.sampler = _EverySampler(samplers, joined=run.shares_negatives)
    mean_weights([replica.train(0, run.schedule.total_steps, lambda *_: None)])
    return replica.model


def _average_changes(first: Replica, run: Run, store: Store) -> TrainingModel:
    replicas = [first, *(_replica(run, store, index) for index in range(1, run.settings.workers))]
    strategy, weights = strategy_for(run.settings.strategy), replicas[0].model.state
    anchor, outer = weights.snapshot(), {part: {} for part in weights.slices}
    step = 0
    while step < run.schedule.total_steps:
        start, step = step, run.schedule.round_end(step)
        shares = mean_weights([replica.train(start, step, lambda *_: None) for replica in replicas])
        for part in weights.slices:
            changes = [replica.packed_change(part, part.of(anchor)) for replica in replicas]
            mean = sum(unpack(change) * share for change, share in zip(changes, shares, strict=True))
            strategy.update(part, part.of(anchor), mean[: part.stop - part.start], outer[part])
        for replica in replicas:
            replica.model.state.load(anchor)
    return replicas[0].model
