"""A server whose tenants are confined, with the plugin or as a gateway."""

import json
from contextlib import ExitStack, contextmanager

import sparkloom as sl
from sparkloom_server.store.store import Store
from sparkloom_server.tokens import Tokens
from tests.servers import serving, serving_through_gateway
from tests.topics import tiny_encoder


class Building:
    """`ada` and `bob` each have a root of their own, may both write `common`, and may both read `library`.

    `trusted` may run code and reach every folder, and `boss` is a confined admin with no root. Nobody who is
    confined may reach `outside`.
    """

    def __init__(self, folder, *, gateway):
        self.folder, self.is_gateway, self.audit_log = folder, gateway, folder / "audit.log"
        self.roots = {name: folder / "roots" / name for name in ("ada", "bob")}
        self.common, self.library, self.outside = (folder / name for name in ("common", "library", "outside"))
        for each in (*self.roots.values(), self.common, self.library, self.outside):
            each.mkdir(parents=True)
        settings = {
            "authentication": "tokens",
            "admins": "boss",
            "auditLog": self.audit_log,
            "readableRoots": f"{self.library},{tiny_encoder()}",
            "tenant.trusted.allowUserCode": "true",
            "tenant.trusted.allowedRoots": "/",
            **{f"tenant.{name}.allowedRoots": f"{root},{self.common}" for name, root in self.roots.items()},
        }
        self.conf = {f"spark.sparkloom.{name}": value for name, value in settings.items()}
        self.server, self.resources, self._looms = None, ExitStack(), {}

    def url(self, tenant, **token_options):
        """With a new token. A stock client can use it too."""
        token, _ = Tokens(Store(str(self.server.store))).create(tenant, **token_options)
        return f"{self.server.url}/;token={token};user_id={tenant}"

    def __getitem__(self, tenant):
        """A connection that tests share. Leave its settings and its current database as they were."""
        if tenant not in self._looms:
            self._looms[tenant] = self.resources.enter_context(sl.connect(self.url(tenant)))
        return self._looms[tenant]

    def audited(self, **fields):
        lines = map(json.loads, self.audit_log.read_text().splitlines())
        return [line for line in lines if fields.items() <= line.items()]


@contextmanager
def building_on(folder, *, gateway):
    building = Building(folder, gateway=gateway)
    start = (
        serving_through_gateway(folder, own_conf=building.conf)
        if gateway
        else serving(folder, conf=building.conf)
    )
    with start as building.server, building.resources:
        yield building
