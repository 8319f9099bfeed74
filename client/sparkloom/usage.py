"""What tenants have used, as plain values."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from sparkloom.production import all_fields
from sparkloom_protos.v1 import usage_pb2


def usage_rows(usage: Iterable[usage_pb2.Usage]) -> list[dict[str, Any]]:
    tenants: list[dict[str, Any]] = []
    for each in usage:
        amounts = {name: getattr(each, name) for name in ("slot_seconds", "rows", "stored_bytes")}
        amounts["endpoints"] = list(map(all_fields, each.endpoints))
        if each.job:
            tenants[-1]["jobs"].append({"id": each.job, "name": each.name, **amounts})
        else:
            tenants.append({"tenant": each.tenant, **amounts, "jobs": []})
    return tenants
