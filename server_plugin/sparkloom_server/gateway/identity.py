"""Who makes a call, and so which user_id its requests may carry."""

from __future__ import annotations

import hmac
import json
from collections.abc import Callable
from functools import partial

from cachetools.func import ttl_cache

from sparkloom_protos.errors import NotAllowedError
from sparkloom_server.coordinator.tenancy.identity import Answer, Caller
from sparkloom_server.tokens import OWN_USER

Headers = list[tuple[str, str | bytes]]
# From the user and the session that a request names to the caller that it goes on as.
CallerFor = Callable[[str, str], Caller]
Identify = Callable[[Headers], CallerFor]

_CREDENTIALS = (
    "authorization",
    "x-sparkloom-tenant",
    "x-sparkloom-person",
    "x-sparkloom-role",
    "x-sparkloom-proxy-secret",
)
# How long a revoked token may still be accepted.
_TRUST_SECONDS = 2


def anyone(_: Headers) -> CallerFor:
    return _unchecked


def tenants(answer: Answer) -> Identify:
    @ttl_cache(maxsize=4096, ttl=_TRUST_SECONDS)
    def tenant_with(credentials: bytes) -> dict[str, str]:
        return json.loads(answer("Authenticate", Caller("", ""), credentials))

    def identify(headers: Headers) -> CallerFor:
        credentials = {name: _header(headers, name) for name in _CREDENTIALS}
        return partial(_as_tenant, tenant_with(json.dumps(credentials).encode()))

    return identify


def own_coordinator(secret: str) -> Identify:
    def identify(headers: Headers) -> CallerFor:
        if not hmac.compare_digest(_header(headers, "x-sparkloom-coordinator").encode(), secret.encode()):
            raise NotAllowedError("This port is the gateway's own. Connect to the one that it announced.")
        # It reads a caller's data in the caller's session, so it may be any user.
        return Caller

    return identify


def _header(headers: Headers, name: str) -> str:
    # A header that is sent twice matches nothing.
    return ",".join(str(value) for key, value in headers if key == name)


def _unchecked(claimed: str, session: str) -> Caller:
    if claimed == OWN_USER:
        raise NotAllowedError(f"The user_id {claimed} is the server's own. Choose another.")
    return Caller(claimed, session)


def _as_tenant(tenant: dict[str, str], claimed: str, session: str) -> Caller:
    if claimed not in ("", name := tenant["name"]):
        raise NotAllowedError(
            f"You are signed in as {name}, and the call names another user. "
            f"Put ;user_id={name} in the address."
        )
    return Caller(name, session, tenant["person"], tenant["role"])
