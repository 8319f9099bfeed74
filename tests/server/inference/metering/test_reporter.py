"""The reporter and the coordinator's side of it, without Spark."""

import json
import subprocess
import sys
import time
from datetime import UTC, datetime
from functools import partial

import psutil
import pytest

from sparkloom_server.coordinator.ops.hosts import Hosts
from sparkloom_server.coordinator.tenancy.namespace import Namespaces
from sparkloom_server.coordinator.tenancy.receipts import MOST_MODELS, OTHER_MODELS, Receipts
from sparkloom_server.inference.metering.receipts import Meter, Predicted, Receipt, Spent
from sparkloom_server.inference.metering.wire import HostReport, Loaded
from sparkloom_server.store.days import added_by_day
from sparkloom_server.store.layout import open_format, owner_folder
from sparkloom_server.store.store import Store
from tests.servers import frozen, has_ended, until

# For each line of its input it counts so many batches. It is killed right after the last.
_WORKER = """
import os, sys
from sparkloom_server.inference.metering.client import count
from sparkloom_server.inference.metering.receipts import Predicted
from sparkloom_server.inference.metering.wire import Account
for line in sys.stdin:
    for _ in range(int(line)):
        count(sys.argv[1], Account("ada", "router:1"), Predicted(3, 2, 1, 5))
    print(flush=True)
os.kill(os.getpid(), 9)
"""


@pytest.fixture
def store(tmp_path):
    open_format(store := Store(str(tmp_path)))
    yield store
    for reporter in reporters(store):
        reporter.kill()


def reporters(store):
    mark = ["-m", "sparkloom_server.inference.metering"]
    every = [each for each in psutil.process_iter(["cmdline"]) if (each.info["cmdline"] or [])[-2:] == mark]
    return [each for each in every if store.uri in (each.as_dict(["environ"])["environ"] or {}).values()]


def worker(store):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, "-c", _WORKER, store.uri], **pipes)


def send(process, batches):
    print(batches, file=process.stdin, flush=True)
    assert process.stdout.readline()


def receipts(store):
    """As a coordinator that has just started has them."""
    return Receipts(store, owner_folder("ada"), bool)


def batches(store):
    return receipts(store).collect().in_queries.get("router:1", Predicted()).truncated_rows


def meter_for(store, model):
    return Meter(
        store, "ada", Predicted(), lambda each: Receipt("", "", Spent(), model=model, predicted=each)
    )


@pytest.mark.slow
def test_workers_that_are_killed_at_once_are_counted_by_one_reporter_which_then_ends(store, tmp_path):
    workers = [worker(store) for _ in range(3)]
    for each in workers:
        send(each, 20)
    [reporter] = reporters(store)
    for each in workers:
        each.communicate("1\n")
    until(lambda: has_ended(reporter), 30)
    assert receipts(store).collect().in_queries == {"router:1": Predicted(189, 126, 63, 315)}
    assert not list(tmp_path.glob("owners/*/receipts/*"))


@pytest.mark.slow
def test_a_frozen_reporter_holds_up_nobody_and_a_dead_one_is_replaced(store):
    with worker(store) as process:
        send(process, 1)
        until(lambda: batches(store) == 1)
        [reporter] = reporters(store)
        with frozen(reporter):
            # Far more than a socket holds.
            send(process, 3000)
        until(lambda: batches(store) == 3001, 30)
        reporter.kill()
        # Its sockets stay open until its last thread has gone.
        until(lambda: has_ended(reporter) and reporter.num_threads() == 1)
        send(process, 5)
        until(lambda: batches(store) == 3006, 30)


def test_a_host_that_falls_silent_has_nothing_loaded_and_leaves_no_file(store):
    now, model = [0], Loaded("ada", "router:1", "cuda:0")
    hosts = Hosts(store, Namespaces(store), lambda: now[0])
    store.write("hosts/damaged.json", b"")
    store.write_json("hosts/dead.json", HostReport("dead", [model], []))
    for now[0], expected in ((0, {"dead": 1, "live": 2}), (20, {"dead": 1, "live": 2}), (40, {"live": 2})):
        store.write_json("hosts/live.json", HostReport("live", [model, model], ["x" * now[0]]))
        hosts.look()
        assert {each.host: each.copies for each in hosts.loaded()} == expected
    assert list(store.list("hosts")) == ["live.json"]


def test_the_models_used_longest_ago_give_up_their_names_and_not_their_rows(store):
    totals, in_use = receipts(store), meter_for(store, "model:0")
    in_use.total += Predicted(1)
    for version in range(MOST_MODELS + 3):
        meter = meter_for(store, f"model:{version}")
        meter.total += Predicted(10)
        meter.save(is_final=True)
        if version < 5:
            totals.collect()
    in_use.save(is_final=False)
    found = totals.collect().in_queries
    assert found.keys() == {OTHER_MODELS, "model:0", *(f"model:{n}" for n in range(4, MOST_MODELS + 3))}
    assert (found[OTHER_MODELS].rows, found["model:0"].rows) == (30, 11)


def test_rows_go_to_the_day_on_which_they_were_counted(store, monkeypatch):
    meter, midnight = meter_for(store, "router:1"), datetime(2027, 2, 1, tzinfo=UTC).timestamp()
    for moment, rows in ((midnight - 5, 1), (midnight - 2, 2), (midnight + 1, 4)):
        with monkeypatch.context() as clock:
            clock.setattr(time, "time", partial(float, moment))
            meter.total += Predicted(rows)
            meter.save(is_final=False)
    days = receipts(store).collect().predicted_days
    assert days == {"2027-01-31": Predicted(3), "2027-02-01": Predicted(4)}


def test_only_the_days_that_can_be_asked_for_are_kept():
    kept = added_by_day({f"{number:03}": 1 for number in range(366)}, {"365": 1, "366": 5})
    assert (len(kept), min(kept), kept["365"], kept["366"]) == (366, "001", 2, 5)


def test_a_releases_receipts_open_and_a_damaged_one_is_passed_over(store):
    receipt = {"endpoint": "big", "job": "", "spent": {"calls": 1, "prompt_tokens": 7}, "is_final": True}
    folder = owner_folder("ada")
    store.write(f"{folder}/spent.json", json.dumps({"receipts": [receipt], "added": []}).encode())
    store.write(f"{folder}/receipts/a.json", json.dumps(receipt).encode())
    store.write(f"{folder}/receipts/b.json", b"")
    assert receipts(store).collect().by_endpoint()[None] == {"big": Spent(2, 14)}
