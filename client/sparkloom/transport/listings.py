"""Asking for jobs and models, which the server filters and sends a page at a time."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from typing import Any

from sparkloom.options.messages import build
from sparkloom.transport.link import Link
from sparkloom_protos.errors import PlanError
from sparkloom_protos.rules import MAX_PAGE
from sparkloom_protos.v1.jobs_pb2 import JobListing
from sparkloom_protos.v1.models_pb2 import ModelListing


def job_listing(
    status: str | Sequence[str] | None = None, kind: str | None = None, **others: Any
) -> JobListing:
    statuses = list(map(_lowered, status)) if isinstance(status, list | tuple | set) else _lowered(status)
    # The server would take none for all.
    if statuses == []:
        raise PlanError("status is empty. Name one, such as 'failed', or leave it out.")
    listing = build(JobListing, {"status": statuses, "kind": _lowered(kind), **others}, owner="jobs")
    listing.all_tenants |= listing.HasField("owner")
    return listing


def model_listing(**filters: Any) -> ModelListing:
    listing = build(ModelListing, filters, owner="models")
    owner, slash, name = listing.name.rpartition("/")
    if {":", "@"} & set(name):
        raise PlanError(f"name takes no version or alias. It is such as 'topics', not {listing.name!r}.")
    if slash:
        listing.owner, listing.name, listing.all_tenants = owner, name, True
    return listing


def check_limit(limit: Any) -> None:
    if limit is not None and (
        isinstance(limit, bool) or not isinstance(limit, numbers.Integral) or limit < 0
    ):
        raise PlanError(f"limit must be a whole number, not negative, not {limit!r}.")


def fetch(
    link: Link, what: str, listing: JobListing | ModelListing, limit: int | None
) -> tuple[list[Any], int]:
    """The first `limit` of the "jobs" or the "models", and how many there are in all."""
    check_limit(limit)
    found: list[Any] = []
    while True:
        listing.page.size = MAX_PAGE if limit is None else min(MAX_PAGE, limit - len(found))
        reply = getattr(link.query(**{what: listing}), what)
        found += getattr(reply, what)
        if not reply.page.next or len(found) == limit:
            # Not the total, which also counts those that have come before the first page meanwhile.
            return found, len(found) + reply.page.total - reply.page.skipped - len(getattr(reply, what))
        listing.page.token = reply.page.next


def _lowered(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value
