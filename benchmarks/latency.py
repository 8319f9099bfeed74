"""How long the small things take. Run alone: python -m benchmarks.latency --data FOLDER"""

import argparse
import os
import statistics
import tempfile
import time
from pathlib import Path

import psutil

import sparkloom as sl
from benchmarks import data_sets
from benchmarks.memory import peak_memory
from benchmarks.speed.work import TINY_BERT


def seconds_for(action) -> float:
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def start_endless_job(loom, rows):
    """Returns once the server has reported a step, which lags the step by up to a heartbeat."""
    job = loom.train(TINY_BERT, rows, task=sl.TextClassification(), workers=2, batch_size=16, max_steps=10**6)
    while not job.info()["step"]:
        time.sleep(0.1)
    return job


def seconds_to_first_step(loom, rows) -> float:
    loom.train(TINY_BERT, rows[:8], task=sl.TextClassification(), workers=2, max_steps=1).wait(progress=False)
    began = time.perf_counter()
    job = start_endless_job(loom, rows)
    seconds = time.perf_counter() - began
    job.cancel()
    while job.status != "cancelled":
        time.sleep(0.1)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    rows, repeats = data_sets.ag_news(arguments.data), range(arguments.repeats)
    # Numbered, since a text that repeats is scored once.
    texts = [f"{number} {rows[number % 2000]['text']}" for number in range(20_000)]
    results, peaks = {}, {}
    with tempfile.TemporaryDirectory() as os.environ["SPARKLOOM_STORE"], sl.connect("local") as loom:
        job = loom.train(TINY_BERT, rows[:64], task=sl.TextClassification(), name="tiny", workers=1, epochs=3)
        model = job.wait(progress=False)
        model.predict(texts[:100])
        results["predict on one row"] = [seconds_for(lambda: model.predict(texts[:1])) for _ in range(30)]
        for count in (2000, 20_000):
            scored = texts[:count]
            with peak_memory(psutil.Process()) as peaks[count]:
                results[f"score {count:,} rows"] = [
                    seconds_for(lambda rows=scored: model.predict(rows)) for _ in repeats
                ]
        results["submit to first step"] = [seconds_to_first_step(loom, rows[:1800]) for _ in repeats]
    print("| | median seconds |\n|---|---|")
    for name, seconds in results.items():
        print(f"| {name} | {statistics.median(seconds):.2f} |")
    for count, peak in peaks.items():
        print(f"Scoring {count:,} rows took {peak['worker']:.0f} MB in the largest worker.")


if __name__ == "__main__":
    main()
