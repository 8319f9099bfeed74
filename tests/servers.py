"""Real servers for tests, on loopback and a free port."""

import os
import shlex
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from sparkloom_server.launch.class_archive import spark_jars
from sparkloom_server.launch.properties import ADDRESS, PORT, as_file
from sparkloom_server.launch.serve import SERVER_CLASS
from sparkloom_server.launch.shim import spark_home
from sparkloom_server.store.layout import open_format
from sparkloom_server.store.store import Store

TRUSTING = {"spark.sparkloom.allowUserCode": "true", "spark.sparkloom.allowedRoots": "/"}
# Made by tests.class_archive. It serves each JVM whose class path starts with `SPARK_JARS`.
CLASS_ARCHIVE = Path(__file__).parents[1] / "build" / "spark.jsa"
SPARK_JARS = spark_jars()
# In a test neither the optimising compiler nor the verifier pays, and a heap that grows costs collections.
QUICK_JVM = [
    *("-XX:TieredStopAtLevel=1", "-XX:+UnlockDiagnosticVMOptions", "-XX:-BytecodeVerificationRemote"),
    *("-XX:+UseSerialGC", "-Xms512m", "-XX:MetaspaceSize=256m", "-XX:ReservedCodeCacheSize=160m"),
    *([f"-XX:SharedArchiveFile={CLASS_ARCHIVE}", "-Xlog:disable"] if CLASS_ARCHIVE.exists() else []),
]
QUICK = {
    "spark.ui.enabled": "false",
    "spark.sql.shuffle.partitions": "4",
    **{f"spark.{side}.extraClassPath": SPARK_JARS for side in ("driver", "executor")},
    **{f"spark.{side}.extraJavaOptions": shlex.join(QUICK_JVM) for side in ("driver", "executor")},
}


class Server:
    """`sparkloom serve`. Starting it again keeps its port and its store."""

    def __init__(self, folder, *, master="local[2]", conf=TRUSTING, store=None, env=None):
        self.folder = Path(folder)
        self.store = store or self.folder / "store"
        self.log = self.folder / "server.log"
        self.port = 0
        self.process = None
        self._arguments = ["serve", f"--master={master}", *_as_flags(QUICK | conf)]
        self._env = {**os.environ, **(env or {})}

    @property
    def url(self):
        return f"sc://127.0.0.1:{self.port}"

    def start(self):
        command = [sys.executable, "-m", "sparkloom_server", *self._arguments, "--until-stdin-closes"]
        self._run([*command, f"--port={self.port}", f"--store={self.store}"])
        announcement = self.process.stdout.readline()
        if not announcement:
            self.process.communicate()
            raise RuntimeError(f"The server did not start:\n{self.log.read_text()[-3000:]}")
        self.port = int(announcement.rpartition(":")[2])
        return self

    def _run(self, command):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with self.log.open("a") as log:
            self.process = subprocess.Popen(command, cwd=self.folder, env=self._env, stderr=log, **pipes)

    def descendants(self, marker=""):
        """Its processes whose command line holds `marker`."""
        found = []
        for process in psutil.Process(self.process.pid).children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                if marker in " ".join(process.cmdline()):
                    found.append(process)
        return found

    def coordinators(self):
        """One, or none while it restarts."""
        return self.descendants("-m sparkloom_server.coordinator")

    def workers(self):
        """Spark's Python workers, busy or idle: the children of its Python daemons."""
        daemons = self.descendants(".daemon ")
        forked = {daemon.pid for daemon in daemons if daemon.name() != "java"}
        return [
            each
            for daemon in daemons
            if daemon.pid in forked
            for each in daemon.children()
            if each.pid in forked
        ]

    def model_processes(self):
        """Its supervisor and then the runners. They outlive the worker that started them."""
        store_id = open_format(Store(str(self.store))).store_id
        return sorted(model_processes(store_id), key=psutil.Process.create_time)

    def busy_runners(self):
        with suppress(psutil.NoSuchProcess):
            return [each for each in self.model_processes()[1:] if each.status() == psutil.STATUS_RUNNING]
        return []

    def kill(self):
        """As a power cut would."""
        everything = [psutil.Process(self.process.pid), *self.descendants()]
        for process in everything:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.communicate()
        psutil.wait_procs(everything, timeout=5)

    def stop(self):
        if self.process and self.process.poll() is None:
            self.process.communicate(timeout=300)


