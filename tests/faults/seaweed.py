"""A real S3 server that talks to nobody but its clients."""

import json
import os
import shutil
import socket
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path

from pyarrow import fs

from tests.servers import until

_KEY, _SECRET = "sparkloom", "only-for-tests"
# With these, no client looks for credentials on the network.
CREDENTIALS = {
    "AWS_ACCESS_KEY_ID": _KEY,
    "AWS_SECRET_ACCESS_KEY": _SECRET,
    "AWS_EC2_METADATA_DISABLED": "true",
}
HOW_TO_INSTALL = "SeaweedFS is not installed. Run: bash scripts/install_seaweedfs.sh"


def find_weed():
    return shutil.which("weed", path=f"{Path(__file__).parents[2]}/.venv-seaweedfs/bin:{os.environ['PATH']}")


def free_ports(count, host="127.0.0.1"):
    with ExitStack() as held:
        return [held.enter_context(socket.create_server((host, 0))).getsockname()[1] for _ in range(count)]


@contextmanager
def s3_bucket(folder, host="127.0.0.1"):
    """Yields a function from a path in the bucket to its URI. Set CREDENTIALS in the environment first."""
    names = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
    ports = dict(zip(names, free_ports(len(names), host), strict=True))
    identity = {
        "name": _KEY,
        "credentials": [{"accessKey": _KEY, "secretKey": _SECRET}],
        "actions": ["Admin"],
    }
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    options = {
        **ports,
        "dir": folder,
        "ip": host,
        "ip.bind": host,
        "s3.ip.bind": host,
        "s3.config": folder / "s3.json",
        "s3.port.iceberg": 0,
        "master.telemetry": "false",
        "master.volumeSizeLimitMB": 256,
        "volume.max": 32,
        "volume.preStopSeconds": 0,
        "master.raftHashicorp": "true",
        "master.electionTimeout": "200ms",
        "master.heartbeatInterval": "100ms",
    }
    command = [find_weed(), "server", "-s3", *(f"-{name}={value}" for name, value in options.items())]
    endpoint = f"{host}:{ports['s3.port']}"
    with (folder / "weed.log").open("w") as log:
        process = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
    try:
        until(lambda: process.poll() is not None or _make_bucket(endpoint))
        assert process.poll() is None, (folder / "weed.log").read_text()[-2000:]
        yield lambda path: f"s3://bucket/{path}?endpoint_override={endpoint}&scheme=http&region=us-east-1"
    finally:
        process.kill()
        process.wait()
        for port in ports.values():
            for leftover in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
                leftover.unlink()


def _make_bucket(endpoint):
    s3 = fs.S3FileSystem(
        access_key=_KEY,
        secret_key=_SECRET,
        endpoint_override=endpoint,
        scheme="http",
        region="us-east-1",
        allow_bucket_creation=True,
    )
    try:
        s3.create_dir("bucket")
        with s3.open_output_stream("bucket/ready") as stream:
            stream.write(bytes(4096))
    except OSError:
        return False
    return True
