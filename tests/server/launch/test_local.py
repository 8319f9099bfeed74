"""The private server of `connect("local")`."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

import sparkloom as sl
from sparkloom_server.inference.model_process.address import supervisor_of
from sparkloom_server.launch.shim import shim_jar
from sparkloom_server.store.layout import open_format
from sparkloom_server.store.store import Store
from tests.servers import has_ended, quick_environment, until
from tests.topics import tiny_classifier, tiny_encoder

# It ends without closing its connection.
STARTER = """
import sys
import sparkloom as sl

loom = sl.connect("local")
rows = [{"text": "cat", "label": "animals"}, {"text": "rome", "label": "places"}]
job = loom.train(sys.argv[1], rows, task=sl.TextClassification(), max_steps=10**7)
print(job.id, flush=True)
input()
"""


@pytest.fixture
def temporary(monkeypatch, tmp_path, tmp_path_factory):
    with tempfile.TemporaryDirectory() as folder:
        monkeypatch.setenv("SPARKLOOM_STORE", str(tmp_path / "store"))
        for name, value in quick_environment(tmp_path_factory.mktemp("spark") / "conf").items():
            monkeypatch.setenv(name, value)
        monkeypatch.setenv("TMPDIR", folder)
        monkeypatch.setattr("tempfile.tempdir", folder)
        yield Path(folder)


@pytest.mark.slow
def test_a_users_processes_share_one_server_which_ends_with_the_last(temporary, tmp_path, capsys):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command = [sys.executable, "-c", STARTER, tiny_encoder().as_uri()]
    with psutil.Popen(command, text=True, cwd=tmp_path, **pipes) as starter:
        job_id = starter.stdout.readline().strip()
        assert job_id, starter.stderr.read()
        [server] = starter.children()
        loom = sl.connect("local")
        assert starter.communicate("\n", timeout=60) == ("", "")

    with loom:
        [job] = loom.jobs()
        assert job.id == job_id
        until(lambda: job.info().get("step"))
        # All that another user of the machine can learn is the port.
        for address in (loom._link.address, f"{loom._link.address}/;token=guess"):
            with pytest.raises(sl.NotAllowedError):
                sl.connect(address)
        everything = [server, *server.children(recursive=True)]
        token = loom._link._url.rpartition("=")[2]
        assert token not in str([each.info for each in psutil.process_iter(["cmdline"])])
        for folder in (tmp_path / "store", temporary / f"sparkloom-local-{os.getuid()}"):
            assert folder.stat().st_mode & 0o077 == 0

    assert f"job {job_id} is still running" in capsys.readouterr().err
    until(lambda: all(map(has_ended, everything)), 30)
    assert [path for path in temporary.rglob("*") if not path.is_dir()] == []
    assert [path.name for path in tmp_path.iterdir()] == ["store"]


@pytest.mark.slow
def test_a_later_server_maps_the_classes_of_an_earlier_one_and_has_its_model_process_ready(
    temporary, tmp_path, monkeypatch
):
    cache = tmp_path / "a cache"
    cache.mkdir()
    shutil.copy(shim_jar(), cache)
    monkeypatch.setenv("SPARKLOOM_CACHE", str(cache))
    monkeypatch.delenv("SPARK_CONF_DIR")
    with sl.connect("local") as loom:
        loom.upload(tiny_classifier(), name="topics", progress=False)
    [made] = until(lambda: list(cache.glob("classes/*/classes")), 300)
    store_id = open_format(Store(str(tmp_path / "store"))).store_id

    with sl.connect("local") as loom:
        supervisor = until(lambda: supervisor_of(store_id))
        [spark] = [each for each in supervisor.parents() if each.name() == "java"]
        assert str(made.with_name("archive")) in [each.path for each in spark.memory_maps()]
        model = loom.model("topics")
        assert model.predict(["cat"])[0]["label"] in model.labels
        assert supervisor_of(store_id) == supervisor
        assert supervisor.children()
    until(lambda: has_ended(supervisor), 30)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("raise ImportError('half installed')", "ImportError: half installed"),
        ("import os; os._exit(7)", "Sparkloom's coordinator ended"),
    ],
)
def test_a_coordinator_that_dies_as_it_starts_is_reported(temporary, tmp_path, monkeypatch, code, cause):
    (tmp_path / "prometheus_client.py").write_text(code)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    with pytest.raises(sl.SetupError, match=rf"did not start \({cause}"):
        sl.connect("local")
