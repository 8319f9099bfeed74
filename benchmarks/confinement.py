"""What confinement adds to a query of one row. Run: python -m benchmarks.confinement"""

import argparse
import itertools
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import sparkloom as sl
from sparkloom.transport.spark import SparkSession
from sparkloom_server.store.store import Store
from sparkloom_server.tokens import Tokens
from tests.servers import serving, serving_through_gateway
from tests.topics import tiny_encoder

# Takes the place of the tests' options, which turn off the JVM's optimising compiler.
SPARK = {"spark.driver.extraJavaOptions": ""}
TABLE = "shop.single_purchase"


def queries(spark: SparkSession, root: str) -> dict[str, Callable]:
    # A gateway remembers for two seconds what a name stands for, and each spelling is a new name to it.
    spellings = map("".join, itertools.product(*({each, each.upper()} for each in TABLE)))
    return {
        "`SELECT 1`": lambda: spark.sql("SELECT 1").collect(),
        "A DataFrame with a filter and a column": lambda: (
            spark.range(1).where("id < 5").selectExpr("id + 1").collect()
        ),
        "A Parquet file": lambda: spark.read.parquet(f"{root}/file").collect(),
        "A table, read again and again": lambda: spark.sql(f"SELECT * FROM {TABLE}").collect(),
        "A table, read once": lambda: spark.sql(f"SELECT * FROM {next(spellings)}").collect(),
        "A lasting function": lambda: spark.sql("SELECT embed('A short text')").collect(),
    }


def median_milliseconds(works: list[Callable], turns: int) -> list[float]:
    """The first half of the turns warms the JVM up."""
    seconds: dict[Callable, list[float]] = {work: [] for work in works}
    for turn in range(2 * turns):
        for work in works[:: -1 if turn % 2 else 1]:
            began = time.perf_counter()
            work()
            seconds[work].append(time.perf_counter() - began)
    return [1000 * statistics.median(each[turns:]) for each in seconds.values()]


def measure(way: str, folder: Path, turns: int) -> None:
    root = str(folder / "root")
    settings = {
        "authentication": "tokens",
        "allowedRoots": f"{root},{tiny_encoder()}",
        "tenant.trusted.allowUserCode": "true",
    }
    conf = {f"spark.sparkloom.{name}": value for name, value in settings.items()}
    starting = (
        serving(folder, conf=SPARK | conf)
        if way == "plugin"
        else serving_through_gateway(folder, conf=SPARK, own_conf=conf)
    )
    with starting as server:
        tokens = Tokens(Store(str(server.store)))
        urls = [f"{server.url}/;token={tokens.create(name)[0]}" for name in ("trusted", "confined")]
        with sl.connect(urls[0]) as trusted, sl.connect(urls[1]) as confined:
            confined.spark.sql(f"CREATE DATABASE shop LOCATION '{root}/shop'")
            confined.spark.range(1, numPartitions=1).write.saveAsTable(TABLE)
            confined.spark.range(1, numPartitions=1).write.parquet(f"{root}/file")
            for loom in (trusted, confined):
                loom.create_function("embed", loom.pretrained(tiny_encoder().as_uri(), task=sl.Embedding()))
            both = [queries(loom.spark, root) for loom in (trusted, confined)]
            for name in both[0]:
                free, held = median_milliseconds([each[name] for each in both], turns)
                print(f"| {way} | {name} | {free:.1f} | {held:.1f} | {held / free:.2f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=200)
    parser.add_argument("--ways", nargs="*", default=["plugin", "gateway"])
    arguments = parser.parse_args()
    print("| Way | Query | Trusted, ms | Confined, ms | Ratio |", "|---" * 5 + "|", sep="\n")
    for way in arguments.ways:
        with tempfile.TemporaryDirectory() as folder:
            measure(way, Path(folder), arguments.turns)


if __name__ == "__main__":
    main()
