"""From connect("local") to a prediction, in turns with a commit: python -m benchmarks.first_prediction"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from filelock import FileLock

from benchmarks.speed.work import TINY_BERT
from sparkloom_server.store.cache import cache_root
from tests.upgrade.trees import LAST_RELEASE, WORKING_TREE, python_path, unpacked

TRAINING = f"""
from sparkloom import TextClassification, connect
with connect("local") as loom:
    rows = [{{"text": f"row {{number}}", "label": number % 2}} for number in range(16)]
    loom.train("{TINY_BERT}", rows, task=TextClassification(), name="tiny", epochs=1).wait(progress=False)
"""
PREDICTING = """
import time
from sparkloom import connect
began = time.perf_counter()
with connect("local") as loom:
    connected = time.perf_counter()
    loom.model("tiny").predict(["Stocks fell"])
    print(connected - began, time.perf_counter() - began)
"""


def run(program: str, tree: Path, store: Path) -> list[float]:
    environment = {**os.environ, "PYTHONPATH": python_path(tree), "SPARKLOOM_STORE": str(store)}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    command = [sys.executable, "-W", "ignore", "-c", program]
    printed = subprocess.check_output(command, env=environment, text=True, timeout=600)
    # Until the server's last processes have ended, and any new class archive is written.
    time.sleep(3)
    with FileLock(cache_root() / "classes" / "lock"):
        return list(map(float, printed.split()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", metavar="COMMIT", default=LAST_RELEASE)
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    with unpacked(arguments.against) as earlier, tempfile.TemporaryDirectory() as folder:
        sides = [(WORKING_TREE, Path(folder, "ours")), (earlier, Path(folder, "theirs"))]
        for side in sides:
            run(TRAINING, *side)
        turns = [[run(PREDICTING, *side) for side in sides] for _ in range(arguments.repeats)]
    print(f"| Until | Seconds | At {arguments.against[:7]} | Ratio |\n|---|---|---|---|")
    for step, name in enumerate(("`connect` returns", "The first prediction")):
        ours, theirs = (statistics.median(turn[side][step] for turn in turns) for side in (0, 1))
        print(f"| {name} | {ours:.1f} | {theirs:.1f} | {ours / theirs:.2f} |")


if __name__ == "__main__":
    main()
