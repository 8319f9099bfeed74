"""Contenders take turns, so that a machine whose speed drifts slows them alike."""

import json
import statistics
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path

from benchmarks.speed.work import RESULT_MARK, TURN_MARK
from tests.upgrade.trees import WORKING_TREE

# It ends a contender's children too, which would otherwise hold its output open.
_TIME_LIMIT = ["timeout", "4h"]


@dataclass(frozen=True)
class Contender:
    module: str
    python: str
    environment: dict[str, str]


def take_turns(contenders: dict[str, Contender], work: str, options: list[str]) -> list[list[dict]]:
    """Each contender's results. Its output goes to build/speed/WORK-NAME.log."""
    results = {name: [] for name in contenders}
    logs = WORKING_TREE / "build" / "speed"
    logs.mkdir(parents=True, exist_ok=True)
    running = [
        _turns(contender, [f"--work={work}", *options], logs / f"{work}-{name}.log", results[name])
        for name, contender in contenders.items()
    ]
    for _ in zip_longest(*running):
        pass
    return list(results.values())


def turn_ratios(result: dict, other: dict) -> list[float]:
    return [a / b for a, b in zip(result["seconds"], other["seconds"], strict=True)]


def median_ratio(result: dict, other: dict) -> float:
    """Not the ratio of the medians, which may come from a slow turn and a quick one."""
    return statistics.median(turn_ratios(result, other))


def _turns(contender: Contender, options: list[str], log: Path, results: list[dict]) -> Iterator[None]:
    """Fills `results`, and pauses whenever the contender waits for its turn."""
    command = [contender.python, "-m", f"benchmarks.speed.contenders.{contender.module}", *options]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "errors": "replace"}
    with (
        log.open("w", buffering=1) as output,
        subprocess.Popen(
            [*_TIME_LIMIT, *command], cwd=WORKING_TREE, env=contender.environment, stderr=output, **pipes
        ) as process,
    ):
        for line in process.stdout:
            output.write(line)
            if line.startswith(RESULT_MARK):
                results.append(json.loads(line.removeprefix(RESULT_MARK)))
            elif line.startswith(TURN_MARK):
                yield
                print(file=process.stdin, flush=True)
    if process.returncode:
        print(f"{contender.module} failed; see {log}", file=sys.stderr)
