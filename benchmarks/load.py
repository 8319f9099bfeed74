"""Twenty clients of five tenants submit, poll, predict and cancel on one loopback server.

Run `python -m benchmarks.load` in the checkout, alone on the machine. It exits with 1 if a goal is missed.
"""

import argparse
import random
import re
import socket
import sys
import tempfile
import threading
import time
import urllib.request
import warnings
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np

import sparkloom as sl
from sparkloom_server.store.store import Store
from sparkloom_server.tokens import Tokens
from tests.servers import TRUSTING, serving, until
from tests.topics import tiny_encoder, topic_rows
from tests.upgrade.trees import WORKING_TREE, python_path, unpacked

SLOTS = 2
STEPS_A_ROUND = 20
STATUS_GOAL_SECONDS = 0.3
# Of the last third of the run over the third before it.
MEMORY_GROWTH_GOAL = 0.10
# For the jobs that are still queued when the time is up.
SETTLING_SECONDS = 600
TEXTS = [row["text"] for row in topic_rows(8, seed=1)]


def train(loom, steps, workers):
    return loom.train(
        tiny_encoder().as_uri(),
        topic_rows(96),
        task=sl.TextClassification(),
        max_steps=steps,
        workers=workers,
        strategy=sl.FedAvg(sync_every=STEPS_A_ROUND),
    )


class Monitor:
    """Samples, in the background, whether every slot runs a task, and the driver's memory."""

    def __init__(self, server, metrics_port):
        self.every_slot_busy = False
        self.megabytes = []
        self._url = f"http://127.0.0.1:{metrics_port}/metrics"
        self._driver = [
            *server.descendants("SparkSubmit"),
            *server.descendants("sparkloom_server.coordinator"),
        ]

    def run(self, done):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        while not done.wait(0.5):
            with opener.open(self._url, timeout=30) as page:
                busy = re.search(r"^sparkloom_slots_busy (\S+)", page.read().decode(), re.MULTILINE)
            self.every_slot_busy = float(busy[1]) >= SLOTS
            self.megabytes.append([process.memory_info().rss / 1e6 for process in self._driver])


class Client:
    def __init__(self, loom, seed, expected, monitor):
        self.loom, self._expected, self._monitor = loom, expected, monitor
        self._chance = random.Random(seed)
        self.jobs, self.cancelled, self.errors = [], set(), []
        self.done = Counter()
        self.status_seconds, self.predict_seconds = [], []
        self._has_unfinished_job = False

    def run(self, deadline, watched):
        """Until it has a job of its own, it polls `watched`."""
        while time.monotonic() < deadline:
            action = self._chance.choices(("poll", "predict", "submit", "cancel"), (94, 2, 3, 1))[0]
            if action == ("submit" if self._has_unfinished_job else "cancel"):
                action = "poll"
            try:
                if action == "poll":
                    self.poll(self.jobs[-1] if self.jobs else watched)
                else:
                    getattr(self, action)()
                self.done[action] += 1
            except Exception as error:
                self.errors.append(f"{action}: {type(error).__name__}: {error}")
            time.sleep(self._chance.uniform(0.25, 0.75))

    def poll(self, job):
        busy, began = self._monitor.every_slot_busy, time.perf_counter()
        self._has_unfinished_job = job.status in ("queued", "running")
        if busy:
            self.status_seconds.append(time.perf_counter() - began)

    def predict(self):
        began = time.perf_counter()
        labels = [each["label"] for each in self.loom.model("tenant-0/shared").predict(TEXTS)]
        self.predict_seconds.append(time.perf_counter() - began)
        if labels != self._expected:
            raise ValueError(f"the labels are {labels}, not {self._expected}")

    def submit(self):
        self.jobs.append(train(self.loom, STEPS_A_ROUND, self._chance.choice((1, SLOTS))))
        self._has_unfinished_job = True

    def cancel(self):
        self.cancelled.add(self.jobs[-1].id)
        self.jobs[-1].cancel()

    def lost_jobs(self, deadline):
        """Those that are not listed, or that ended neither with a model nor at the client's wish."""
        listed = {job.id for job in self.loom.jobs()}
        for job in self.jobs:
            try:
                job.wait(timeout=max(1, deadline - time.monotonic()), progress=False)
            except sl.SparkloomError as error:
                if not (isinstance(error, sl.JobCancelledError) and job.id in self.cancelled):
                    yield f"{job.id}: {error}"
            if job.id not in listed:
                yield f"{job.id} is not listed"


def seconds_to_first_step(loom, long):
    """Submitted just as the long job's turn begins, which makes the wait longest."""
    step = long.info().get("step", 0)
    until(lambda: long.status == "running" and long.info().get("step", 0) > step, 300)
    began = time.monotonic()
    job = train(loom, STEPS_A_ROUND, SLOTS)
    until(lambda: job.info().get("step"), 300)
    seconds = time.monotonic() - began
    job.wait(timeout=300, progress=False)
    return job, seconds


