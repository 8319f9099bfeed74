"""How long a job has run, and its loss, after a restart."""

import math
import time

import pytest
from msgspec.structs import replace

from sparkloom_server.coordinator.jobs.job import Job
from sparkloom_server.coordinator.tenancy.namespace import Namespaces
from sparkloom_server.store.store import Store
from tests.server.coordinator.jobs.test_old_records import migrated, stored


def reopened(folder, job_id):
    namespace = Namespaces(Store(str(folder))).of("ada")
    return Job(namespace, namespace.jobs.get(job_id))


def test_turns_add_up_across_a_restart(tmp_path, monkeypatch):
    now = [0.0]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    job = Job(Namespaces(Store(str(tmp_path))).of("ada"), migrated(stored("v1", "unfinished")))
    assert not job.describe().HasField("run_seconds")
    for seconds in (5, 7):
        now[0] += 1000
        job.activity = "waiting to retry"
        with job.running():
            now[0] += seconds
            assert job.activity == ""
            job.update()
    job = reopened(tmp_path, job.record.id)
    with job.running():
        now[0] += 1
        assert job.describe().run_seconds == 13


@pytest.mark.parametrize(("loss", "kept"), [(0.25, 0.25), (math.nan, None), (math.inf, None)])
def test_the_last_loss_is_kept(tmp_path, loss, kept):
    job = Job(Namespaces(Store(str(tmp_path))).of("ada"), migrated(stored("v1", "unfinished")))
    job.loss = loss
    job.finish("failed")
    assert reopened(tmp_path, job.record.id).loss == kept


def test_a_record_without_it_goes_by_its_slots_time(tmp_path):
    record = migrated(stored("v1", "topics"))
    record = replace(record, slot_seconds=30, parts=[replace(record.parts[0], workers=2)])
    assert Job(Namespaces(Store(str(tmp_path))).of("ada"), record).run_seconds == 15
