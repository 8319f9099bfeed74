"""How memory and time grow with the model, the workers and the rows.

Starts its own two-slot server. Memory is each process's peak resident size during a job, from submission to
the stored model. Prints tables in Markdown, and exits with 1 if a ratio is over its limit.
"""

import argparse
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq

import sparkloom as sl
from benchmarks.memory import peak_memory
from benchmarks.serving import stock_server
from tests.servers import until

TINY_BERT = "google/bert_uncased_L-2_H-128_A-2"
DISTILBERT = "distilbert/distilbert-base-uncased"
FLAT = 1.15
_WORDS = np.array(["market", "season", "player", "company", "report", "people", "science", "country"])
_WORDS_PER_ROW = 150


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10_000, help="of 1 KB each, in the smaller table")
    parser.add_argument("--small-model", default=TINY_BERT)
    parser.add_argument("--large-model", default=DISTILBERT)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", sl.TrainingWarning)
    with (
        tempfile.TemporaryDirectory() as name,
        stock_server("local[2]") as (process, url),
        sl.connect(url) as loom,
    ):
        once, tenfold, few = (
            loom.spark.read.parquet(write_rows(Path(name), rows))
            for rows in (arguments.rows, 10 * arguments.rows, 256)
        )
        small, large, results = arguments.small_model, arguments.large_model, {}

        def run(label, model, data, **options):
            task = sl.TextClassification(max_length=16)
            with peak_memory(psutil.Process(process.pid)) as peaks:
                began = time.perf_counter()
                loom.train(model, data, task=task, **{"workers": 2, **options}).wait(progress=False)
                results[label] = peaks
                peaks["seconds"] = time.perf_counter() - began
            print(f"| {label} | {' | '.join(f'{value:.0f}' for value in peaks.values())} |", flush=True)

        print("| Job | Driver MB | Coordinator MB | Largest worker MB | Seconds |\n|---|---|---|---|---|")
        epoch = {"epochs": 1, "batch_size": 64, "strategy": sl.DiLoCo(sync_every=8)}
        rounds = {"max_steps": 4, "batch_size": 4, "strategy": sl.DiLoCo(sync_every=2)}
        # From small to large, since a process keeps memory that it has once used.
        run("warm-up", small, once, **epoch)
        run("rows", small, once, **epoch)
        run("10 x rows", small, tenfold, **epoch)
        for label, data in (("rows", once), ("10 x rows", tenfold)):
            starts = [seconds_to_first_step(loom, small, data) for _ in range(3)]
            results[label]["snapshot"], results[label]["first step"] = np.median(starts, axis=0)
        run("small model, gang", small, few, exchange="gang", **rounds)
        run("small model, waves", small, few, exchange="waves", **rounds)
        run("small model, waves, 8 workers", small, few, workers=8, **rounds)
        run("large model, gang", large, few, exchange="gang", **rounds)
        run("large model, waves", large, few, exchange="waves", **rounds)
    sys.exit(not report(results))


def seconds_to_first_step(loom, model, data):
    """Until `train` returns, which is when the snapshot is made, and from then to the first step."""
    began = time.perf_counter()
    job = loom.train(model, data, task=sl.TextClassification(max_length=16), workers=2, max_steps=10**6)
    submitted = time.perf_counter()
    until(lambda: job.info()["step"], 600)
    seconds = submitted - began, time.perf_counter() - submitted
    job.cancel()
    until(lambda: job.status == "cancelled")
    return seconds


def report(results):
    for label in ("rows", "10 x rows"):
        print(
            "{}: {snapshot:.1f} s for the snapshot, then {first step:.1f} s".format(label, **results[label])
        )
    growths = [
        ("small model, waves, 8 workers", "small model, waves"),
        ("large model, gang", "small model, gang"),
        ("large model, waves", "small model, waves"),
    ]
    checks = [(*growth, measure, FLAT) for growth in growths for measure in ("driver", "coordinator")]
    checks += [("10 x rows", "rows", "seconds", 11), ("10 x rows", "rows", "worker", 1.3)]
    checks += [("10 x rows", "rows", "first step", FLAT)]
    print("\n| Job | Against | Measure | Ratio | Limit |\n|---|---|---|---|---|")
    met = True
    for larger, smaller, measure, limit in checks:
        ratio = results[larger][measure] / results[smaller][measure]
        met &= ratio <= limit
        print(f"| {larger} | {smaller} | {measure} | {ratio:.2f} | {limit} |")
    return met


def write_rows(folder, count):
    random = np.random.default_rng(count)
    words = random.integers(len(_WORDS), size=(count, _WORDS_PER_ROW))
    table = pa.table({"text": [" ".join(_WORDS[row]) for row in words], "label": words[:, 0] % 4})
    # Uncompressed, so that executors copy both of the large tables.
    pq.write_table(table, folder / f"{count}.parquet", compression="none", row_group_size=5000)
    return str(folder / f"{count}.parquet")


if __name__ == "__main__":
    main()
