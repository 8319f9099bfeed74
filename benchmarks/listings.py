"""How long listings take in a crowded store. Run alone: python -m benchmarks.listings"""

import argparse
import statistics
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import sparkloom as sl
from benchmarks.crowded_store import BUSIEST, fill
from benchmarks.latency import seconds_for
from tests.servers import Server, running
from tests.topics import tiny_encoder, topic_rows

PAGE = {"page": {"size": 50}}
QUERIES = {
    "No work: the server's version": {"server": {}},
    "50 jobs": {"jobs": PAGE},
    "50 failed jobs": {"jobs": PAGE | {"status": ["failed"]}},
    "50 scoring jobs": {"jobs": PAGE | {"kind": "score"}},
    "50 jobs by a search": {"jobs": PAGE | {"search": "Spam"}},
    "The queue": {"jobs": PAGE | {"queue": True}},
    "50 versions": {"models": PAGE},
    "50 names": {"models": PAGE | {"latest": True}},
    "50 versions of one name": {"models": PAGE | {"name": BUSIEST, "newest_first": True}},
    "50 versions by a search": {"models": PAGE | {"search": "Spam"}},
    "A model by its alias": {"model": {"name": BUSIEST, "alias": "production"}},
    "All aliases": {"aliases": {}},
    "50 functions": {"functions": PAGE},
    "What is stored": {"storage": {}},
}


def run_real_jobs(loom, folder):
    """One that stores a model, one that fails with its checkpoint kept, and one that scores."""
    rows, usual = topic_rows(240), {"task": sl.TextClassification(), "workers": 1, "validation": 0.1}
    model = loom.train(tiny_encoder().as_uri(), rows, name="topics", **usual).wait(progress=False)
    with suppress(sl.TrainingError):
        loom.train(model, rows, optimizer=sl.SGD(lr=1e30), max_grad_norm=0, **usual).wait(progress=False)
    keyed = [{"id": number, **row} for number, row in enumerate(rows)]
    loom.score(model, keyed, key="id", to=folder / "scored").wait(progress=False)
    return model.owner


def measure(loom, repeats):
    job, model = loom.jobs(limit=1)[0], loom.model(f"{BUSIEST}:1")
    queries = QUERIES | {
        "A job by a prefix of its id": {"job": {"id": job.id[:12]}},
        "The versions trained from one": {"models": PAGE | {"parent": {"id": model.id}}},
    }
    print("| Query | First call, ms | Median, ms |\n|---|---|---|")
    for name, query in queries.items():
        first, *later = (
            seconds_for(lambda query=query: loom._link.query(**query)) for _ in range(1 + repeats)
        )
        print(f"| {name} | {1000 * first:.0f} | {1000 * statistics.median(later):.0f} |")
    for listing in (loom.jobs, loom.models):
        print(f"loom.{listing.__name__}() gives them all in {seconds_for(listing):.1f} s.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=10_000)
    parser.add_argument("--versions", type=int, default=1000)
    parser.add_argument("--repeats", type=int, default=9)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        server = Server(folder)
        with running(server), sl.connect(server.url) as loom:
            tenant = run_real_jobs(loom, Path(folder))
        fill(server.store, tenant, jobs=arguments.jobs, versions=arguments.versions)
        began = time.perf_counter()
        with running(server), sl.connect(server.url) as loom:
            loom.endpoints()
            print(f"The server answered {time.perf_counter() - began:.1f} s after it was started.")
            measure(loom, arguments.repeats)


if __name__ == "__main__":
    main()
