"""Trains on a standalone cluster whose hosts are network namespaces. Needs root: make test-hosts

Each host has its own address, cache and local disk, and cannot see the driver's files. All of it runs
inside one more namespace, which has no route out.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import warnings
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil

import sparkloom as sl
from sparkloom_server.launch.shim import spark_home
from tests.faults import seaweed
from tests.faults.recipe import CONF, Outcome, train
from tests.servers import serving, until
from tests.topics import tiny_encoder

_DRIVER, *_HOSTS = "10.77.0.1", "10.77.0.2", "10.77.0.3"
_MASTER = f"spark://{_DRIVER}:7077"
_INSIDE = "--inside-namespace"


def main():
    if os.geteuid() != 0:
        sys.exit("Making network namespaces needs root.")
    if not seaweed.find_weed():
        sys.exit(seaweed.HOW_TO_INSTALL)
    if _INSIDE not in sys.argv:
        os.execvp("unshare", ["unshare", "--net", sys.executable, "-m", __spec__.name, _INSIDE])
    assert set(psutil.net_if_addrs()) <= {"lo", "sit0", "tunl0"}, "This is not a new network namespace."
    warnings.simplefilter("ignore", sl.TrainingWarning)
    os.environ.update(seaweed.CREDENTIALS, SPARK_HOME=str(spark_home()), SPARK_SCALA_VERSION="2.13")
    ip(
        "link set lo up",
        "link add name switch type bridge",
        f"addr add {_DRIVER}/24 dev switch",
        "link set switch up",
    )
    with ExitStack() as running:
        folder = Path(running.enter_context(tempfile.TemporaryDirectory(prefix="hosts-")))
        (folder / "s3").mkdir()
        uri_of = running.enter_context(seaweed.s3_bucket(folder / "s3", _DRIVER))
        running.enter_context(spark_daemon([], _DRIVER, folder, "master.Master", "--port", "7077"))
        hosts = [running.enter_context(host(address, folder)) for address in _HOSTS]
        model = Path(shutil.copytree(tiny_encoder(hidden_dropout_prob=0.1), folder / "model")).as_uri()
        check_both_exchanges(folder, uri_of("store"), model, hosts)
        check_the_probe(folder, model)


def check_both_exchanges(folder, store, model, hosts):
    with driver(folder, store) as loom:
        gang = Outcome(train(loom, model, exchange="gang"))
        for address, disk in zip(_HOSTS, hosts, strict=True):
            assert list(disk.glob("cache/models/*/model.safetensors")), f"{address} did not train."
        Outcome(train(loom, model, exchange="waves")).assert_same(gang)
        print("gang and waves gave the same weights on two hosts.")
        for name, options in {"AllReduce": {"workers": 2}, "waves with 5 workers": {"workers": 5}}.items():
            job = train(loom, model, strategy=None, max_steps=120, save_steps=None, **options)
            accuracy = Outcome(job).history[-1]["metrics"]["accuracy"]
            assert accuracy == 1, accuracy
            print(f"{name}: exchange {job.info()['exchange']}, validation accuracy {accuracy}.")


def check_the_probe(folder, model):
    with driver(folder, folder / "only-on-the-driver") as loom:
        try:
            train(loom, model).wait(timeout=300, progress=False)
        except sl.SetupError as error:
            assert "cannot see the store" in str(error), error
            print(f"A store on the driver's disk is refused: {error}")
        else:
            raise AssertionError("The hosts can see the driver's disk.")


@contextmanager
def driver(folder, store):
    conf = {**CONF, "spark.driver.host": _DRIVER, "spark.executor.memory": "600m"}
    with (
        serving(folder, master=_MASTER, conf=conf, store=store, env={"SPARK_LOCAL_IP": _DRIVER}) as server,
        sl.connect(server.url) as loom,
    ):
        until(lambda: loom._link.query(server={}).server.slots == len(_HOSTS), 300)
        yield loom


@contextmanager
def host(address, folder):
    """Yields the path by which we see its own disk, which hides the driver's `folder` from it."""
    script = 'mount -t tmpfs tmpfs "$0" && echo mounted && cat'
    command = ["unshare", "--net", "--mount", "sh", "-c", script, folder]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline(), "A host's namespaces could not be made."
        enter, link = ["nsenter", f"--target={holder.pid}", "--net", "--mount"], f"to{holder.pid}"
        ip(
            f"link add name {link} type veth peer name eth0 netns {holder.pid}",
            f"link set {link} master switch up",
        )
        ip("link set lo up", f"addr add {address}/24 dev eth0", "link set eth0 up", enter=enter)
        resources = ("--cores", "1", "--memory", "1g", "--work-dir", folder / "work")
        with spark_daemon(enter, address, folder, "worker.Worker", *resources, _MASTER):
            yield Path(f"/proc/{holder.pid}/root{folder}")


@contextmanager
def spark_daemon(enter, address, folder, name, *arguments):
    command = [spark_home() / "bin" / "spark-class", f"org.apache.spark.deploy.{name}", "--host", address]
    own = {
        "SPARK_LOCAL_IP": address,
        "SPARKLOOM_CACHE": f"{folder}/cache",
        "SPARK_LOCAL_DIRS": f"{folder}/local",
    }
    with (folder / f"{address}.log").open("w") as log:
        process = subprocess.Popen(
            [*enter, *command, *arguments], env=os.environ | own, stdout=log, stderr=log
        )
    try:
        yield
    finally:
        process.terminate()
        process.wait(60)


def ip(*commands, enter=()):
    for command in commands:
        subprocess.run([*enter, "ip", *command.split()], check=True)


if __name__ == "__main__":
    main()
