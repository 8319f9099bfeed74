"""Tenants' tokens. The store holds only their hashes, a file each, so they change while a server runs."""

from __future__ import annotations

import hashlib
import hmac
import re
import secrets
import time
from dataclasses import dataclass, replace

from sparkloom_protos.errors import CorruptFileError, NotFoundError, PlanError, StoreError
from sparkloom_protos.rules import TENANT, TOKEN_PREFIX
from sparkloom_server.store.store import Store

# The user_id of the sessions that jobs run in. No client may take it.
OWN_USER = "sparkloom-coordinator"
ROLES = READER, WRITER = "reader", "writer"
_FOLDER = "tokens"
_TOKEN = re.compile(rf"(?:{TOKEN_PREFIX})?([0-9a-f]{{12}})(?:_[0-9a-f]{{64}})?")


@dataclass(frozen=True)
class TokenRecord:
    id: str
    tenant: str
    # A slow hash would add nothing: a token has 256 random bits.
    sha256: str
    created_at: float
    revoked_at: float | None = None
    # Empty if none was named.
    person: str = ""
    role: str = WRITER

    @property
    def holder(self) -> str:
        return self.person or self.tenant


def is_tenant_name(name: str) -> bool:
    return TENANT.holds(name) and name != OWN_USER


class Tokens:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._last_seen: dict[str, TokenRecord] = {}

    def create(self, tenant: str, person: str | None = None, role: str = WRITER) -> tuple[str, TokenRecord]:
        if not is_tenant_name(tenant):
            raise PlanError(
                f"{tenant!r} cannot name a tenant. A name is {TENANT.wanted}, and not {OWN_USER}."
            )
        if person is not None and not TENANT.holds(person):
            raise PlanError(f"{person!r} cannot name a person. A name is {TENANT.wanted}.")
        if role not in ROLES:
            raise PlanError(f"A role is {READER} or {WRITER}, not {role!r}.")
        token_id = secrets.token_hex(6)
        token = f"{TOKEN_PREFIX}{token_id}_{secrets.token_hex(32)}"
        record = TokenRecord(token_id, tenant, _digest(token, role), time.time(), None, person or "", role)
        self._save(record)
        return token, record

    def every(self) -> list[TokenRecord]:
        records = filter(None, (self._read(name.removesuffix(".json")) for name in self._store.list(_FOLDER)))
        return sorted(records, key=lambda record: (record.tenant, record.created_at))

    def revoke(self, id_or_token: str) -> TokenRecord:
        parts = _TOKEN.fullmatch(id_or_token)
        record = self._read(parts[1]) if parts else None
        if record is None:
            raise NotFoundError(
                f"{self._store.uri} has no such token. `sparkloom tokens list` shows their ids."
            )
        record = replace(record, revoked_at=record.revoked_at or time.time())
        self._save(record)
        return record

    def find(self, token: str) -> TokenRecord | None:
        """None for a token that is unknown or revoked."""
        parts = _TOKEN.fullmatch(token)
        record = self._read_or_recall(parts[1]) if parts else None
        if record is None or record.revoked_at:
            return None
        return record if hmac.compare_digest(record.sha256, _digest(token, record.role)) else None

    def _read_or_recall(self, token_id: str) -> TokenRecord | None:
        """While the store is down, tenants can still ask after their jobs."""
        try:
            record = self._read(token_id)
        except CorruptFileError:
            record = None
        except StoreError:
            if token_id not in self._last_seen:
                raise
            return self._last_seen[token_id]
        if record:
            self._last_seen[token_id] = record
        else:
            self._last_seen.pop(token_id, None)
        return record

    def _read(self, token_id: str) -> TokenRecord | None:
        return self._store.read_json(f"{_FOLDER}/{token_id}.json", TokenRecord)

    def _save(self, record: TokenRecord) -> None:
        self._store.write_json(f"{_FOLDER}/{record.id}.json", record, durable=True)


def _digest(token: str, role: str) -> str:
    """It covers the role, so that a release that knows no roles refuses a reader's token."""
    return hashlib.sha256((token if role == WRITER else f"{role}:{token}").encode()).hexdigest()
