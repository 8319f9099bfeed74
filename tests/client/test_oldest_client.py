"""The main job from the oldest libraries that are supported, in an environment with no torch."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from tests.topics import tiny_encoder, topic_rows

PYTHON = Path(__file__).parents[2] / ".venv-oldest" / "bin" / "python"
MAIN_JOB = """
import importlib.metadata, importlib.util, json, sys
import sparkloom as sl
from pyspark.ml import PipelineModel
from sparkloom.cli import main
from sparkloom.ml import Transformer

assert importlib.util.find_spec("torch") is None
url, base, rows = json.load(sys.stdin)
loom = sl.connect(url)
table = loom.spark.createDataFrame(rows)
job = loom.train(
    base, table, task=sl.TextClassification(), name="oldest", epochs=6, batch_size=8, workers=2,
    optimizer=sl.AdamW(lr=5e-3), strategy=sl.FedAvg(sync_every=4),
)
model = job.wait(timeout=200)
model.register("oldest")
model.download("model")
cat = loom.spark.sql("SELECT 'cat dog' AS text")
print(json.dumps({
    "versions": [importlib.metadata.version(name) for name in ("pyspark-client", "protobuf")],
    "accuracy": model.evaluate(table)["accuracy"],
    "labels": [
        model.predict(["cat dog"])[0]["label"],
        model.transform(cat).first().prediction.label,
        loom.spark.sql("SELECT oldest('cat dog').label").first()[0],
        PipelineModel([Transformer(model, output_field="label")]).transform(cat).first().prediction,
    ],
}))
sys.exit(main(["train", "a.csv", "--model", base, "--task", "masked-lm", "--save-plan", "plan.json"]))
"""
SEARCH = """
import sys
import sparkloom as sl

with sl.connect(sys.argv[1]) as loom:
    model, rows = loom.endpoint("vectors"), {"docid": [1, 2], "body": ["aa. aa.", "bb."]}
    chunks = model.chunk(rows, "body", max_length=8)
    hits = model.nearest([{"qid": 1, "chunk": "b"}], chunks, "chunk", hybrid=True)
    metrics = sl.search_metrics(hits, [{"qid": 1, "docid": 2}]).first()
    print(metrics.mrr, sorted(row.keep for row in model.duplicates(chunks, "chunk").collect()))
"""
COLLECTING = """
import gc, sys, weakref
import sparkloom as sl
from pyspark.sql.connect.client.reattach import ExecutePlanResponseReattachableIterator as Responses

with sl.connect(sys.argv[1]) as closed:
    session = closed.spark
with sl.connect(sys.argv[1]) as loom:
    loom.spark.range(1).collect()
    threads, collected = Responses._release_thread_pool_instance, weakref.ref(session)
    del closed, session
    gc.collect()
    print(collected(), threads.submit(str, "running").result())
"""

pytestmark = pytest.mark.skipif(
    not PYTHON.exists() and not os.environ.get("CI"), reason="needs `make .venv-oldest/.installed`"
)


def test_collecting_a_closed_connection_spares_the_threads_that_all_queries_share(server):
    result = subprocess.run(
        [PYTHON, "-c", COLLECTING, server.url], capture_output=True, text=True, timeout=200
    )
    assert result.stdout.split() == ["None", "running"], result.stderr


def test_a_search(server, served):
    result = subprocess.run([PYTHON, "-c", SEARCH, server.url], capture_output=True, text=True, timeout=200)
    assert result.stdout == "1.0 [False, True, True]\n", result.stderr


def test_a_command_reads_a_query(server, served):
    command = [PYTHON, "-m", "sparkloom", "predict", "endpoint:vectors", "--remote", server.url, "--query"]
    result = subprocess.run([*command, "SELECT 'abb' AS text"], capture_output=True, text=True, timeout=200)
    assert result.stdout == '{"text": "abb", "prediction": [1.0, 2.0, 0.0]}\n', result.stderr


def test_the_main_job(warm_url, tmp_path):
    given = json.dumps([warm_url, tiny_encoder().as_uri(), topic_rows(120)])
    result = subprocess.run(
        [PYTHON, "-c", MAIN_JOB], input=given, cwd=tmp_path, capture_output=True, text=True, timeout=400
    )
    assert result.returncode == 0, result.stderr
    seen = json.loads(result.stdout)
    assert seen["versions"] == ["4.0.0", "5.28.3"]
    assert seen["accuracy"] > 0.9
    assert seen["labels"] == ["animals"] * 4
    assert (tmp_path / "model" / "model.safetensors").exists()
