"""A job ends as it would have, whatever happens to the gateway, the upstream or the session.

The name of this file puts it last, since a restart loses all that the processes had loaded.
"""

import time

import grpc
import pytest
from pyspark.sql.connect import proto
from pyspark.sql.connect.session import SparkSession

import sparkloom as sl
from sparkloom.transport.spark import close_session
from sparkloom_protos.address import Address
from sparkloom_server.tokens import OWN_USER
from tests.faults.recipe import Gate, Outcome, train
from tests.servers import until


@pytest.fixture
def gate(tmp_path):
    return Gate(tmp_path / "gate")


def test_the_gateway_is_killed_and_then_the_session_ends(
    ada, gateway, upstream, upstream_token, gate, undisturbed
):
    job = train(ada, collate_fn=gate.hook)
    gate.advance(job)
    # The workers outlive the gateway, and hold both slots until the next one stops them.
    with gate.losing_workers():
        gateway.kill()
        gateway.start()
    gate.advance(job)
    with gate.losing_workers():
        [entry] = (gateway.store / "sessions").iterdir()
        url = f"{upstream.url}/;token={upstream_token};session_id={entry.name}"
        SparkSession(Address(url), userId=OWN_USER).stop()
    gate.open()
    outcome = Outcome(job)
    outcome.assert_same(undisturbed)
    assert "run together" in outcome.notes and "in waves" not in outcome.notes


@pytest.fixture
def restarted_afterwards(upstream):
    yield
    upstream.kill()
    upstream.start()


@pytest.mark.usefixtures("restarted_afterwards")
def test_the_upstream_is_killed_and_comes_back_refusing_barrier_stages(ada, upstream, gate, undisturbed):
    job = train(ada, collate_fn=gate.hook)
    gate.advance(job)
    upstream.kill()
    until(lambda: job.info().get("activity") == "waiting for Spark")
    time.sleep(3)  # Longer than the pauses of all its retries.
    assert job.status in ("queued", "running")
    # On a local master, the gateway cannot foresee this refusal.
    upstream.start({"spark.dynamicAllocation.enabled": "true", "spark.dynamicAllocation.testing": "true"})
    gate.open()
    outcome = Outcome(job)
    outcome.assert_same(undisturbed)
    assert "through the store: Spark refuses barrier stages" in outcome.notes
    with pytest.raises(sl.SetupError, match="needs a gang, but Spark refuses barrier stages"):
        train(ada, exchange="gang").wait(timeout=200, progress=False)


def test_a_call_does_not_wait_until_its_session_would_connect_again(gateway, url_of):
    address = Address(url_of("newcomer"))
    for which in ("initial", "max"):
        address.setChannelOption(f"grpc.{which}_reconnect_backoff_ms", 600_000)
    gateway.kill()
    session = SparkSession(address)
    try:
        with pytest.raises(grpc.RpcError, match="UNAVAILABLE"):
            session.client._stub.Config(proto.ConfigRequest(), timeout=60)
    finally:
        gateway.start()
    with sl.connect(session) as loom:
        assert loom.jobs() == []
    close_session(session, release=False)
