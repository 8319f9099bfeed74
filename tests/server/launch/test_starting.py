"""The settings, and Spark's own script as a way to start."""

import os
import re
import socket
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

import sparkloom as sl
from sparkloom.doctor import diagnose
from sparkloom_server.config import Config
from sparkloom_server.launch.properties import as_file, compose, read_file
from sparkloom_server.launch.serve import scratch_folder
from sparkloom_server.launch.shim import spark_home
from tests.server.coordinator.tenancy.office import server_command, upload
from tests.servers import QUICK, until


@contextmanager
def stock_server(folder, properties):
    (folder / "spark.conf").write_text(properties)
    places = {f"SPARK_{name}_DIR": str(folder) for name in ("LOG", "PID")}
    environment = {**os.environ, **places, "SPARK_HOME": str(spark_home()), "SPARK_LOCAL_IP": "127.0.0.1"}
    script = [spark_home() / "sbin" / "start-connect-server.sh", "--wait", "--properties-file", "spark.conf"]
    with (folder / "log").open("w") as log:
        process = psutil.Popen(script, cwd=folder, env=environment, stdout=log, stderr=subprocess.STDOUT)
    try:
        yield process
    finally:
        with suppress(psutil.NoSuchProcess):
            started = [*process.children(recursive=True), process]
            for each in started:
                if each.name() == "java":
                    each.terminate()
            assert not psutil.wait_procs(started, timeout=90)[1]


def wait_for_port(folder):
    return until(lambda: re.search(r"server started at: \S*:(\d+)", (folder / "log").read_text()), 200)[1]


@pytest.mark.slow
def test_sparks_own_script_serves_with_the_printed_settings(tmp_path):
    (tmp_path / "quick").write_text(as_file(QUICK))
    flags = ["--master=local[1]", "--port=0", f"--store={tmp_path}/s", f"--config={tmp_path}/quick"]
    printed = server_command("serve", "--print-conf", *flags)
    with stock_server(tmp_path, printed.stdout):
        url = f"sc://127.0.0.1:{wait_for_port(tmp_path)}"
        with sl.connect(url) as loom:
            assert upload(loom, "tagger").version == 1
            assert [check for check in diagnose(url) if not check.ok] == []
        with pytest.raises(sl.NotAllowedError, match="the server's own"):
            sl.connect(f"{url}/;user_id=sparkloom-coordinator")


@pytest.mark.slow
def test_beyond_loopback_a_server_needs_to_be_told_about_authentication(tmp_path):
    wide = {"spark.connect.grpc.binding.address": "0.0.0.0"}
    with pytest.raises(sl.SetupError, match=r"spark\.sparkloom\.authentication"):
        compose(wide)
    for choice in ("none", "tokens"):
        assert wide.items() <= compose(wide | {"spark.sparkloom.authentication": choice}).items()

    # The port is taken, so that nothing would be opened even if the shim let the server start.
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = {"spark.connect.grpc.binding.port": str(taken.getsockname()[1])}
        edited = compose({"spark.sparkloom.store": str(tmp_path / "store"), **port, **QUICK}) | wide
        with stock_server(tmp_path, as_file(edited)) as process:
            process.wait(200)
    assert "would listen beyond loopback" in (tmp_path / "log").read_text()


def test_one_file_holds_the_settings_and_flags_override_it(tmp_path):
    (tmp_path / "conf").write_text(
        "# The cluster\nspark.master  local[3]\n\nspark.sparkloom.admins = ada,\\\n  bob\n"
        "spark.sparkloom.maxWorkers=4\nspark.sparkloom.maxRunningJobs: 2\n"
        "spark.sparkloom.tenant.cy@corp.example.maxWorkers=16\nspark.app.name=C:\\\\é\\n\n"
    )
    printed = server_command("serve", "--print-conf", "--config", tmp_path / "conf", "--master=local[1]")
    (tmp_path / "printed").write_text(printed.stdout)
    properties = read_file(tmp_path / "printed")
    assert (properties["spark.master"], properties["spark.app.name"]) == ("local[1]", "C:\\é\n")
    config = Config.from_spark(properties)
    assert config.is_admin("bob") and not config.is_admin("")
    quotas = [config.for_tenant(tenant) for tenant in ("ada", "cy@corp.example")]
    assert [(quota.max_workers, quota.max_running_jobs) for quota in quotas] == [(4, 2), (16, 2)]


def test_sparks_defaults_file_is_honoured_and_its_lists_are_joined(tmp_path, monkeypatch):
    (tmp_path / "spark-defaults.conf").write_text(
        "spark.master yarn\nspark.scheduler.mode FIFO\nspark.extraListeners a.Audit, a.Cost\n"
        "spark.connect.grpc.interceptor.classes a.Login\nspark.hadoop.fs.s3a.secret.key sesame\nother x\n"
    )
    monkeypatch.setenv("SPARK_CONF_DIR", str(tmp_path))
    properties = compose({"spark.extraListeners": "b.Mine"})
    assert (properties["spark.master"], properties["spark.scheduler.mode"]) == ("yarn", "FIFO")
    assert properties["spark.extraListeners"].split(",")[1:] == ["b.Mine", "a.Audit", "a.Cost"]
    assert properties["spark.connect.grpc.interceptor.classes"].endswith(".Gate,a.Login")
    assert compose({"spark.sql.extensions": "a.Lake"})["spark.sql.extensions"].endswith(".Extensions,a.Lake")
    assert compose({"spark.driver.extraClassPath": "a.jar"})["spark.driver.extraClassPath"].startswith(
        "a.jar:"
    )
    assert "sesame" not in as_file(properties)
    assert compose({"spark.master": "local[1]"})["spark.master"] == "local[1]"


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("spark.sparkloom.maxWorker=1", "Did you mean 'maxWorkers'"),
        ("spark.sparkloom.maxWorkers=-1", "maxWorkers"),
        ("spark.sparkloom.authentication=token", "authentication"),
        ("spark.sparkloom.authentication=proxy", "proxySecretFile"),
        ("spark.sparkloom.tenant.ada.store=/", "no setting spark.sparkloom.tenant.ada.store"),
        ("spark.sparkloom.tenant.maxWorkers=1", "must name a tenant"),
        ("authentication=tokens", "Line 1 "),
    ],
)
def test_a_wrong_setting_is_named(tmp_path, line, words):
    (tmp_path / "conf").write_text(line)
    with pytest.raises(sl.SetupError, match=words):
        Config.from_spark(read_file(tmp_path / "conf"))


def test_every_setting_is_documented():
    page = (Path(__file__).parents[3] / "docs" / "operations.md").read_text()
    assert [name for name in Config.__struct_encode_fields__ if not re.search(rf"\| `{name}\b", page)] == []


def test_a_killed_servers_scratch_folder_is_removed_and_a_live_ones_is_not(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    (tmp_path / "sparkloom-serve-killed").mkdir()
    (tmp_path / "sparkloom-serve-killed" / "lock").touch()
    with scratch_folder() as (first, _), scratch_folder() as (second, _):
        assert set(tmp_path.iterdir()) == {first, second}
    assert not list(tmp_path.iterdir())