def measure(server, metrics_port, arguments, resources):
    """Gives each goal as whether it is met, and what was seen."""
    tokens = [Tokens(Store(str(server.store))).create(f"tenant-{n}")[0] for n in range(arguments.tenants)]
    urls = [f"{server.url}/;token={tokens[n % len(tokens)]}" for n in range(arguments.clients)]
    looms = [resources.enter_context(sl.connect(url)) for url in urls]
    first = looms[0].train(
        tiny_encoder().as_uri(), topic_rows(96), task=sl.TextClassification(), name="shared"
    )
    shared = first.wait(timeout=300, progress=False)
    shared.share("*")
    expected = [each["label"] for each in shared.predict(TEXTS)]
    long = train(looms[0], 10**8, SLOTS)
    short = [seconds_to_first_step(loom, long) for loom in looms[1 : arguments.tenants]]
    watched = [first, *(job for job, _ in short)]

    monitor, done = Monitor(server, metrics_port), threading.Event()
    clients = [Client(loom, seed, expected, monitor) for seed, loom in enumerate(looms)]
    step_before, deadline = long.info()["step"], time.monotonic() + arguments.seconds
    with ThreadPoolExecutor(len(clients) + 1) as pool:
        watching = pool.submit(monitor.run, done)
        runs = [pool.submit(each.run, deadline, watched[n % len(tokens)]) for n, each in enumerate(clients)]
        time.sleep(arguments.seconds)
        done.set()
        steps, long_status = [each["step"] for each in long.history()], long.status
        long.cancel()
        for run in (watching, *runs):
            run.result()
    lost = [job for each in clients for job in each.lost_jobs(deadline + SETTLING_SECONDS)]
    if long_status == "failed" or steps != list(range(STEPS_A_ROUND, steps[-1] + 1, STEPS_A_ROUND)):
        lost.append(f"the long job is {long_status}, or its history has a gap")

    errors = [error for each in clients for error in each.errors]
    status = [seconds for each in clients for seconds in each.status_seconds] or [float("nan")]
    _, middle, last = (part.mean(axis=0) for part in np.array_split(np.array(monitor.megabytes), 3))
    growth, starts = last.sum() / middle.sum() - 1, [round(seconds, 1) for _, seconds in short]
    print(f"calls: {dict(sum((each.done for each in clients), Counter()))}")
    print(f"the long job took {steps[-1] - step_before} steps meanwhile")
    # A session's first prediction also starts its Python workers.
    for name, calls in {"first": slice(1), "later": slice(1, None)}.items():
        if predicts := [seconds for each in clients for seconds in each.predict_seconds[calls]]:
            print(f"{name} predictions: median {np.median(predicts):.1f} s, longest {max(predicts):.1f} s")
    return [
        (not errors, f"{len(errors)} unexpected error(s) {errors[:5]}"),
        (not lost, f"{len(lost)} of {sum(len(each.jobs) for each in clients) + 1} job(s) lost {lost[:5]}"),
        (
            np.percentile(status, 95) < STATUS_GOAL_SECONDS,
            f"status with every slot busy: median {np.median(status) * 1000:.0f} ms, "
            f"p95 {np.percentile(status, 95) * 1000:.0f} ms, of {len(status)}",
        ),
        (
            max(starts) < 2 * arguments.checkpoint_seconds,
            f"a short job's first step came after {starts} s; two checkpoint intervals are "
            f"{2 * arguments.checkpoint_seconds:g} s",
        ),
        (
            growth < MEMORY_GROWTH_GOAL,
            f"driver memory (JVM, coordinator): {middle.round()} MB in the middle third, {last.round()} "
            f"in the last, {growth:+.1%}",
        ),
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=300)
    parser.add_argument("--clients", type=int, default=20)
    parser.add_argument("--tenants", type=int, default=5)
    parser.add_argument("--checkpoint-seconds", type=float, default=30)
    parser.add_argument("--server-of", metavar="COMMIT", help="run that commit's server, to compare with")
    arguments = parser.parse_args()
    if not 2 <= arguments.tenants <= arguments.clients or arguments.seconds < 5:
        parser.error("it takes two tenants or more, a client for each, and at least 5 seconds")
    # The jobs are too short to learn much, on purpose.
    warnings.simplefilter("ignore", sl.TrainingWarning)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        metrics_port = listener.getsockname()[1]
    conf = {
        **TRUSTING,
        "spark.sparkloom.authentication": "tokens",
        "spark.sparkloom.checkpointSeconds": arguments.checkpoint_seconds,
        "spark.sparkloom.metricsPort": metrics_port,
        # The JVM as it is deployed, and not as tests trim it.
        "spark.driver.extraJavaOptions": "",
    }
    with ExitStack() as resources:
        folder = resources.enter_context(tempfile.TemporaryDirectory())
        tree = resources.enter_context(unpacked(arguments.server_of)) if arguments.server_of else WORKING_TREE
        env = {"PYTHONPATH": python_path(tree)}
        server = resources.enter_context(serving(folder, master=f"local[{SLOTS}]", conf=conf, env=env))
        goals = measure(server, metrics_port, arguments, resources)
    for met, seen in goals:
        print(f"{'met   ' if met else 'MISSED'} {seen}")
    return int(not all(met for met, _ in goals))


if __name__ == "__main__":
    sys.exit(main())
