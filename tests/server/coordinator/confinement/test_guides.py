"""The two guides run as they are written, for a confined tenant."""

import os
import re
import subprocess
import sys

import pytest

import sparkloom as sl
from tests.jdbc import HAS_JDBC_DRIVER, beeline
from tests.test_docs import FIRST_HOUR, PRODUCTION, ROOT, samples_of, steps_of
from tests.topics import topic_rows

DECIMAL = re.compile(r"\d+\.\d+")
STOCK_CLIENT = """
import sys
from pyspark.sql import SparkSession
spark = SparkSession.builder.remote(sys.argv[1]).getOrCreate()
print(spark.sql("SELECT ROUTE('cat').model").head()[0], "sparkloom" in sys.modules)
spark.stop()
"""


def python(code, *arguments, **options):
    """In a process of its own, so that it has only what a reader has."""
    command = [sys.executable, "-c", code, *arguments]
    run = subprocess.run(command, capture_output=True, text=True, timeout=500, **options)
    assert run.returncode == 0, run.stderr
    return run.stdout


def decimals_in(text):
    return [float(number) for number in DECIMAL.findall(text)]


def without_decimals(text):
    return DECIMAL.sub("<decimal>", text).rstrip()


def test_the_first_hour_prints_what_it_shows(building):
    samples, outputs = zip(*steps_of(FIRST_HOUR), strict=True)
    assert sum(map(bool, outputs)) == FIRST_HOUR.read_text().count("```text"), "an output follows no sample"
    environment = {**os.environ, "SPARK_REMOTE": building.url("newcomer")}
    pages = python("print(end='\\f')\n".join(samples), cwd=ROOT, env=environment).split("\f")
    for printed, shown in zip(pages, outputs, strict=True):
        assert without_decimals(printed) == without_decimals(shown)
        # CPUs round sums differently, which can move a score or a loss by one in the third decimal place.
        assert decimals_in(printed) == pytest.approx(decimals_in(shown), abs=0.0015)


def test_the_production_guide_runs_with_a_stock_client_and_the_jdbc_driver(building, monkeypatch):
    monkeypatch.chdir(building.roots["ada"])
    address = building.url("ada")
    with sl.connect(address) as loom:
        news = loom.spark.createDataFrame([tuple(row.values()) for row in topic_rows(30)], ["body", "topic"])
        news.createOrReplaceTempView("news")
        names = {"sl": sl, "loom": loom, "news": news}
        for sample in samples_of(PRODUCTION):
            exec(sample, names)
        assert names["scored"].count() == 30
        # A stock client sends a token without TLS only to this name.
        assert python(STOCK_CLIENT, address.replace("127.0.0.1", "localhost")) == "router:1 False\n"
        # Once is enough for a JVM's start, since the tests of teams use the driver with both servers.
        if HAS_JDBC_DRIVER and not building.is_gateway:
            jdbc = beeline(address, "SELECT route('Stocks fell').model")
            assert jdbc.stdout.split()[-1:] == ["router:1"], jdbc.stderr
        loom.drop_function("route")
