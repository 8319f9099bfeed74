"""What counting predictions costs. Run alone: python -m benchmarks.counting

One server runs the function that a model as a column becomes, with the model's name and without. Rows of a
model without a name are not counted. The two take turns, in random order within each pair.
"""

import argparse
import random
import statistics
import time
from functools import partial

import pyspark
from pyspark.sql import functions as F
from scipy import stats

import sparkloom as sl
from benchmarks.serving import stock_server
from benchmarks.speed.work import TINY_BERT
from sparkloom_protos.v1.inference_pb2 import InferenceOptions
from sparkloom_server.coordinator.spark import plans
from sparkloom_server.coordinator.tenancy.records import ModelRecord
from sparkloom_server.executor.environment import Environment
from sparkloom_server.inference.functions import ModelColumn
from sparkloom_server.inference.loaded import ModelOnExecutor
from sparkloom_server.inference.model_process.work import pack
from sparkloom_server.inference.prediction import Predict, predictor_for
from sparkloom_server.store.layout import MODELS, open_format, owner_folder
from sparkloom_server.store.store import Store

# For counts to reach the store and the coordinator, so that this work is not in the other's turn.
SETTLING_SECONDS = 3


def column_function(store: Store, tenant: str, *, title: str):
    [name] = store.list(folder := f"{owner_folder(tenant)}/{MODELS}")
    record = store.read_json(f"{folder}/{name}", ModelRecord)
    environment = Environment(store, open_format(store).store_id)
    model = ModelOnExecutor(environment, record.id, record.model_spec, "", tenant, title=title)
    predict = Predict(model, "predict", InferenceOptions())
    kind = predict.type_with(predictor_for(record.model_spec.plan(store), "predict", predict.options))
    udf = plans.column_function(ModelColumn(pack(predict)), kind, pyspark.__version__)
    return partial(plans.applied, udf, "model")


def score(spark, function, rows: int, queries: int) -> float:
    # Numbered, since a text that repeats is scored once.
    texts = spark.range(rows, numPartitions=min(rows, 2)).selectExpr("concat('stocks fell by ', id) AS text")
    answers = texts.select(function(F.col("text")).alias("answer"))
    began = time.perf_counter()
    for _ in range(queries):
        if rows == 1:
            answers.collect()
        else:
            answers.agg(F.count("answer")).collect()
    return time.perf_counter() - began


def compare(spark, functions: dict, rows: int, queries: int, pairs: int) -> str:
    seconds = {name: [] for name in functions}
    for _ in range(pairs + 1):
        for name in random.sample(list(functions), 2):
            time.sleep(SETTLING_SECONDS)
            seconds[name].append(score(spark, functions[name], rows, queries))
    # The first pair warms up.
    counted, plain = seconds["counted"][1:], seconds["plain"][1:]
    ratios = [ours / theirs for ours, theirs in zip(counted, plain, strict=True)]
    margin = stats.t.ppf(0.975, pairs - 1) * stats.sem(ratios)
    times = " | ".join(f"{statistics.median(each):.2f}" for each in (plain, counted))
    return f"{times} | {statistics.mean(ratios):.3f} ± {margin:.3f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=TINY_BERT)
    parser.add_argument("--rows", type=int, default=200_000)
    parser.add_argument("--queries", type=int, default=40)
    parser.add_argument("--pairs", type=int, default=20)
    arguments = parser.parse_args()
    rows, queries, pairs = arguments.rows, arguments.queries, arguments.pairs
    conf = ("spark.sparkloom.allowUserCode=true", "spark.sparkloom.allowedRoots=/")
    with stock_server("local[2]", *conf) as (server, url), sl.connect(url) as loom:
        labelled = [{"text": f"stocks {label}", "label": label} for label in ("rose", "fell") * 8]
        job = loom.train(arguments.model, labelled, task=sl.TextClassification(), name="tiny", max_steps=1)
        job.wait(progress=False)
        store, tenant = Store(server.args[-1].removeprefix("--store=")), loom.usage()[0]["tenant"]
        titles = {"counted": "tiny:1", "plain": ""}
        functions = {name: column_function(store, tenant, title=title) for name, title in titles.items()}
        print("| | Not counted, s | Counted, s | Ratio, with its 95% interval |\n|---|---|---|---|")
        print(f"| One query of {rows:,} rows | {compare(loom.spark, functions, rows, 1, pairs)} |")
        print(f"| {queries} queries of one row | {compare(loom.spark, functions, 1, queries, pairs)} |")
        time.sleep(SETTLING_SECONDS)
        [counted] = loom.usage()[0]["predictions"]
        print(f"Counted {counted['rows']:,} rows of {(pairs + 1) * (rows + queries):,}.")


if __name__ == "__main__":
    main()
