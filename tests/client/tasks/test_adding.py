"""New tasks, a strategy and an option, added to a copy of the client by editing only the promised files."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]
MESSAGES = """
message Sorting {
  optional string passage = 1;
  repeated string labels = 2;
  optional uint32 max_length = 3;
}
message Grading {
  optional string essay = 1;
  optional string mark = 2;
}
"""
TASKS = """
from collections.abc import Sequence
from dataclasses import dataclass

from sparkloom.tasks.base import Task, input_column, training_column
from sparkloom_protos.v1 import tasks_pb2

@dataclass(frozen=True, kw_only=True)
class Sorting(Task):
    passage: str = input_column("passage")
    labels: Sequence[str]
    max_length: int | None = None

    _message_type = tasks_pb2.Sorting
    _kind = "sorting"
    _trains = False

@dataclass(frozen=True, kw_only=True)
class Grading(Task):
    essay: str = input_column("essay")
    mark: str = training_column("mark", cells="numbers")

    _message_type = tasks_pb2.Grading
    _kind = "grading"
"""
STRATEGY = """
@dataclass(frozen=True, kw_only=True)
class Gossip(Strategy):
    peers: int | None = None

    _message_type = training_pb2.Gossip
    _kind = "gossip"
"""
PROGRAM = """
import json
import sparkloom as sl
from sparkloom import plans
from sparkloom.cli import build_parser, inference, main, reading, train
from sparkloom.model import Model
from sparkloom_protos.v1.models_pb2 import ModelInfo

def parse(line):
    return build_parser().parse_args(line.split())

def examples(flags):
    arguments = parse(f"train a.csv --model org/m {flags}")
    task = plans.task_message(train._options(arguments)["task"])
    return reading.read_examples("a.csv", arguments, task).to_pydict()

predicting = parse("predict m a.csv --task sorting --labels x,y --max-length 9 --batch-size 2 --passage a")
task, options, _ = inference.checked_options(predicting, "predict")
assert task == sl.Sorting(labels=["x", "y"], max_length=9)
model = Model(None, ModelInfo(task=plans.task_message(task), input_columns=["passage"]))
given = train._options(
    parse("train --model m --task object-detection --labels kinds --strategy gossip --peers 3 --noise 0.5")
)
assert (given["task"], given["strategy"]) == (sl.ObjectDetection(labels="kinds"), sl.Gossip(peers=3))
print(json.dumps({
    "predicting": [options, inference.inputs_of(model, predicting, []), list(plans.columns_named_by(task))],
    "grading": examples("--task grading --essay a --mark b"),
    "noise": plans.train_message("org/m", given).options.noise,
}))
main(["train", "--help-all"])
"""


def edit(file, after, added, ending=""):
    text = file.read_text()
    assert after in text
    file.write_text(text.replace(after, after + added, 1) + ending)


@pytest.mark.skipif(
    not (ROOT / ".venv-oldest").exists() and not os.environ.get("CI"),
    reason="needs `make .venv-oldest/.installed`",
)
def test_a_message_and_a_class_are_all_that_the_client_needs(tmp_path):
    for name in ("client", "protos"):
        shutil.copytree(ROOT / name, tmp_path / name)
    (tmp_path / ".venv-oldest").symlink_to(ROOT / ".venv-oldest")
    protos, client = tmp_path / "protos/sparkloom_protos/v1", tmp_path / "client/sparkloom"
    kinds = "Sorting sorting = 90; Grading grading = 92;"
    edit(protos / "tasks.proto", "oneof kind {", kinds, MESSAGES)
    (client / "tasks/added.py").write_text(TASKS)
    gossip = "message Gossip { optional uint32 peers = 1; }"
    edit(protos / "training.proto", "FedAvg fedavg = 1;", "Gossip gossip = 90;", gossip)
    edit(client / "options/strategies.py", "", "", STRATEGY)
    edit(protos / "training.proto", "message TrainingOptions {", "optional double noise = 90;")
    noise = '\n    noise: float | None\n    """Adds noise."""'
    edit(client / "training_options.py", 'How many checkpoints are kept. By default 2."""', noise)
    subprocess.run(["bash", tmp_path / "protos/generate.sh"], check=True, timeout=120)
    (tmp_path / "a.csv").write_text("a,b,unused\ngood,1.5,x\n")

    paths = {**os.environ, "PYTHONPATH": f"{client.parent}{os.pathsep}{tmp_path / 'protos'}"}
    result = subprocess.run(
        [sys.executable, "-c", PROGRAM], cwd=tmp_path, env=paths, capture_output=True, text=True, timeout=120
    )
    assert result.returncode == 0, result.stderr
    seen, _, help_text = result.stdout.partition("\n")
    assert json.loads(seen) == {
        "predicting": [{"batch_size": 2}, [["passage", "a"]], ["passage"]],
        "grading": {"a": ["good"], "b": [1.5]},
        "noise": 0.5,
    }
    assert "--noise X Adds noise." in " ".join(help_text.split())
