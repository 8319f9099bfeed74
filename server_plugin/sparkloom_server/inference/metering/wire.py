"""What a host's processes tell its reporter, as lines of JSON, and what that writes about the host."""

from __future__ import annotations

import msgspec

from sparkloom_server.inference.metering.receipts import Predicted

HOSTS = "hosts"
# A host's report is written at least this often, for as long as it says anything.
BEAT_SECONDS = 10


class Account(msgspec.Struct, frozen=True):
    # Who runs the model, and its name for that tenant.
    tenant: str
    model: str
    # Empty for a query.
    job: str = ""


class Count(msgspec.Struct, frozen=True, tag=True):
    account: Account
    predicted: Predicted


class Loaded(msgspec.Struct, frozen=True, order=True):
    tenant: str
    model: str
    device: str


class Holds(msgspec.Struct, frozen=True, tag=True):
    """All that a process has loaded now."""

    models: frozenset[Loaded]


class HostReport(msgspec.Struct, frozen=True):
    host: str
    # A model is here once for each process that holds it.
    loaded: list[Loaded]
    # Those whose receipts it has lately written, so that the coordinator need not look at all tenants'.
    tenants: list[str]
