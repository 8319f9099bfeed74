"""Scores a growing table each night, amid kills, to a folder and a table: python -m tests.faults.nights"""

import argparse
import random
import tempfile
import time
import warnings
from collections import Counter
from contextlib import suppress
from functools import partial
from itertools import product

import numpy as np
import psutil
from pyspark.sql import functions

import sparkloom as sl
from tests.faults import scoring
from tests.faults.recipe import CONF
from tests.faults.soak import kill
from tests.server.coordinator.scoring.outputs import Folder, Table
from tests.servers import serving, serving_through_gateway, until
from tests.topics import tiny_classifier

_STUCK_SECONDS = 400
# So that the table outlives the server.
METASTORE = {"spark.sql.catalogImplementation": "hive"}
# Each kill comes just after a job is seen to have begun, to have scored a row, or to have scored them all.
_MOMENTS = [
    lambda info: True,
    lambda info: info["step"] > 0,
    lambda info: info["step"] == info["total_steps"],
]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nights", type=int, default=5)
    parser.add_argument("--rows", type=int, default=20_000, help="new ones each night")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--gateway", action="store_true", help="before a stock server")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", sl.ScoringWarning)
    began, master = time.monotonic(), "local-cluster[2,1,1024]"
    own = {key: value for key, value in CONF.items() if key.startswith("spark.sparkloom.")}
    spark = dict(CONF.items() - own.items()) | METASTORE | {"spark.deploy.maxExecutorRetries": "-1"}
    own |= {"spark.sparkloom.checkpointSeconds": "0.5", "spark.sparkloom.retentionHours": "0.5"}
    with tempfile.TemporaryDirectory(prefix="nights-") as folder:
        start = (
            serving_through_gateway(folder, master=master, conf=spark, own_conf=own)
            if arguments.gateway
            else serving(folder, master=master, conf=spark | own)
        )
        with start as server, sl.connect(server.url) as loom:
            kinds = [["executor"], ["gateway"] if arguments.gateway else ["server", "server", "coordinator"]]
            chance = random.Random(arguments.seed)
            faults = run_nights(server, loom, arguments.nights, arguments.rows, chance, kinds)
    print(f"Each key is there once, in both, after {time.monotonic() - began:.0f} s. Kills: {dict(faults)}")


def run_nights(server, loom, nights, rows, chance, kinds):
    """Each job meets one victim of each of the `kinds`."""
    model, faults = loom.upload(tiny_classifier(), name="nightly", progress=False), Counter()
    outputs = [Folder(loom, model, server.folder / "scored"), Table(loom, model, "scored")]

    def tickets(night):
        """One new row in a thousand has no text until the next night."""
        late = functions.expr(f"id % 1000 = 7 AND id >= {(night - 1) * rows} AND {night < nights}")
        texts = scoring.texts(loom.spark, night * rows, 2)
        return texts.withColumn("text", functions.when(~late, texts["text"]))

    for night, output in product(range(1, nights + 1), outputs):
        submit = partial(output.submit, incremental=True, logits=True)
        job = submit(tickets(night), max_failed=chance.choice([None, 0.01]))
        victims = [chance.choice(each) for each in chance.sample(kinds, len(kinds))]
        for victim, moment in zip(victims, sorted(chance.choices(range(3), k=len(kinds))), strict=True):
            _await(job, _MOMENTS[moment])
            time.sleep(chance.uniform(0, 1.5 if moment == 2 and isinstance(output, Table) else 0.2))
            activity = _info(job)["activity"] or "ended"
            _kill(server, victim, chance)
            faults[victim] += 1
            print(f"Night {night}, {type(output).__name__}: killed {victim} while {activity}", flush=True)
        # As a scheduler might, it sometimes gives the job up and runs a new one.
        if chance.random() < 0.4:
            _info(job)
            job.cancel()
            _await(job, lambda info: False)
            job = submit(tickets(night))
            faults["given up"] += 1
        job.wait(timeout=_STUCK_SECONDS, progress=False)
        assert sorted(output.read()["id"].to_pylist()) == sorted(
            tickets(night).dropna().toArrow()["id"].to_pylist()
        )
    undisturbed = server.folder / "undisturbed"
    loom.score(model, tickets(nights), to=undisturbed, key="id", logits=True).wait(progress=False)
    for output in outputs:
        found = scoring.logits_of(output.read())
        np.testing.assert_allclose(found, scoring.logits_in(undisturbed), rtol=0, atol=1e-4)
    return faults


def _info(job):
    def asked():
        with suppress(sl.UnreachableError):
            return job.info()
        return None

    return until(asked, _STUCK_SECONDS)


def _await(job, moment):
    until(lambda: moment(info := _info(job)) or "finished_at" in info, _STUCK_SECONDS)


def _kill(server, victim, chance):
    if victim != "executor":
        kill(server, victim, chance)
        return
    executors = partial(getattr(server, "upstream", server).descendants, "CoarseGrainedExecutorBackend")
    with suppress(psutil.NoSuchProcess):
        chance.choice(until(executors)).kill()


if __name__ == "__main__":
    main()
