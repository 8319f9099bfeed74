"""The Python samples of the last release's manual, on the working tree's client and server.

`make test-upgrade` runs this, since it needs git's history.
"""

import os
import subprocess
import sys

import pytest

import sparkloom as sl
from tests.test_docs import samples_of
from tests.topics import topic_rows
from tests.upgrade.trees import LAST_RELEASE, WORKING_TREE, unpacked

GUIDE = "docs/first-hour.md"


def pages_with_samples():
    command = ["git", "grep", "--name-only", "^```python$", LAST_RELEASE, "--", "README.md", "docs"]
    found = subprocess.run(command, cwd=WORKING_TREE, stdout=subprocess.PIPE, text=True, check=True)
    return [line.partition(":")[2] for line in found.stdout.splitlines()]


@pytest.fixture(scope="module")
def manual():
    with unpacked(LAST_RELEASE, ["README.md", "docs", "examples"]) as tree:
        yield tree


@pytest.mark.parametrize("page", [page for page in pages_with_samples() if page != GUIDE])
def test_samples_run(page, manual, loom, topics, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    news = loom.spark.createDataFrame([tuple(row.values()) for row in topic_rows(30)], ["body", "topic"])
    news.createOrReplaceTempView("news")
    names = {"sl": sl, "loom": loom, "news": news, "__name__": "__main__"}
    before = {job.id for job in loom.jobs()}
    for sample in samples_of(manual / page):
        exec(compile(sample, page, "exec"), names)
    assert {job.status for job in loom.jobs() if job.id not in before} <= {"succeeded"}


def test_the_guide_runs(manual, server):
    """In a process and a namespace of its own, so that it has only what its reader has."""
    run = subprocess.run(
        [sys.executable, "-c", "".join(samples_of(manual / GUIDE))],
        cwd=manual,
        env={**os.environ, "SPARK_REMOTE": f"{server.url}/;user_id=reader"},
        capture_output=True,
        text=True,
        timeout=500,
    )
    assert run.returncode == 0, run.stderr
    assert run.stdout.split()[-1] == "delivery"
