"""The tasks of docs/adding-a-task.md, added to a copy of the source."""

import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

from tests.server.tasks.text.text_models import causal, sentences
from tests.servers import serving
from tests.topics import tiny_encoder

ROOT = Path(__file__).parents[3]
PACKAGES = ("client", "protos", "server_plugin")
TEXTS = sentences(3)
# Of the page's samples in the last release, c5bdafb.
RELEASED_SAMPLES = "06005fd385fb3422"
# The page sends its reader to tasks/base.py, whose methods had these signatures in that release.
OVERRIDES = """
class Overriding(Ranking):
    def load_model(self, *, for_training):
        return super().load_model(for_training=for_training)

    def load_weights(self, imposed, *, for_training):
        return self.folder.load_model(self.auto_class, imposed, for_training=for_training)

    def save_model(self, model, target):
        super().save_model(model, target)

TASK = Overriding
"""
PROGRAM = """
import json, sys
import sparkloom as sl

url, decoder, encoder, texts = json.loads(sys.argv[1])
rows = [{"text": "the cat sat", "negative": "a dog"}, {"text": "a cat", "negative": "the dog sat"}]
with sl.connect(url) as loom:
    model = loom.pretrained(decoder, task=sl.Perplexity())
    seen = {"perplexity": model.predict(texts)}
    try:
        loom.train(decoder, rows, task=sl.Perplexity())
    except sl.PlanError as error:
        seen["refusal"] = str(error)
    job = loom.train(encoder, rows, task=sl.Ranking(), max_steps=40, workers=1, optimizer=sl.AdamW(lr=5e-3))
    model = job.wait(timeout=200, progress=False)
    seen[model.task] = [model.evaluate(rows)["loss"], *model.predict(["the cat sat", "a dog"])]
print(json.dumps(seen))
"""

pytestmark = pytest.mark.skipif(
    not (ROOT / ".venv-oldest").exists() and not os.environ.get("CI"),
    reason="needs `make .venv-oldest/.installed`",
)


def samples_in(page):
    return re.findall(r"(?s)```(?:proto|py)\n(.*?)```", page)


def add_task(tree, kind, message, client, server):
    protos = tree / "protos/sparkloom_protos/v1"
    tasks = (protos / "tasks.proto").read_text() + message
    field = f"{message.split()[1]} {kind} = {1000 + tasks.count(';')};"
    (protos / "tasks.proto").write_text(tasks.replace("oneof kind {", f"oneof kind {{ {field}"))
    (tree / f"client/sparkloom/tasks/{kind}.py").write_text(client)
    (tree / f"server_plugin/sparkloom_server/tasks/text/{kind}.py").write_text(server)


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    tree = tmp_path_factory.mktemp("tree")
    for name in PACKAGES:
        shutil.copytree(ROOT / name, tree / name)
    (tree / ".venv-oldest").symlink_to(ROOT / ".venv-oldest")
    samples = samples_in((ROOT / "docs/adding-a-task.md").read_text())
    add_task(tree, "perplexity", *samples[:3])
    add_task(tree, "ranking", *samples[-3:-1], samples[-1] + OVERRIDES)
    subprocess.run(["bash", tree / "protos/generate.sh"], check=True, timeout=120)

    paths = {"PYTHONPATH": os.pathsep.join(str(tree / name) for name in PACKAGES)}
    with serving(tree, master="local[1]", env=paths) as running:
        arguments = [running.url, causal("llama").as_uri(), tiny_encoder().as_uri(), TEXTS]
        ended = subprocess.run(
            [sys.executable, "-c", PROGRAM, json.dumps(arguments)],
            env={**os.environ, **paths},
            capture_output=True,
            text=True,
            timeout=400,
        )
    assert ended.returncode == 0, ended.stderr
    return json.loads(ended.stdout)


def test_the_samples_are_those_of_the_last_release():
    """If the page must change, add the released samples to the same server under other names."""
    samples = "".join(samples_in((ROOT / "docs/adding-a-task.md").read_text()))
    assert hashlib.sha256(samples.encode()).hexdigest().startswith(RELEASED_SAMPLES)


def test_a_task_that_only_predicts_takes_three_files(seen):
    tokenizer = transformers.AutoTokenizer.from_pretrained(causal("llama"))
    model = transformers.AutoModelForCausalLM.from_pretrained(causal("llama"))
    every_ids = [torch.tensor([tokenizer(text)["input_ids"]]) for text in TEXTS]
    expected = [model(ids, labels=ids).loss.exp().item() for ids in every_ids]
    assert seen["perplexity"] == pytest.approx(expected, rel=1e-4)
    assert "only predicts" in seen["refusal"]


def test_a_task_that_trains_learns(seen):
    loss, cat, dog = seen["ranking"]
    assert loss < 0.2
    assert cat > dog
