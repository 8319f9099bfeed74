"""Cutting a listing into pages.

A token holds the sort key of an entry and not its position, so entries that come or go move no other one
from its page to one that has been read.
"""

from __future__ import annotations

import base64
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import msgspec

from sparkloom_protos.errors import PlanError
from sparkloom_protos.v1.listings_pb2 import PageInfo

Entry = TypeVar("Entry")
Key = tuple[str | float, ...]


def page_of(
    entries: Iterable[Entry], key: Callable[[Entry], Key], listing: Any
) -> tuple[list[Entry], PageInfo]:
    """The entries that `listing.page` asks for, in the order of their keys. No two may have the same."""
    ordered = sorted(entries, key=key)
    total, size = len(ordered), listing.page.size
    start, stop = 0, size if listing.HasField("page") else total
    if listing.page.token:
        try:
            forward, edge = msgspec.json.decode(
                base64.b64decode(listing.page.token, b"-_", validate=True), type=tuple[bool, Key]
            )
            cut = (bisect_left if forward else bisect_right)(ordered, edge, key=key)
        except (ValueError, TypeError, msgspec.DecodeError):
            raise PlanError("The page token is not one of this listing's. Start at its first page.") from None
        start, stop = (cut, cut + size) if forward else (max(cut - size, 0), cut)
    info = PageInfo(total=total, skipped=start)
    if size and stop < total:
        info.next = _token(True, key(ordered[stop]))
    if size and start:
        info.previous = _token(False, key(ordered[start - 1]))
    return ordered[start:stop], info


def _token(forward: bool, edge: Key) -> str:
    """For the page that starts with this key, or else for the one that ends with it."""
    return base64.urlsafe_b64encode(msgspec.json.encode((forward, edge))).decode()
