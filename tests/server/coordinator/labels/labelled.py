"""Takes a table's labels through submission, training and evaluation, without Spark."""

from collections import Counter
from dataclasses import dataclass

import pyarrow as pa
import torch

from sparkloom_protos.v1.training_pb2 import LoRA, ModelOptions, TrainingOptions
from sparkloom_server.coordinator.ingest.snapshots import with_unseen
from sparkloom_server.coordinator.labels.label_set import choose_labels
from sparkloom_server.coordinator.tenancy.job_parts import Snapshot
from sparkloom_server.evaluation.tallies import add_tallies, tally_examples
from sparkloom_server.inference.engines.torch_engine import TorchEngine
from sparkloom_server.inference.evaluation import report
from sparkloom_server.store.class_names import class_names_of, with_class_names
from sparkloom_server.tasks.label_summary import LabelSummary, summarise
from sparkloom_server.training.data.snapshot import count_classes
from sparkloom_server.training.model import TrainingModel
from tests.server.tasks import by_hand

LORA = ModelOptions(lora=LoRA(r=2))


def table(labels, class_names=(), **columns):
    """With `class_names`, the labels are a data set's class column."""
    rows = pa.table({"label": labels, **(columns or {"text": ["cat"] * len(labels)})})
    return rows.cast(rows.schema.set(0, with_class_names(rows.schema[0], class_names)))


def opened(options, folder, label_names=(), model_options=None):
    task = by_hand.opened(options, folder, model_options)
    if label_names:
        task.spec.label_names.extend(label_names)
    return task


def pretrained(options, folder, label_names=()):
    task = opened(options, folder, label_names)
    task.settle_pretrained()
    return task, task.load_model(for_training=False)


@dataclass
class Submitted:
    task: object
    notes: str
    warnings: str

    @property
    def labels(self):
        return self.task.labels

    def build(self):
        return TrainingModel(self.task, TrainingOptions(), torch.device("cpu"))


def submit(options, folder, rows, *, stored=None, validation=None, label_names=(), model_options=None):
    """`stored` are the labels in the base model's record, if it was trained here."""
    task, given = (opened(options, folder, label_names, model_options) for _ in range(2))
    rows = by_hand.by_role(rows, task.training_columns())
    task.settle(rows.schema)
    classes, names, warnings = Counter(), [], []
    if role := task.class_role():
        classes, names = Counter(count_classes(rows[role])), class_names_of(rows.schema.field(role))
    if validation:
        fields = (each.schema.field(role) for each in (rows, validation))
        classes, names, warnings = with_unseen(classes, Counter(count_classes(validation[role])), *fields)
    # In two parts, as two partitions would be.
    parts = (rows[:1], rows[1:]) if "label" in rows.column_names else ()
    summary = sum((summarise(part["label"]) for part in parts), LabelSummary())
    schema = rows.schema.serialize().to_pybytes()
    snapshot = Snapshot("", {}, schema, None, None, sorted(classes.items()), 0, names, summary, warnings)
    choice = choose_labels(task, stored, snapshot, given.spec)
    task.labels, task.head_start = choice.labels, choice.head_start
    return Submitted(task, " ".join(choice.notes), " ".join(choice.warnings))


def saved(model, folder):
    """As the store keeps it: an adapter lies beside the base model's files."""
    folder.mkdir(exist_ok=True)
    if model.has_adapter:
        for file in model.task.folder.path.iterdir():
            (folder / file.name).write_bytes(file.read_bytes())
    model.save(folder, "base")
    return folder


def reopened(options, folder, submitted):
    task = by_hand.opened(options, folder)
    task.spec, task.labels = submitted.task.spec, submitted.labels
    return task, task.load_model(for_training=False)


def evaluation(task, model, rows, partitions=2):
    rows = by_hand.by_role(rows, task.training_columns())
    size, engine = -(-len(rows) // partitions), TorchEngine(model.eval())
    parts = [task.encode_for_evaluation(rows[start : start + size]) for start in range(0, len(rows), size)]
    tally = add_tallies(task, (tally_examples(task, engine, part.examples) for part in parts))
    return report(task, rows.schema, tally, sum((Counter(part.counts) for part in parts), Counter()))
