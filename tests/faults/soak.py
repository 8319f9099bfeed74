"""Runs jobs while it kills and freezes processes, and cancels queries: python -m tests.faults.soak"""

import argparse
import glob
import itertools
import os
import random
import tempfile
import threading
import time
import warnings
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil
import torch

import sparkloom as sl
from tests.faults import scoring
from tests.faults.queries import computing_runners, endless_generation, interrupted_afterwards
from tests.faults.recipe import CONF, TOLERANCE, Outcome, train, weights_of
from tests.server.tasks.text.text_models import causal
from tests.servers import has_ended, serving, serving_through_gateway, until

# Each as a job's name, its workers and its exchange.
_KINDS = [("two", 2, "gang"), ("two", 2, "waves"), ("three", 3, "auto")]
_STUCK_SECONDS = 400
_SCORED_ROWS = 40_000
_MARK = "SOAK_FOLDER"
_SLOTS = 2


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--gateway", action="store_true", help="before a stock server, in place of the plugin"
    )
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", sl.TrainingWarning)
    began = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="soak-") as name:
        scratch = Path(name) / "tmp"
        scratch.mkdir()
        env = {_MARK: name, "TMPDIR": str(scratch), "SPARKLOOM_CACHE": f"{name}/cache"}
        env["JAVA_TOOL_OPTIONS"] = f"-Djava.io.tmpdir={scratch}"
        # The collector runs every second, and takes all that it believes unneeded.
        conf = {**CONF, "spark.sparkloom.retentionHours": "0", "spark.sparkloom.checkpointSeconds": "1"}
        conf["spark.sparkloom.stallSeconds"] = "15"
        daemon = {key: value for key, value in conf.items() if not key.startswith("spark.sparkloom.")}
        start = (
            partial(serving_through_gateway, conf=daemon, own_conf=dict(conf.items() - daemon.items()))
            if arguments.gateway
            else partial(serving, conf=conf)
        )
        with start(name, env=env) as server, sl.connect(server.url) as loom:
            faults, recoveries = soak(server, loom, arguments.jobs, random.Random(arguments.seed))
            with suppress(AssertionError):
                until(lambda: not litter_in(server.store), 90)
            assert not litter_in(server.store), litter_in(server.store)
        until(lambda: not processes_of(name), 30)
        # All servers of a user share the folders of the model processes' and the reporters' sockets.
        for kind in ("models", "meters"):
            with suppress(OSError):
                (scratch / f"sparkloom-{kind}-{os.getuid()}").rmdir()
        left = [path for path in scratch.rglob("*") if not path.is_dir() or path.name.startswith("sparkloom")]
        assert not left, f"Temporary files are left: {left}"
    print(
        f"{arguments.jobs} jobs gave the undisturbed results in {time.monotonic() - began:.0f} s. "
        f"Faults: {dict(faults)}. Recoveries: {recoveries}. No process or temporary file is left."
    )


