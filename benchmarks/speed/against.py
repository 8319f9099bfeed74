"""Sparkloom's rows from the working tree and from a commit, whose clients and servers take turns."""

import os
import statistics
import sys

from benchmarks.speed.agreement import agreement
from benchmarks.speed.turns import Contender, median_ratio, take_turns, turn_ratios
from tests.upgrade.trees import WORKING_TREE, python_path, unpacked


def compare(commit: str, works: list[str], options: list[str]) -> None:
    with unpacked(commit) as tree:
        contenders = {
            name: Contender("on_sparkloom", sys.executable, {**os.environ, "PYTHONPATH": python_path(source)})
            for name, source in (("working-tree", WORKING_TREE), ("commit", tree))
        }
        pairs = [pair for work in works for pair in zip(*take_turns(contenders, work, options), strict=True)]
    print(f"\n| work | contender | seconds | at {commit} | ratio | each turn's ratio | results |")
    print("|---" * 7 + "|")
    for new, old in pairs:
        now, before = statistics.median(new["seconds"]), statistics.median(old["seconds"])
        turns = " ".join(f"{ratio:.2f}" for ratio in turn_ratios(new, old))
        times = f"{now:.1f} | {before:.1f} | {median_ratio(new, old):.2f} | {turns}"
        print(f"| {new['work']} | {new['name']} | {times} | {_results(new, old)} |")


def _results(new: dict, old: dict) -> str:
    if "quality" in new:
        return f"{new['quality']}, was {old['quality']}"
    return agreement(new["outputs"], old["outputs"])
