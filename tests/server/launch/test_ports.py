"""Spark's own ports, on a server that authenticates."""

import subprocess
import sys

import psutil
import pytest

import sparkloom as sl
from sparkloom_server.launch.ports import SECRET
from sparkloom_server.launch.properties import as_file, compose, read_file
from sparkloom_server.store.store import Store
from sparkloom_server.tokens import Tokens
from tests.server.coordinator.tenancy.office import server_command
from tests.servers import serving

TOKENS = {"spark.sparkloom.authentication": "tokens"}
STANDALONE = TOKENS | {"spark.master": "spark://127.0.0.1:7077"}


def test_without_authentication_sparks_defaults_stay():
    assert not {"spark.ui.enabled", "spark.authenticate"} & compose({}).keys()


@pytest.mark.parametrize(
    ("named", "enabled"),
    [
        ({}, "false"),
        ({"spark.ui.port": "4041"}, "false"),
        ({"spark.ui.enabled": "true"}, "true"),
        ({"spark.ui.filters": "a.Login"}, "true"),
        ({"spark.ui.filters": "a.Login", "spark.ui.enabled": "false"}, "false"),
    ],
)
def test_the_ui_is_off_unless_it_is_named_or_has_a_filter(named, enabled):
    assert compose(TOKENS | named)["spark.ui.enabled"] == enabled


@pytest.mark.parametrize("master", ["local", "local[*]", "local[2,3]", "yarn", "k8s://https://127.0.0.1"])
def test_spark_makes_the_secret_where_it_can(master):
    properties = compose(TOKENS | {"spark.master": master})
    assert properties["spark.authenticate"] == "true" and SECRET not in properties


@pytest.mark.parametrize(
    ("named", "words"),
    [
        (STANDALONE, SECRET),
        (TOKENS | {"spark.master": "yarn", "spark.shuffle.service.enabled": "true"}, "yarn-site.xml"),
    ],
)
def test_a_cluster_that_must_be_prepared_is_refused_with_both_ways_on(named, words):
    with pytest.raises(sl.SetupError, match=rf"{words}.*spark\.authenticate=false"):
        compose(named)
    for choice in ("true", "false"):
        assert compose(named | {"spark.authenticate": choice, SECRET: "x"})["spark.authenticate"] == choice
    assert compose(named | {"spark.authenticate": "false"})["spark.authenticate"] == "false"


def test_a_secret_in_sparks_defaults_file_serves_and_is_not_copied(tmp_path, monkeypatch):
    (tmp_path / "spark-defaults.conf").write_text(f"{SECRET} sesame\n")
    monkeypatch.setenv("SPARK_CONF_DIR", str(tmp_path))
    properties = compose(STANDALONE)
    assert properties["spark.authenticate"] == "true" and "sesame" not in as_file(properties)


def test_a_secret_is_neither_taken_from_the_command_line_nor_printed_for_all_to_read(tmp_path):
    (tmp_path / "conf").write_text(as_file(STANDALONE))
    arguments = ["serve", "--print-conf", f"--config={tmp_path}/conf"]
    assert "command line" in server_command(*arguments, f"--conf={SECRET}=sesame").stderr

    (tmp_path / "conf").write_text(as_file(STANDALONE | {SECRET: "sesame"}))
    with (printed := tmp_path / "printed").open("w") as file:
        printed.chmod(0o644)
        subprocess.run(
            [sys.executable, "-m", "sparkloom_server", *arguments], stdout=file, timeout=200, check=True
        )
    assert read_file(printed)[SECRET] == "sesame" and printed.stat().st_mode & 0o777 == 0o640


@pytest.mark.slow
def test_executors_get_a_secret_that_is_on_no_command_line(tmp_path):
    with serving(tmp_path, master="local-cluster[1,1,1024]", conf=TOKENS) as server:
        token, _ = Tokens(Store(str(server.store))).create("ada")
        with sl.connect(f"{server.url}/;token={token}") as loom:
            assert loom.spark.range(9).repartition(2).count() == 9
            with pytest.raises(Exception, match="confined"):
                loom.spark.conf.get(SECRET)
        [executor] = server.descendants("CoarseGrainedExecutorBackend")
        secret = psutil.Process(executor.pid).environ()["_SPARK_AUTH_SECRET"]
        assert "-Dspark.authenticate=true" in executor.cmdline()
        assert len(secret) == 64 and not server.descendants(secret) and secret not in server.log.read_text()
