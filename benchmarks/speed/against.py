"""Sparkloom's rows from the working tree and from a commit, whose clients and servers take turns."""

import json
import os
import statistics
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.speed.agreement import agreement
from benchmarks.speed.work import RESULT_MARK, TURN_MARK
from tests.upgrade.trees import WORKING_TREE, python_path, unpacked

_LOG = WORKING_TREE / "build" / "against.log"


def compare(commit: str, options: list[str]) -> None:
    ours, theirs = [], []
    _LOG.write_text("")
    with unpacked(commit) as tree:
        for _ in zip(_turns(WORKING_TREE, options, ours), _turns(tree, options, theirs), strict=True):
            pass
    print(f"\n| work | contender | seconds | at {commit} | ratio | each turn's ratio | results |")
    print("|---" * 7 + "|")
    for new, old in zip(ours, theirs, strict=True):
        now, before = statistics.median(new["seconds"]), statistics.median(old["seconds"])
        turns = " ".join(f"{a / b:.2f}" for a, b in zip(new["seconds"], old["seconds"], strict=True))
        times = f"{now:.1f} | {before:.1f} | {now / before:.2f} | {turns}"
        print(f"| {new['work']} | {new['name']} | {times} | {_results(new, old)} |")


def _turns(tree: Path, options: list[str], results: list[dict]) -> Iterator[None]:
    """Fills `results`, and pauses before each timed call."""
    command = [sys.executable, "-m", "benchmarks.speed.contenders.on_sparkloom", "--in-turns", *options]
    environment = {**os.environ, "PYTHONPATH": python_path(tree)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        _LOG.open("a") as log,
        subprocess.Popen(command, cwd=WORKING_TREE, env=environment, stderr=log, **pipes) as process,
    ):
        for line in process.stdout:
            if line.startswith(RESULT_MARK):
                results.append(json.loads(line.removeprefix(RESULT_MARK)))
            elif line.startswith(TURN_MARK):
                yield
                print(file=process.stdin, flush=True)
    if process.returncode:
        sys.exit(f"The Sparkloom in {tree} failed; see {_LOG}")


def _results(new: dict, old: dict) -> str:
    if "quality" in new:
        return f"{new['quality']}, was {old['quality']}"
    return agreement(new["outputs"], old["outputs"])
