"""Drives one task as the server does, in this process and without Spark."""

from collections import Counter
from functools import lru_cache

import torch

from sparkloom_protos.v1.inference_pb2 import InferenceOptions
from sparkloom_server.coordinator.labels.data_labels import data_labels
from sparkloom_server.inference.engines.torch_engine import TorchEngine
from sparkloom_server.models.model_folder import ModelFolder
from sparkloom_server.tasks.custom.unpickling import UserFunction
from sparkloom_server.tasks.labels import Labels
from sparkloom_server.tasks.registry import task_class
from sparkloom_server.tasks.text.local_backend import LocalBackend
from sparkloom_server.training.objectives import objective_for

# As on a worker, a model keeps its engine, and with it what the engine has found out.
engine_of = lru_cache(maxsize=1)(TorchEngine)


def by_role(rows, columns):
    return rows.select(list(columns.values())).rename_columns(list(columns))


def opened(options, folder, model_options=None):
    task = task_class(options._kind)(options._message(), ModelFolder.on_disk(folder, model_options), None)
    task.open_code = UserFunction
    return task


def loss_of(task, model, batch):
    return objective_for(task).loss(engine_of(model), batch)


def weight_of(task, batch):
    return objective_for(task).weight(batch)


def for_training(options, folder, rows, model_options=None):
    """The server's task for the client's `options`, settled on `rows`."""
    return settled(opened(options, folder, model_options), rows)


def settled(task, rows):
    rows = by_role(rows, task.training_columns())
    task.settle(rows.schema)
    if task.class_role():
        column = rows[task.class_role()].combine_chunks()
        column = (column.flatten() if hasattr(column, "offsets") else column).drop_null()
        counts = dict(sorted(Counter(column.to_pylist()).items()))
        task.labels = Labels(list(counts), str(column.type), list(counts.values()))
        if task.tags_tokens:
            names = list(task.spec.label_names)
            task.labels = data_labels(counts, str(column.type), [], names, None, per_token=True).labels
    return task


def as_pretrained(options, folder):
    task = opened(options, folder)
    task.settle_pretrained()
    return task, task.load_model(for_training=False)


def encode(task, rows):
    return task.encode(by_role(rows, task.training_columns()))


def fit(task, model, rows, *, steps, batch_size=16, lr=1e-3):
    examples = encode(task, rows).examples
    optimizer = task.make_optimizer(model) or torch.optim.AdamW(model.parameters(), lr)
    torch.manual_seed(0)
    model.train()
    for _ in range(steps):
        batch = task.collate(examples.take(torch.randperm(len(examples))[:batch_size].numpy()), training=True)
        optimizer.zero_grad()
        (loss_of(task, model, batch) / weight_of(task, batch)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
    model.eval()


@torch.inference_mode()
def evaluate(task, model, rows, batch_size=7):
    examples, total = task.encode_for_evaluation(by_role(rows, task.training_columns())).examples, {}
    for start in range(0, len(examples), batch_size):
        tally = task.tally(
            engine_of(model.eval()), task.collate(examples.slice(start, batch_size), training=False)
        )
        for name, value in tally.items():
            total[name] = total[name] + value if name in total else value
    return task.metrics(total)


@torch.inference_mode()
def predict(task, model, rows, *, engine=None, **options):
    predictor = task.predictor(InferenceOptions(**options))
    rows = rows if "template" in options else by_role(rows, task.input_columns())
    answers = predictor.answers(LocalBackend(task, engine or engine_of(model.eval())), rows).values
    assert answers.type == predictor.output_type
    return answers.to_pylist()
