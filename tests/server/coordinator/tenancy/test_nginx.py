"""Clients behind deploy/nginx.conf, with its paths and ports changed."""

import base64
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from urllib.parse import quote

import pytest

from tests.server.tasks.text.text_models import tagger
from tests.servers import free_port, listens, make_certificate, until

pytestmark = pytest.mark.slow

SITE = (Path(__file__).parents[4] / "deploy" / "nginx.conf").read_text()

CLIENT = """
import json, sys
import sparkloom as sl

for url in sys.argv[2:]:
    try:
        with sl.connect(url) as loom:
            model = loom.upload(sys.argv[1], name="over-tls", progress=False)
            rows = loom.spark.createDataFrame([{"text": "x" * 3_000_000}]).collect()
            try:
                loom.model("y" * 5000)
            except sl.NotFoundError:
                person = loom._link.query(server={}).server.person
                print(json.dumps([model.owner, person, len(rows[0].text)]))
    except sl.SparkloomError as error:
        print(json.dumps(type(error).__name__))
"""

# Whether gRPC sees the status of an HTML error page before its body is a race. Threads often lose it.
CROWD = """
import json, sys
from concurrent.futures import ThreadPoolExecutor
import grpc
import sparkloom as sl
from sparkloom.transport import spark
from sparkloom_protos.spark_errors import translate
from sparkloom_protos.v1.service_pb2 import Query

def call(url):
    session = spark.open_session(url)
    try:
        spark.RpcChannel(session).execute(Query(), session.session_id, 60)
    except grpc.RpcError as error:
        return error.code().name, type(translate(error)).__name__

def connect(url):
    try:
        sl.connect(url)
    except sl.SparkloomError as error:
        return type(error).__name__

for url in sys.argv[2:]:
    print(json.dumps(sorted(set(ThreadPoolExecutor(8).map(globals()[sys.argv[1]], [url] * 200)))))
"""


def openssl(*arguments):
    return subprocess.run(["openssl", *arguments], capture_output=True, text=True, check=True).stdout


def basic(password):
    return "authorization=" + quote(b"Basic " + base64.b64encode(f"dee:{password}".encode()), safe="")


def answers(certificate, script, *arguments):
    """In a process of its own, since gRPC reads its trusted certificates once."""
    result = subprocess.run(
        [sys.executable, "-c", script, *arguments],
        env={**os.environ, "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH": str(certificate)},
        stdout=subprocess.PIPE,
        text=True,
        timeout=200,
        check=True,
    )
    return list(map(json.loads, result.stdout.splitlines()))


@contextmanager
def nginx(site, server_port, proxy_secret):
    """Yields a function that runs a client's script, and the addresses for tokens and for passwords."""
    program = shutil.which("nginx", path=f"{os.environ['PATH']}:/usr/sbin")
    if not program:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Install nginx: scripts/require_nginx.sh")
    with tempfile.TemporaryDirectory() as name:
        folder, ports = Path(name), (free_port(), free_port())
        # Started by root, nginx reads the passwords as another user.
        folder.chmod(0o755)
        make_certificate(folder)
        (folder / "htpasswd").write_text(f"dee:{openssl('passwd', '-apr1', 'sesame')}")
        (folder / "htpasswd").chmod(0o644)
        header = f'grpc_set_header x-sparkloom-proxy-secret "{proxy_secret}";'
        (folder / "proxy-secret.conf").write_text(header)
        site = site.replace("/etc/sparkloom", name).replace(":15002", f":{server_port}")
        for usual, port in zip((443, 8443), ports, strict=True):
            site = site.replace(f"listen {usual} ", f"listen 127.0.0.1:{port} ")
        kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        scratch = "".join(f"{kind}_temp_path {folder / kind};" for kind in kinds)
        main = f"daemon off; pid {folder}/pid; events {{}} http {{ access_log off; {scratch}\n{site} }}"
        (folder / "nginx.conf").write_text(main)
        with subprocess.Popen([program, "-e", "stderr", "-c", folder / "nginx.conf"]) as process:
            try:
                until(lambda: process.poll() is not None or listens(ports[1]), 30)
                urls = [f"sc://127.0.0.1:{port}/;use_ssl=true" for port in ports]
                yield partial(answers, folder / "tls.crt"), *urls
            finally:
                process.terminate()


@pytest.fixture
def dead_port():
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        yield not_listening.getsockname()[1]


def test_tokens_and_passwords_work_through_tls(office):
    with nginx(SITE, office.server.port, office.proxy_secret) as (run, by_token, by_password):
        claims = "x-sparkloom-tenant=ada;x-sparkloom-person=ada;x-sparkloom-role=reader"
        expected = {
            f"{by_token};token={office.token('eve')}": ["eve", "eve", 3_000_000],
            f"{by_token};user_id=eve": "NotAllowedError",
            f"{by_password};user_id=dee;{basic('sesame')};{claims}": ["dee", "dee", 3_000_000],
            f"{by_password};user_id=ada;{basic('sesame')};x-sparkloom-tenant=ada": "NotAllowedError",
            f"{by_password};user_id=dee;{basic('wrong')}": "NotAllowedError",
        }
        assert run(CLIENT, tagger(), *expected) == list(expected.values())


def test_nginx_gives_its_own_errors_as_grpc_statuses(dead_port):
    with nginx(SITE, dead_port, "unused") as (run, by_token, by_password):
        expected = {
            by_token: [["UNAVAILABLE", "UnreachableError"]],
            f"{by_password};{basic('sesame')}": [["UNAVAILABLE", "UnreachableError"]],
            f"{by_password};{basic('wrong')}": [["UNAUTHENTICATED", "NotAllowedError"]],
        }
        assert run(CROWD, "call", *expected) == list(expected.values())


def test_a_proxy_with_html_error_pages_gives_the_same_errors(dead_port):
    with nginx(re.sub("error_page .*", "", SITE), dead_port, "unused") as (run, by_token, by_password):
        [seen] = run(CROWD, "call", by_token)
        assert {kind for _, kind in seen} == {"UnreachableError"}
        assert run(CROWD, "connect", f"{by_password};{basic('wrong')}") == [["NotAllowedError"]]
