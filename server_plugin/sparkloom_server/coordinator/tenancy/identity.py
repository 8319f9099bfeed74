"""From a call's credentials to its tenant. The shim or the gateway holds the call to the answer."""

from __future__ import annotations

import hmac
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from sparkloom_protos.errors import NotAllowedError, SetupError
from sparkloom_protos.rules import TENANT
from sparkloom_server.config import PREFIX, Config
from sparkloom_server.store.store import Store
from sparkloom_server.tokens import READER, ROLES, WRITER, Tokens, is_tenant_name

_SHORTEST_SECRET = 32


@dataclass(frozen=True)
class Caller:
    # The tenant.
    user: str
    session: str
    # Empty without authentication.
    person: str = ""
    role: str = WRITER

    @property
    def is_reader(self) -> bool:
        return self.role != WRITER

    def own_config(self, config: Config) -> Config:
        """Its tenant's. A reader brings no code even in a trusted team, since code can change anything."""
        tenants = config.for_tenant(self.user)
        return replace(tenants, allow_user_code=False) if self.is_reader else tenants

    def is_confined(self, config: Config) -> bool:
        return self.own_config(config).confines


# From an envelope's name, its caller and its bytes to what Spark is given in its place.
Answer = Callable[[str, Caller, bytes], bytes]


class Authenticator:
    def __init__(self, config: Config, store: Store) -> None:
        self.config = config
        self._tokens = Tokens(store)
        if config.trusts("proxy"):
            self._proxy_secrets()

    def caller_with(self, headers: Mapping[str, str]) -> Caller:
        """Without a session."""
        if self.config.trusts("proxy") and headers["x-sparkloom-proxy-secret"]:
            return self._named_by_proxy(headers)
        if not self.config.trusts("tokens"):
            raise NotAllowedError("This server takes calls only through its proxy. Connect to that.")
        scheme, _, token = headers["authorization"].partition(" ")
        if scheme.lower() != "bearer":
            raise NotAllowedError(
                'This server needs a token, as in "sc://host:15002/;token=...". Its operator makes one with '
                "`sparkloom tokens create`."
            )
        record = self._tokens.find(token)
        if record is None:
            raise NotAllowedError("The token is unknown or revoked. Ask the server's operator for a new one.")
        return Caller(record.tenant, "", record.holder, record.role)

    def _named_by_proxy(self, headers: Mapping[str, str]) -> Caller:
        tenant, proof = headers["x-sparkloom-tenant"], headers["x-sparkloom-proxy-secret"]
        person, role = headers["x-sparkloom-person"] or tenant, headers["x-sparkloom-role"] or WRITER
        if not any(hmac.compare_digest(proof.encode(), secret) for secret in self._proxy_secrets()):
            raise NotAllowedError(
                "The call did not come from this server's proxy, or the proxy's secret is old."
            )
        if not is_tenant_name(tenant):
            raise NotAllowedError(f"The proxy must name one tenant, in {TENANT.wanted}.")
        if not TENANT.holds(person):
            raise NotAllowedError(f"The proxy must name one person or none, in {TENANT.wanted}.")
        if role not in ROLES:
            raise NotAllowedError(f"The proxy must name the role {READER} or {WRITER}, or none.")
        return Caller(tenant, "", person, role)

    def _proxy_secrets(self) -> list[bytes]:
        """One a line, and read each time, so that a secret can be changed with no call refused."""
        try:
            secrets = Path(self.config.proxy_secret_file).read_bytes().split()
        except OSError as error:
            raise SetupError(f"The server cannot read {PREFIX}proxySecretFile: {error.strerror}.") from None
        if not secrets or min(map(len, secrets)) < _SHORTEST_SECRET:
            raise SetupError(
                f"Each line of {PREFIX}proxySecretFile needs {_SHORTEST_SECRET} characters or more. "
                "`openssl rand -hex 32` makes one."
            )
        return secrets
