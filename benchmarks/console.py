"""How long the console's pages take with a crowded store. Run alone: python -m benchmarks.console"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import sparkloom as sl
from benchmarks.crowded_store import BUSIEST, fill
from benchmarks.listings import run_real_jobs
from sparkloom_protos.v1.jobs_pb2 import LogLine, Round
from sparkloom_server.store.layout import owner_folder
from sparkloom_server.store.store import Store
from tests.client.ui.browsing import Ui, chromium, signed_in
from tests.servers import TRUSTING, Server, running
from tests.topics import topic_rows

TENANT, ROUNDS, LOG_LINES = "support", 5000, 2000
SETTINGS = {
    "admins": TENANT,
    "endpoint.big.url": "http://127.0.0.1:9/v1",
    "endpoint.big.model": "never called",
}
DRAWN = "new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))"


def lengthen(store, job_id):
    """Gives a real job the history and the log of a long one."""
    history, log = (f"{owner_folder(TENANT)}/{kind}/{job_id}.json" for kind in ("history", "logs"))
    real = store.read_json(history, list[Round])
    rounds = [Round.FromString(real[number % len(real)].SerializeToString()) for number in range(ROUNDS)]
    for number, each in enumerate(rounds, 1):
        each.step = 10 * number
    store.write_json(history, rounds)
    text = "UserWarning: a line of about the length that a library's warning or a traceback has " * 2
    lines = [LogLine(number=n + 1, at=time.time(), source="worker 0", text=text) for n in range(LOG_LINES)]
    store.write_json(log, lines)


def pages(loom, long_job):
    trained = [job.id for job in loom.jobs(kind="train", status="succeeded", limit=6)]
    [failed], latest = loom.jobs(status="failed", limit=1), loom.model(BUSIEST).version
    return {
        "Jobs": "jobs",
        "Jobs, filtered and searched": "jobs?status=failed&search=spam",
        "A job": f"jobs/{failed.id}",
        f"A job of {ROUNDS:,} rounds": f"jobs/{long_job}",
        "Its examples": f"jobs/{long_job}/examples",
        f"Its log of {LOG_LINES:,} lines": f"jobs/{long_job}/logs",
        "Six jobs side by side": "compare?" + "&".join(f"job={each}" for each in trained),
        "Cancel": f"jobs/{failed.id}/cancel",
        "Resume": f"jobs/{failed.id}/resume",
        "Models": "models",
        f"A model of {latest} versions": f"models/{BUSIEST}",
        "Its latest version, with its lineage": f"models/{BUSIEST}/{latest}",
        "A version with a confusion matrix": "models/topics/1",
        "Promote": f"models/{BUSIEST}/{latest}/promote",
        "Roll back": f"models/{BUSIEST}/aliases/production/rollback",
        "Functions": "functions",
        "Endpoints": "endpoints",
        "Usage of 30 days": "usage",
        "Usage of 365 days": "usage?days=365",
        "Cluster": "admin",
        "Every tenant's jobs": "admin/jobs",
        "Every tenant's usage": "admin/usage",
    }


def load(page, path):
    page.goto("about:blank")
    began = time.perf_counter()
    status = page.goto(path).status
    page.evaluate(DRAWN)
    seconds = time.perf_counter() - began
    assert status == 200, path
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=10_000)
    parser.add_argument("--versions", type=int, default=1000)
    parser.add_argument("--repeats", type=int, default=9)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        server = Server(folder, conf=TRUSTING | {f"spark.sparkloom.{k}": v for k, v in SETTINGS.items()})
        with running(server), sl.connect(url := f"{server.url}/;user_id={TENANT}") as loom:
            run_real_jobs(loom, Path(folder))
            (model := loom.model("topics:1")).evaluate(topic_rows(60))
        fill(server.store, TENANT, jobs=arguments.jobs, versions=arguments.versions)
        store = Store(str(server.store))
        lengthen(store, model.job_id)
        with (
            running(server),
            sl.connect(url) as loom,
            Ui(url, "--no-browser", "-q") as ui,
            chromium() as browser,
        ):
            page = signed_in(browser, ui)
            print("| Page | First load, ms | Median, ms | Slowest, ms |\n|---|---|---|---|")
            for name, path in pages(loom, model.job_id).items():
                times = [1000 * load(page, path) for _ in range(1 + arguments.repeats)]
                print(f"| {name} | {times[0]:.0f} | {statistics.median(times):.0f} | {max(times):.0f} |")


if __name__ == "__main__":
    main()
