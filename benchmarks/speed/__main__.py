"""Sparkloom beside its peers, in turns. Run alone: python -m benchmarks.speed --data FOLDER"""

import argparse
import json
import os
import statistics
import sys
from importlib.metadata import version
from pathlib import Path

from benchmarks.environments import python_with
from benchmarks.speed.against import compare
from benchmarks.speed.agreement import agreement
from benchmarks.speed.chart import draw
from benchmarks.speed.turns import Contender, median_ratio, take_turns, turn_ratios
from benchmarks.speed.work import WARM_UP_ROWS, WORKS
from tests.upgrade.trees import WORKING_TREE

# From a contender's module to the works that it does.
CONTENDERS = {
    "on_sparkloom": WORKS,
    "bare": ("train", "score", "generate", "uneven"),
    "prefix_loop": ("prompt",),
    "on_llama_cpp": ("prompt",),
    "trainer": ("train", "tune", "lora"),
    "engines": ("score", "embed"),
    "on_spark": ("train", "score"),
    "on_ray": ("train", "score"),
    "on_sparkformers": ("train", "score", "generate"),
}
# What a contender's own environment holds beside torch. The others run in ours.
_PACKAGES = {
    "on_ray": ["ray[data,train]", "accelerate", f"transformers=={version('transformers')}"],
    "on_sparkformers": ["sparkformers==0.4.0"],
}
_ON_LOOPBACK = {
    "SPARK_LOCAL_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "ORT_DISABLE_TELEMETRY": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--works", nargs="+", choices=WORKS, default=WORKS)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--rows", type=int, help="only this many, to see that everything runs")
    parser.add_argument(
        "--only", metavar="TEXT", default="", help="only the table's rows that have this text"
    )
    parser.add_argument("--against", metavar="COMMIT", help="only Sparkloom, in turns with that commit's")
    arguments = parser.parse_args()
    options = [
        f"--data={arguments.data.resolve()}",
        f"--repeats={arguments.repeats}",
        f"--only={arguments.only}",
    ]
    options += [f"--rows={arguments.rows}"] if arguments.rows else []
    if arguments.against:
        compare(arguments.against, arguments.works, options)
        return
    contenders, by_work = {module: _contender(module) for module in arguments.contenders}, {}
    for work in arguments.works:
        able = {module: each for module, each in contenders.items() if work in CONTENDERS[module]}
        by_work[work] = [result for results in take_turns(able, work, options) for result in results]
        _report(work, by_work[work])
        (WORKING_TREE / "build" / "speed.json").write_text(json.dumps(by_work))
    draw(by_work, WORKING_TREE / "build" / "speed.svg")


def _contender(module: str) -> Contender:
    python = sys.executable
    if module in _PACKAGES:
        torch = f"torch=={version('torch').partition('+')[0]}"
        python = python_with(module.removeprefix("on_"), [torch], _PACKAGES[module])
    path = os.pathsep.join([str(Path(python).parent), os.environ["PATH"]])
    own = {"PYSPARK_PYTHON": python, "PYTHONPATH": str(WORKING_TREE), "PATH": path}
    return Contender(module, python, {**os.environ, **_ON_LOOPBACK, **own})


def _report(work: str, results: list[dict]) -> None:
    """Ratios and agreement are against the first contender."""
    print(f"\n| {work} | seconds | ratio | quality | first call, {WARM_UP_ROWS} rows | each run |")
    print("|---" * 6 + "|")
    for result in results:
        seconds, runs = statistics.median(result["seconds"]), " ".join(f"{s:.1f}" for s in result["seconds"])
        quality = result.get("quality") or agreement(result["outputs"], results[0]["outputs"])
        turns = turn_ratios(result, results[0])
        ratio = f"{median_ratio(result, results[0]):.2f} ({min(turns):.2f} to {max(turns):.2f})"
        print(f"| {result['name']} | {seconds:.1f} | {ratio} | {quality} | {result['cold']:.1f} | {runs} |")


if __name__ == "__main__":
    main()
