"""Turns, quotas and the queue. One story a test, since each new tenant's workers take seconds to start.

The name of this file puts it last, since a restart loses all that the processes had loaded.
"""

import pytest
from pyspark.errors import PySparkException

import sparkloom as sl
from tests.server.coordinator.tenancy.office import endless, train
from tests.servers import until


def test_a_long_gang_makes_room_for_other_tenants(office, idle_after):
    long = endless(office["ada"], workers=2, exchange="gang")
    until(lambda: long.info().get("step"))
    assert 'sparkloom_slots_held{tenant="ada"} 2.0' in office.monitoring("/metrics")

    assert office["eve"].spark.range(100).repartition(3).count() == 100
    train(office["bob"], workers=2).wait(timeout=300, progress=False)

    reached = long.info()["checkpoint_step"]
    until(lambda: long.info()["step"] > reached and long.status == "running")
    steps = [each["step"] for each in long.history()]
    assert steps == list(range(20, steps[-1] + 1, 20))
    assert not [note for note in long.notes if "Continuing from" in note]
    pools = {stage["schedulingPool"] for stage in office.ui_api("stages?status=complete")}
    assert {"sparkloom-ada", "sparkloom-bob", "sparkloom-eve"} <= pools and "default" not in pools


def test_a_tenant_cannot_choose_anothers_pool(office):
    with pytest.raises(PySparkException, match=r"spark\.scheduler\.pool is refused"):
        office["eve"].spark.conf.set("spark.scheduler.pool", "sparkloom-ada")
    session = office["coder"].spark
    session.conf.set("spark.scheduler.pool", "sparkloom-ada")
    session.range(1).collect()
    assert session.conf.get("spark.scheduler.pool") == "sparkloom-coder"


def test_quotas_hold_and_the_queue_outlives_a_restart(office, idle_after):
    few = office["few"]
    before = len(few.jobs())
    with pytest.raises(sl.NotAllowedError, match="workers is 2, and your quota is 1"):
        train(few, workers=2)
    running, second, third = (endless(few, save_steps=10**6) for _ in range(3))
    with pytest.raises(sl.NotAllowedError, match="maxQueuedJobs"):
        train(few)
    assert len(few.jobs()) == before + 3
    assert second.info()["activity"] == "number 1 in the queue, at the quota of 1 running job(s)"
    # Resuming goes to the back of the line.
    second.cancel()
    until(lambda: second.status == "cancelled")
    second.resume()
    assert [job.info().get("queue_position") for job in (running, third, second)] == [None, 1, 2]
    # The slot that the quota leaves free is not kept from others.
    train(office["ada"]).wait(timeout=300, progress=False)

    seen = until(running.history)[-1]["step"]
    office.server.process.terminate()
    office.server.stop()
    log = office.server.log.read_text()
    assert "to reach a checkpoint" in log and "did not pause in time" not in log
    office.server.start()

    assert running.info()["checkpoint_step"] >= seen
    assert [job.info().get("queue_position") for job in (running, third, second)] == [None, 1, 2]
    running.cancel()
    until(lambda: third.status == "running")
    assert second.info()["queue_position"] == 1
