"""What a name means can change between our check and Spark's use of it. These records keep that harmless."""

from __future__ import annotations

import math
import threading
from dataclasses import dataclass, field

from cachetools import TTLCache

from sparkloom_protos.errors import NotAllowedError
from sparkloom_server.coordinator.confinement.sql.tokens import Name
from sparkloom_server.coordinator.tenancy.identity import Caller

# Enough for the several requests of one query, and less than an upstream takes to restart.
_CLEARED_SECONDS = 2
_HELD_SECONDS = 60
_IDLE_SECONDS = 24 * 3600


@dataclass
class History:
    """Of one session. Any of its earlier requests may still be waiting for Spark to resolve its names."""

    # The tables that it has named without a database, each with whether that was to change them.
    bare_names: dict[str, bool] = field(default_factory=dict)
    bare_functions: set[str] = field(default_factory=set)
    # The databases that it has switched to, and in which others make tables too.
    shared_databases: set[Name] = field(default_factory=set)
    # In lower case. An insert into a view would go to whichever files the view reads.
    views: set[str] = field(default_factory=set)
    changed: set[str] = field(default_factory=set)
    # What it was just found to be allowed to read, and the functions to call.
    cleared: TTLCache[Name | str, bool] = field(default_factory=lambda: TTLCache(1000, _CLEARED_SECONDS))
    lock: threading.Lock = field(default_factory=threading.Lock)


_lock = threading.Lock()
# Neither has a largest size, since a tenant could then push an entry out.
_histories: TTLCache[tuple[str, str], History] = TTLCache(math.inf, _IDLE_SECONDS)
_holders: TTLCache[Name, dict[str, bool]] = TTLCache(math.inf, _HELD_SECONDS)


def history(caller: Caller) -> History:
    key = caller.user, caller.session.lower()
    with _lock:
        found = _histories[key] = _histories.get(key) or History()
        return found


def hold(tenant: str, name: Name, *, to_create: bool) -> None:
    """A table or a database that is absent, or about to be, must not turn into another tenant's."""
    key = tuple(part.lower() for part in name)
    with _lock:
        holders = _holders.get(key, {})
        if any(to_create or creates for other, creates in holders.items() if other != tenant):
            raise NotAllowedError(
                f"Another tenant has just used the name {'.'.join(name[1:])}. Choose another name, or try "
                "again in a minute."
            )
        _holders[key] = holders | {tenant: to_create or holders.get(tenant, False)}
