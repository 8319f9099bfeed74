"""The one server that the tests of tenants share, and what they do on it."""

import json
import secrets
import subprocess
import sys
import urllib.request
from contextlib import ExitStack

import sparkloom as sl
from sparkloom_server.store.store import Store
from sparkloom_server.tokens import Tokens
from tests.server.tasks.text.text_models import tagger
from tests.servers import Server, free_port
from tests.topics import tiny_encoder, topic_rows

HUB_TOKEN, OPERATORS_HUB_TOKEN = (f"hf_{secrets.token_hex(16)}" for _ in range(2))
TURN_SECONDS = 2


class Office:
    """`boss` is an admin, `few` has quotas on jobs, `small` and `thrifty` on storage, and two have roots.

    All are confined but `coder`.
    """

    def __init__(self, folder, hub_url, hub_requests, hub_outage):
        self.folder, self.hub_requests, self.hub_outage = folder, hub_requests, hub_outage
        self.hub_url = hub_url
        self.audit_log, self.proxy_secret = folder / "audit.log", secrets.token_hex(32)
        self.metrics_port, self.ui_port = free_port(), free_port()
        (folder / "proxy-secret").write_text(f"{self.proxy_secret}\n")
        settings = {
            "authentication": "tokens,proxy",
            "proxySecretFile": folder / "proxy-secret",
            "admins": "boss",
            "auditLog": self.audit_log,
            "metricsPort": self.metrics_port,
            "allowedRoots": tiny_encoder().parent,
            "checkpointSeconds": TURN_SECONDS,
            "maxPlanMb": 0.5,
            "maxUploadGb": 0.01,
            "maxModelGb": 0.02,
            "maxNewTokens": 100,
            "tenant.few.maxRunningJobs": 1,
            "tenant.few.maxQueuedJobs": 2,
            "tenant.few.maxWorkers": 1,
            "tenant.coder.allowUserCode": "true",
            "tenant.rooted.allowedRoots": folder / "rooted",
            "tenant.visitor.allowedRoots": folder / "visitor",
            "tenant.thrifty.maxStoredGb": 0.0005,
            "tenant.small.maxStoredGb": 1.5 * sum(file.stat().st_size for file in tagger().iterdir()) / 1e9,
        }
        conf = {f"spark.sparkloom.{name}": value for name, value in settings.items()}
        conf |= {"spark.ui.enabled": "true", "spark.ui.port": self.ui_port, "spark.log.level": "INFO"}
        hub = {"HF_ENDPOINT": hub_url, "HF_HOME": str(folder / "hf"), "HF_TOKEN": OPERATORS_HUB_TOKEN}
        # `datasets` would report each load to the real hub.
        hub |= {"HF_UPDATE_DOWNLOAD_COUNTS": "0"}
        self.server = Server(folder, conf=conf, env={**hub, "HF_HUB_OFFLINE": "0", "no_proxy": "127.0.0.1"})
        self.tokens, self._looms, self.resources = {}, {}, ExitStack()

    def token(self, tenant):
        if tenant not in self.tokens:
            self.tokens[tenant], _ = Tokens(Store(str(self.server.store))).create(tenant)
        return self.tokens[tenant]

    def url(self, tenant):
        return f"{self.server.url}/;token={self.token(tenant)}"

    def __getitem__(self, tenant):
        if tenant not in self._looms:
            self._looms[tenant] = self.resources.enter_context(sl.connect(self.url(tenant)))
        return self._looms[tenant]

    def member(self, tenant, person, role="writer"):
        """A new connection, with a new token."""
        token, _ = Tokens(Store(str(self.server.store))).create(tenant, person, role)
        return self.resources.enter_context(sl.connect(f"{self.server.url}/;token={token}"))

    def audited(self, **fields):
        lines = map(json.loads, self.audit_log.read_text().splitlines())
        return [line for line in lines if fields.items() <= line.items()]

    def monitoring(self, path):
        return _get(self.metrics_port, path)

    def ui(self, path):
        return _get(self.ui_port, path)

    def ui_api(self, path):
        [application] = json.loads(self.ui("/api/v1/applications"))
        return json.loads(self.ui(f"/api/v1/applications/{application['id']}/{path}"))


def _get(port, path):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://127.0.0.1:{port}{path}", timeout=60) as page:
        return page.read().decode()


def server_command(*arguments):
    command = [sys.executable, "-m", "sparkloom_server", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=200, check=False)


def train(loom, model=None, **options):
    usual = {
        "task": sl.TextClassification(),
        "max_steps": 4,
        "workers": 1,
        "strategy": sl.FedAvg(sync_every=4),
    }
    return loom.train(model or tiny_encoder().as_uri(), topic_rows(24), **usual | options)


def endless(loom, **options):
    return train(loom, max_steps=10**7, strategy=sl.FedAvg(sync_every=20), **options)


def upload(loom, name):
    return loom.upload(tagger(), name=name, progress=False)
