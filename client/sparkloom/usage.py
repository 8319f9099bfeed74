"""What tenants have used, as plain values."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from sparkloom.options.messages import build
from sparkloom.production import all_fields
from sparkloom.transport.link import Link
from sparkloom_protos.rules import MAX_PAGE
from sparkloom_protos.v1 import usage_pb2


def fetch_usage(link: Link, *, all_tenants: bool, days: int | None) -> list[dict[str, Any]]:
    values = {"all_tenants": all_tenants, "days": days, "page": {"size": MAX_PAGE}}
    listing, usage = build(usage_pb2.UsageListing, values, owner="usage"), list[usage_pb2.Usage]()
    while True:
        reply = link.query(usage=listing).usage
        usage += reply.usage
        if not reply.page.next:
            return usage_rows(usage)
        listing.page.token = reply.page.next


def usage_rows(usage: Iterable[usage_pb2.Usage]) -> list[dict[str, Any]]:
    """Every page repeats the totals, and the last page's hold."""
    tenants: dict[str, dict[str, Any]] = {}
    for each in usage:
        amounts = {name: getattr(each, name) for name in ("slot_seconds", "rows", "stored_bytes")}
        amounts["endpoints"] = list(map(all_fields, each.endpoints))
        if each.job:
            tenants[each.tenant]["jobs"].append({"id": each.job, "name": each.name, **amounts})
            continue
        amounts["predictions"] = list(map(all_fields, each.predictions))
        if each.days:
            amounts["days"] = list(map(all_fields, each.days))
        jobs = tenants.get(each.tenant, {}).get("jobs", [])
        tenants[each.tenant] = {"tenant": each.tenant, **amounts, "jobs": jobs}
    return list(tenants.values())
