"""deploy/nginx.conf, with only its paths and ports changed."""

import base64
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from urllib.parse import quote

import pytest

from tests.servers import until
from tests.tasks.text_models import tagger
from tests.tenants.office import free_port

# In a process of its own, since gRPC reads its trusted certificates once.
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
                print(json.dumps([model.owner, len(rows[0].text)]))
    except sl.SparkloomError as error:
        print(json.dumps(type(error).__name__))
"""


def openssl(*arguments):
    return subprocess.run(["openssl", *arguments], capture_output=True, text=True, check=True).stdout


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture
def nginx(office):
    program = shutil.which("nginx", path=f"{os.environ['PATH']}:/usr/sbin")
    if not program:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Install nginx: scripts/require_nginx.sh")
    with tempfile.TemporaryDirectory() as name:
        folder, ports = Path(name), (free_port(), free_port())
        # Started by root, nginx reads the passwords as another user.
        folder.chmod(0o755)
        openssl(
            *("req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=sparkloom", "-days", "1"),
            *(
                "-addext",
                "subjectAltName=IP:127.0.0.1",
                "-keyout",
                folder / "tls.key",
                "-out",
                folder / "tls.crt",
            ),
        )
        (folder / "htpasswd").write_text(f"dee:{openssl('passwd', '-apr1', 'sesame')}")
        (folder / "htpasswd").chmod(0o644)
        header = f'grpc_set_header x-sparkloom-proxy-secret "{office.proxy_secret}";'
        (folder / "proxy-secret.conf").write_text(header)
        site = (Path(__file__).parents[2] / "deploy" / "nginx.conf").read_text()
        site = site.replace("/etc/sparkloom", name).replace(":15002", f":{office.server.port}")
        for usual, port in zip((443, 8443), ports, strict=True):
            site = site.replace(f"listen {usual} ", f"listen 127.0.0.1:{port} ")
        kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        scratch = "".join(f"{kind}_temp_path {folder / kind};" for kind in kinds)
        main = f"daemon off; pid {folder}/pid; events {{}} http {{ access_log off; {scratch}\n{site} }}"
        (folder / "nginx.conf").write_text(main)
        with subprocess.Popen([program, "-e", "stderr", "-c", folder / "nginx.conf"]) as process:
            try:
                until(lambda: process.poll() is not None or listens(ports[1]), 30)
                yield folder / "tls.crt", ports
            finally:
                process.terminate()


def test_tokens_and_passwords_work_through_tls(office, nginx):
    certificate, ports = nginx
    by_token, by_password = (f"sc://127.0.0.1:{port}/;use_ssl=true" for port in ports)

    def basic(password):
        return "authorization=" + quote(b"Basic " + base64.b64encode(f"dee:{password}".encode()), safe="")

    expected = {
        f"{by_token};token={office.token('eve')}": ["eve", 3_000_000],
        f"{by_token};user_id=eve": "NotAllowedError",
        f"{by_password};user_id=dee;{basic('sesame')};x-sparkloom-tenant=ada": ["dee", 3_000_000],
        f"{by_password};user_id=ada;{basic('sesame')};x-sparkloom-tenant=ada": "NotAllowedError",
        f"{by_password};user_id=dee;{basic('wrong')}": "NotAllowedError",
    }
    result = subprocess.run(
        [sys.executable, "-c", CLIENT, tagger(), *expected],
        env={**os.environ, "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH": str(certificate)},
        capture_output=True,
        text=True,
        timeout=200,
        check=False,
    )
    assert list(map(json.loads, result.stdout.splitlines())) == list(expected.values()), result.stderr
