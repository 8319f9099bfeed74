"""A scoring job beside transform and write, at two sizes, and with kills: python -m benchmarks.scoring"""

import argparse
import statistics
import tempfile
import time
import uuid
from pathlib import Path

import psutil

import sparkloom as sl
from benchmarks.memory import peak_memory
from tests.faults import scoring
from tests.servers import TRUSTING, serving, until
from tests.topics import tiny_classifier


def timed(run):
    began = time.perf_counter()
    result = run()
    return time.perf_counter() - began, result


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    conf = {**TRUSTING, "spark.sparkloom.checkpointSeconds": "5", "spark.driver.extraJavaOptions": ""}
    with (
        tempfile.TemporaryDirectory() as folder,
        serving(
            folder, master="local-cluster[2,1,1024]", conf=conf | {"spark.executor.extraJavaOptions": ""}
        ) as server,
        sl.connect(server.url) as loom,
    ):
        model = loom.upload(tiny_classifier(), name="tiny", progress=False)

        def start(rows):
            to = Path(folder, uuid.uuid4().hex)
            return loom.score(model, scoring.texts(loom.spark, rows, 2), to=to, key="id", logits=True), to

        def score(rows):
            job, to = start(rows)
            job.wait(progress=False)
            return to

        def transform(rows):
            to, scored = (
                Path(folder, uuid.uuid4().hex),
                model.transform(scoring.texts(loom.spark, rows, 2), logits=True),
            )
            scored.select("id", "prediction").write.parquet(str(to))
            return to

        for warm_up in (score, transform):
            warm_up(5000)
        medians = {}
        for name, run, rows in (
            ("A job, on a tenth of the rows", score, arguments.rows // 10),
            ("A job", score, arguments.rows),
            ("transform and write", transform, arguments.rows),
        ):
            with peak_memory(psutil.Process(server.process.pid)) as memory:
                runs = [timed(lambda: run(rows)) for _ in range(arguments.repeats)]  # noqa: B023
            medians[name] = statistics.median(seconds for seconds, _ in runs)
            peaks = {role: round(size) for role, size in memory.items()}
            print(f"{name}: {medians[name]:.1f} s. The largest processes, in MB: {peaks}", flush=True)
        expected = scoring.logits_in(runs[-1][1])

        job, to = start(arguments.rows)
        for share, victim in ((0.15, "executor"), (0.4, "server"), (0.7, "executor")):
            until(lambda: job.info()["step"] > share * arguments.rows, 600)  # noqa: B023
            print(f"Killing the {victim} at row {job.info()['step']:,}", flush=True)
            if victim == "server":
                server.kill()
                server.start()
            else:
                server.descendants("CoarseGrainedExecutorBackend")[0].kill()
        job.wait(progress=False)
        scoring.assert_same(to, expected)
        print(
            f"Each of {len(expected):,} keys is there once, with the undisturbed prediction.",
            *job.notes,
            sep="\n",
        )


if __name__ == "__main__":
    main()