class StockServer(Server):
    """Spark's own Connect server, with no jar and no setting of ours."""

    def __init__(self, folder, *, master="local[2]", conf=None, env=None):
        local = {
            "PYSPARK_PYTHON": sys.executable,
            "SPARK_LOCAL_IP": "127.0.0.1",
            "SPARK_SCALA_VERSION": "2.13",
        }
        super().__init__(folder, env={**local, "SPARK_HOME": str(spark_home()), **(env or {})})
        self.log, self.port = self.folder / "upstream.log", free_port()
        binding = {ADDRESS: "127.0.0.1", PORT: self.port, "spark.master": master, "spark.log.level": "WARN"}
        self._conf = QUICK | binding | (conf or {})

    def start(self, conf=None):
        """What is given holds for this start only."""
        command = [spark_home() / "bin" / "spark-submit", "--class", SERVER_CLASS]
        self._run([*command, *_as_flags(self._conf | (conf or {}))])
        until(self._listens, 300)
        return self

    def _listens(self):
        assert self.process.poll() is None, self.log.read_text()[-3000:]
        return listens(self.port)

    def stop(self):
        if self.process:
            self.process.terminate()
        super().stop()


class Gateway(Server):
    """`sparkloom gateway`."""

    def __init__(self, folder, upstream_url, *flags, conf=TRUSTING, store=None, env=None):
        super().__init__(folder, store=store, env={**(env or {}), "SPARKLOOM_UPSTREAM": upstream_url})
        self._arguments = ["gateway", *flags, *_as_flags(conf)]


def quick_environment(folder):
    """For a server that something else starts. Its settings are written to the new `folder`."""
    folder.mkdir()
    (folder / "spark-defaults.conf").write_text(as_file(QUICK))
    return {"SPARK_CONF_DIR": str(folder)}


@contextmanager
def running(server):
    try:
        yield server.start()
    finally:
        server.stop()


def serving(folder, **options):
    return running(Server(folder, **options))


@contextmanager
def serving_through_gateway(folder, *, master="local[2]", conf=None, own_conf=TRUSTING, env=None):
    with (
        running(StockServer(folder, master=master, conf=conf, env=env)) as upstream,
        running(Gateway(folder, upstream.url, conf=own_conf, env=env)) as gateway,
    ):
        gateway.upstream = upstream
        yield gateway


@contextmanager
def frozen(process):
    """As by SIGSTOP. If nobody has ended it by then, it goes on afterwards."""
    process.suspend()
    try:
        yield process
    finally:
        with suppress(psutil.NoSuchProcess):
            process.resume()


def has_ended(process):
    with suppress(psutil.NoSuchProcess):
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    return True


def model_processes(store_id):
    mark = ["sparkloom_server.inference.model_process", store_id]
    return [each for each in psutil.process_iter(["cmdline"]) if (each.info["cmdline"] or [])[-2:] == mark]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def listens(port):
    with socket.socket() as caller:
        return caller.connect_ex(("127.0.0.1", port)) == 0


def make_certificate(folder):
    """A key and its self-signed certificate for 127.0.0.1."""
    key, certificate = folder / "tls.key", folder / "tls.crt"
    request = (
        "req -x509 -newkey rsa:2048 -nodes -subj /CN=sparkloom -days 1 -addext subjectAltName=IP:127.0.0.1"
    )
    subprocess.run(
        ["openssl", *request.split(), "-keyout", key, "-out", certificate], capture_output=True, check=True
    )
    return key, certificate


def _as_flags(conf):
    return [f"--conf={key}={value}" for key, value in conf.items()]


def contents_of(folder):
    """Every file's bytes. Unlike `rglob`, it passes over what a running server removes meanwhile."""
    found = {}
    for parent, _, names in os.walk(folder):
        for file in (Path(parent, name) for name in names):
            with suppress(FileNotFoundError):
                found[file] = file.read_bytes()
    return found


def until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while True:
        began = time.monotonic()
        if result := condition():
            return result
        assert time.monotonic() < deadline, "the condition never held"
        # Asking a server again and again would take the cores that it needs to get there.
        time.sleep(min(0.5, 0.05 + 10 * (time.monotonic() - began)))
