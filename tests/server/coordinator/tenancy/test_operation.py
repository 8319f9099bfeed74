"""What an operator sees, and what they must not."""

import json
import os
import re
import socket

import pytest
from prometheus_client.parser import text_string_to_metric_families
from pyspark.sql.connect.functions import udf

import sparkloom as sl
from sparkloom.doctor import diagnose
from sparkloom.transport import spark
from sparkloom_protos.v1.service_pb2 import Command
from tests.server.coordinator.tenancy.office import HUB_TOKEN, OPERATORS_HUB_TOKEN, train
from tests.servers import contents_of, until


@pytest.fixture(scope="module")
def recent_job(office):
    """The Spark UI forgets what came before a restart."""
    job = train(office["ada"], "corp/gated", name="recent", token=HUB_TOKEN)
    job.wait(timeout=300, progress=False)
    return job


def test_jobs_are_labelled_in_the_spark_ui(office, recent_job):
    descriptions = {job.get("description") for job in office.ui_api("jobs")}
    assert f"Sparkloom job {recent_job.id} of ada: training recent" in descriptions


def test_no_secret_is_in_logs_records_or_the_spark_ui(office, recent_job):
    ada, refused = office["ada"], "hf_refused0123456789"
    for token in (refused, f"{refused}\n"):
        with pytest.raises(sl.SparkloomError) as failure:
            ada.pretrained("corp/other", token=token)
        assert refused not in str(failure.value)
    # As another language's client would send it: through Spark's planner, which the UI shows.
    hub = {"id": "corp/gated", "token": HUB_TOKEN}
    command = Command(
        client=spark.PEER, id="1" * 32, import_model={"source": {"hub": hub}, "task": {"embedding": {}}}
    )
    (stock := spark.proto.Command()).extension.Pack(command)
    ada.spark.client.execute_command(stock)
    assert ada._link.query(outcome={"id": command.id}).model.base_model.startswith("corp/gated@")

    pages = [office.ui(f"/{tab}/") for tab in ("jobs", "stages", "environment", "SQL", "connect")]
    assert "sparkloom.v1.Command" in pages[-1]
    pages += [
        json.dumps(office.ui_api(path)) for path in ("jobs", "stages", "environment", "sql?length=10000")
    ]
    pages += [json.dumps(office.ui_api("executors/driver/threads")), office.monitoring("/metrics")]
    stored = contents_of(office.server.store) | contents_of(office.folder / "hf")
    assert any(file.name == f"{recent_job.id}.json" for file in stored)
    seen = "".join([*pages, repr(ada), str(recent_job.info())]).encode()
    seen += b"".join([office.server.log.read_bytes(), office.audit_log.read_bytes(), *stored.values()])
    seen += " ".join(part for each in office.server.descendants() for part in each.cmdline()).encode()
    secrets = [HUB_TOKEN, OPERATORS_HUB_TOKEN, refused, office.proxy_secret, *office.tokens.values()]
    assert [secret for secret in secrets if secret[-16:].encode() in seen] == []
    assert b"shim.secret" not in seen and b"x-sparkloom-coordinator" not in seen


def test_a_name_stays_text_in_the_logs(office):
    forged = '"}\n{"msg": "forged"}\x1b[2J'
    with pytest.raises(sl.NotFoundError):
        office["bob"]._link.command(cancel_job={"id": forged})
    assert office.audited(msg="cancel_job", job=forged, outcome="NotFoundError")
    assert not office.audited(msg="forged")
    log = office.server.log.read_text()
    assert "\x1b" not in log
    ours = [json.loads(line) for line in log.splitlines() if line.startswith('{"ts"')]
    assert ours and all({"ts", "level", "logger", "msg"} <= line.keys() for line in ours)


def test_refused_calls_leave_no_trace_of_sparks_in_the_log(office):
    start = len(office.server.log.read_text())
    for _ in range(200):
        with pytest.raises(sl.NotFoundError):
            office["bob"].job("nothing")
    assert not re.search(r"STREAM_LIFECYCLE|\tat ", office.server.log.read_text()[start:])


def test_a_closed_session_leaves_no_python_daemon(office):
    with sl.connect(office.url("coder")) as loom:
        daemon = loom.spark.range(1).select(udf(lambda _: os.getppid(), "int")("id")).first()[0]
        assert daemon in [each.pid for each in office.server.descendants("daemon")]
    until(lambda: daemon not in [each.pid for each in office.server.descendants("daemon")], 60)


def test_metrics_and_health(office, recent_job):
    assert office.monitoring("/healthz") == "ok\n"
    families = text_string_to_metric_families(office.monitoring("/metrics"))
    values = {
        (each.name, *sorted(each.labels.values())): each.value
        for family in families
        for each in family.samples
    }
    assert values["sparkloom_slots",] == 2
    succeeded = sum(job.status == "succeeded" for job in office["ada"].jobs())
    assert values["sparkloom_jobs", "ada", "succeeded"] == succeeded > 0
    assert 0 < values["sparkloom_jobs_ended_last_hour", "ada", "succeeded"] <= succeeded
    assert values["sparkloom_healthy",] == 1
    assert values["sparkloom_calls_total", "ok", "train"] >= 1
    assert values["sparkloom_call_seconds_count", "train"] >= 1


def test_doctor_passes_a_healthy_server(office):
    checks = {check.name: check for check in diagnose(office.url("ada"))}
    assert {"versions", "java", "plugin", "identity", "slots", "store", "executors"} <= checks.keys()
    assert [check for check in checks.values() if not check.ok] == []
    assert "torch" in checks["executors"].detail and "'ada'" in checks["identity"].detail
    assert office.token("ada") not in repr(checks)


def test_doctor_says_how_to_fix(office, monkeypatch, tmp_path):
    def failure(remote):
        [check] = [each for each in diagnose(remote) if not each.ok]
        return check.name, check.fix

    name, fix = failure(office.server.url)
    assert name == "identity" and "sparkloom tokens create" in fix
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        name, fix = failure(f"sc://127.0.0.1:{deaf.getsockname()[1]}")
    assert name == "server" and "sparkloom serve" in fix
    monkeypatch.setenv("JAVA_HOME", str(tmp_path))
    monkeypatch.setenv("SPARKLOOM_STORE", str(tmp_path / "store"))
    name, fix = failure("local")
    assert name == "java" and "apt-get install" in fix
