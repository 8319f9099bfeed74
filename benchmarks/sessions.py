"""A newcomer's wait and memory on a shared server. Run alone: python -m benchmarks.sessions --data FOLDER"""

import argparse
import statistics
import tempfile
from contextlib import ExitStack
from pathlib import Path

from pyspark.sql import functions

import sparkloom as sl
from benchmarks import data_sets
from benchmarks.latency import seconds_for
from benchmarks.speed.work import SENTIMENT
from tests.servers import serving, serving_through_gateway

# The JVM as it is deployed, and not as tests trim it.
_CONF = {"spark.driver.extraJavaOptions": ""}


def python_megabytes(server):
    """Shared pages count once."""
    spark = getattr(server, "upstream", server)
    processes = {
        each for each in (*spark.descendants(".daemon "), *server.model_processes()) if each.name() != "java"
    }
    return sum(each.memory_full_info().pss for each in processes) / 1e6


def with_stock_udf(loom):
    length = functions.udf(len, "int")
    return loom.spark.createDataFrame([("Stocks fell",)], "text string").select(length("text")).collect()


def with_model(loom):
    return loom.model("sentiment").predict(["Stocks fell"])


def first_calls(server, repeats):
    """Each is in a session of its own, which stays open."""
    found = {with_stock_udf: [], with_model: []}
    with ExitStack() as sessions:
        for _ in range(1 + repeats):
            for call, results in found.items():
                loom, before = sessions.enter_context(sl.connect(server.url)), python_megabytes(server)
                seconds = seconds_for(lambda: call(loom))  # noqa: B023
                results.append((seconds, python_megabytes(server) - before))
    (stock, stock_memory), (ours, memory) = (
        map(statistics.median, zip(*each[1:], strict=True)) for each in found.values()
    )
    print(f"First call: {ours:.2f} s, and {stock:.2f} s for a stock UDF ({ours / stock:.2f})")
    print(f"Memory of a session: {memory:.0f} MB, and {stock_memory:.0f} MB with a stock UDF")


def on_tables(loom, texts, folder, repeats):
    model = loom.model("sentiment")
    loom.spark.createDataFrame(zip(texts), "text string").coalesce(1).write.parquet(folder)
    one_file = loom.spark.read.parquet(folder)
    many = one_file.crossJoin(loom.spark.range(100)).selectExpr("concat(id, ' ', text) AS text")
    actions = {
        "Scoring a file": lambda: model.transform(one_file).collect(),
        "With a filter on the prediction": lambda: (
            model.transform(one_file).where("prediction.score > 0").collect()
        ),
        "As a column, which leaves it in one partition": lambda: one_file.select(model("text")).collect(),
        "Five rows of it": lambda: model.transform(one_file).head(5),
        "Five rows of a hundred times as many": lambda: model.transform(many).head(5),
    }
    turns = [[seconds_for(action) for action in actions.values()] for _ in range(repeats)]
    for name, seconds in zip(actions, zip(*turns, strict=True), strict=True):
        print(f"{name}: {statistics.median(seconds):.2f} s")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument(
        "--gateway", action="store_true", help="before a stock server, in place of the plugin"
    )
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    texts = [row["text"] for row in data_sets.ag_news(arguments.data)[:150]]
    start = serving_through_gateway if arguments.gateway else serving
    with (
        tempfile.TemporaryDirectory() as folder,
        start(folder, conf=_CONF) as server,
        sl.connect(server.url) as loom,
    ):
        loom.upload(
            loom.pretrained(SENTIMENT).download(f"{folder}/model", progress=False),
            name="sentiment",
            progress=False,
        )
        loom.model("sentiment").predict(texts[:8])
        first_calls(server, arguments.repeats)
        on_tables(loom, texts, f"{folder}/rows", arguments.repeats)


if __name__ == "__main__":
    main()
