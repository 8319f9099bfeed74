"""The guides run as they are written, for a confined tenant."""

import os
import re
import subprocess
import sys
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path

import pandas as pd
import pytest

import sparkloom as sl
from tests.jdbc import HAS_JDBC_DRIVER, beeline
from tests.test_docs import FIRST_HOUR, FUNCTIONS, PRODUCTION, ROOT, steps_of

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


def lines_of(text):
    """CPUs round differently, which can move a metric, and swap suspects that are nearly tied."""
    masked = re.sub(r"[-+]?\d+\.\d+|\b[0-9a-f]{32}\b", "<varies>", text)
    return sorted(" ".join(line.split()) for line in masked.rstrip().splitlines())


def follow(page, names):
    for sample, shown in steps_of(page):
        with redirect_stdout(StringIO()) as printed:
            exec(compile(sample, page.name, "exec"), names)
        assert lines_of(printed.getvalue()) == lines_of(shown)


def follow_in_the_shell(loom, address):
    def run(script):
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        environment = {**os.environ, "SPARK_REMOTE": address, "PATH": path}
        return subprocess.run(
            ["sh", "-c", script], env=environment, capture_output=True, text=True, timeout=300
        )

    (nightly, _), (weekly, _), _ = steps = steps_of(PRODUCTION, "sh")
    for script, shown in steps:
        result = run(script)
        assert (result.returncode, lines_of(result.stdout)) == (0, lines_of(shown)), result.stderr
    assert len(pd.read_csv("suspects.csv")) == 20

    # A week in which the new version is no better, and a night of empty tickets.
    loom.model("router:2").set_alias("production")
    kept = run(weekly.splitlines()[-1])
    assert (
        kept.returncode == 0
        and "unclear" in kept.stdout + kept.stderr
        and loom.model("router@production").version == 2
    )
    loom.rollback("router@production")
    loom.spark.sql("INSERT INTO support.tickets VALUES (1001, NULL), (1002, 'Where is my parcel?')")
    failed = run(nightly)
    assert failed.returncode == 9 and "Look at the input" in failed.stdout


def test_a_week_in_production_goes_as_shown(building, monkeypatch):
    monkeypatch.chdir(building.roots["ada"])
    address = building.url("ada")
    with sl.connect(address) as loom:
        messages = pd.read_csv(ROOT / "examples/demo_messages.csv").reset_index(names="id")
        names = {"sl": sl, "loom": loom, "messages": loom.spark.createDataFrame(messages)}
        follow(PRODUCTION, names)
        # Once is enough for so many processes, since a command is a client like any other.
        if not building.is_gateway:
            follow_in_the_shell(loom, address)
        loom.spark.catalog.refreshTable("support.scored")
        assert sorted(row.id for row in loom.spark.table("support.scored").collect()) == list(range(110))

        follow(FUNCTIONS, names)
        # A stock client sends a token without TLS only to this name.
        assert python(STOCK_CLIENT, address.replace("127.0.0.1", "localhost")) == "router:1 False\n"
        # Once is enough for a JVM's start, since the tests of teams use the driver with both servers.
        if HAS_JDBC_DRIVER and not building.is_gateway:
            jdbc = beeline(address, "SELECT route('Stocks fell').model")
            assert jdbc.stdout.split()[-1:] == ["router:1"], jdbc.stderr
        loom.drop_function("route")
        loom.drop_alias("router@production")
        loom.spark.sql("DROP DATABASE support CASCADE")
