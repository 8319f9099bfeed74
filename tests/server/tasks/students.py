"""A student's folder, as a download has it, with a random probe."""

import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
import torch

from sparkloom_protos.model_files import PROBE_FILE
from sparkloom_protos.rules import TASK_FILE
from sparkloom_protos.v1.tasks_pb2 import Task
from sparkloom_server.tasks.heads.probe import Probe
from sparkloom_server.tasks.labels import Labels
from sparkloom_server.tasks.probe_classification import task_around
from sparkloom_server.tasks.saved_task import saved_text
from tests.topics import LABELS


def student_folder(encoder, columns, labels=None, **embedder):
    """`embedder` is a field of Task, by default `embedding` with no settings."""
    folder = Path(shutil.copytree(encoder, Path(tempfile.mkdtemp(dir=encoder.parent)), dirs_exist_ok=True))
    config, labels = json.loads((folder / "config.json").read_text()), labels or Labels([*LABELS], "string")
    width, chance = config.get("hidden_size") or config["hidden_sizes"][-1], np.random.default_rng(0)
    weight, bias = (chance.normal(size=size).astype("f") for size in ((len(labels), width), len(labels)))
    (folder / PROBE_FILE).write_bytes(Probe(weight, bias).to_bytes())
    task = task_around(Task(**(embedder or {"embedding": {}})), columns)
    (folder / TASK_FILE).write_text(saved_text(task, labels, config))
    return folder


def logits_of(folder, vectors):
    return torch.tensor(Probe.from_bytes((folder / PROBE_FILE).read_bytes()).logits(np.array(vectors, "f")))