def soak(server, loom, count, chance):
    expected = {name: Outcome(train(loom, name=name, workers=workers)) for name, workers, _ in _KINDS[1:]}
    outputs = (server.folder / f"scored-{number}" for number in itertools.count())

    def score():
        rows, to = scoring.texts(loom.spark, _SCORED_ROWS), next(outputs)
        return loom.score("two:1", rows, to=to, key="id", logits=True)

    score().wait(timeout=_STUCK_SECONDS, progress=False)
    predictions = scoring.logits_in(server.folder / "scored-0")
    restarts = ("gateway", "gateway") if hasattr(server, "upstream") else ("coordinator", "server")
    slow_kills = [restarts[0]] * max(1, count // 6) + [restarts[1]] * max(1, count // 15)
    victims = [*slow_kills, *["worker"] * count][:count]
    chance.shuffle(victims)
    jobs, faults, finished = [], Counter(), threading.Event()
    gpt, stopped = loom.upload(causal(), name="gpt"), []
    model_faults = [
        ("frozen", "runner"),
        ("killed", "supervisor"),
        ("frozen", "supervisor"),
        ("killed", "runner"),
    ]
    with ThreadPoolExecutor(1) as pool:
        watcher = pool.submit(check_models_as_they_appear, server.url, expected, finished)
        try:
            for victim in victims:
                name, workers, exchange = chance.choice(_KINDS)
                scores = len(jobs) % 3 == 2
                jobs.append(score() if scores else train(loom, name=name, workers=workers, exchange=exchange))
                if scores:
                    how, part = model_faults[len(jobs) // 3 % len(model_faults) - 1]
                    stopped.append(harm_model_process(server, how, part, chance))
                    faults[f"{how} {part}"] += 1
                elif len(jobs) % 3 == 1:
                    cancel_a_query(server, loom, gpt, chance)
                    faults["cancelled query"] += 1
                time.sleep(chance.uniform(0, 3))
                kill(server, victim, chance)
                faults[f"killed {victim}"] += 1
                print(f"Job {len(jobs)}: {jobs[-1].name}; killed: {victim}", flush=True)
                until(lambda: answers(loom), _STUCK_SECONDS)
                # The next fault finds one job in the queue or just started, and one further on.
                if len(jobs) > 1:
                    jobs[-2].wait(timeout=_STUCK_SECONDS, progress=False)
            jobs[-1].wait(timeout=_STUCK_SECONDS, progress=False)
        finally:
            finished.set()
    watcher.result()
    until(lambda: all(map(has_ended, stopped)))
    until(lambda: not server.busy_runners())
    assert len(server.model_processes()[1:]) <= _SLOTS
    for job in jobs:
        if isinstance(job, sl.ScoringJob):
            scoring.assert_same(Path(job.output.removeprefix("file:")), predictions)
        else:
            Outcome(job).assert_same(expected[job.name])
    # None was lost, and none was published twice.
    assert (len(loom.jobs()), len(loom.models())) == (
        count + len(expected) + 1,
        count - count // 3 + len(expected) + 1,
    )
    return faults, sum("Continuing from" in note for job in jobs for note in job.notes)


def kill(server, victim, chance):
    if victim in ("server", "gateway"):
        server.kill()
        server.start()
        return
    with suppress(psutil.NoSuchProcess):
        workers = getattr(server, "upstream", server).workers
        chance.choice(until(workers if victim == "worker" else server.coordinators)).kill()


def harm_model_process(server, how, part, chance):
    """Its supervisor, or a runner, while rows are being scored. Nobody lets a frozen one go on."""
    runner = chance.choice(until(server.busy_runners, _STUCK_SECONDS))
    victim = runner if part == "runner" else server.model_processes()[0]
    with suppress(psutil.NoSuchProcess):
        victim.kill() if how == "killed" else victim.suspend()
    return victim


def cancel_a_query(server, loom, gpt, chance):
    """It would run for many minutes."""
    with interrupted_afterwards(endless_generation(loom.spark, gpt, chance.randint(1, _SLOTS))):
        computing_runners(server, 1)
        time.sleep(chance.uniform(0, 3))


def answers(loom):
    with suppress(sl.UnreachableError):
        return loom.jobs()
    return None


def check_models_as_they_appear(url, expected, finished):
    checked = set()
    with sl.connect(url) as loom:
        while not finished.wait(0.2):
            with suppress(sl.UnreachableError):
                for model in loom.models():
                    if model.name in expected and (model.name, model.version) not in checked:
                        weights = expected[model.name].weights
                        torch.testing.assert_close(weights_of(model), weights, rtol=0, atol=TOLERANCE)
                        checked.add((model.name, model.version))
    assert checked


def litter_in(store):
    """All but records and the files of models, of which each has one folder."""
    models = len(list(store.glob("owners/*/models/*.json")))
    # Path.glob raises if the collector removes a folder on its way.
    drafts = glob.glob("owners/**/.draft-*", root_dir=store, recursive=True)  # noqa: PTH207
    spare = list(store.glob("owners/*/files/*"))[models:]
    return [*store.glob("owners/*/work/*"), *store.glob("owners/*/snapshots/*"), *drafts, *spare]


def processes_of(folder):
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.pid != os.getpid() and process.environ().get(_MARK) == folder:
                found.append(process)
    return found


if __name__ == "__main__":
    main()
