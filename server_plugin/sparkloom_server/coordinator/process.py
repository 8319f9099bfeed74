"""What the coordinator's process sets before it imports the hub's library, which reads it only then."""

from __future__ import annotations

import os
from collections.abc import Mapping

from sparkloom_server.config import PREFIX
from sparkloom_server.coordinator import failures
from sparkloom_server.coordinator.ops import logs
from sparkloom_server.store.cache import cache_root


def prepare_process(properties: Mapping[str, str]) -> None:
    logs.log_to_stderr()
    if properties.get(f"{PREFIX}authentication", "") not in ("", "none"):
        # Or the driver's own hub login would open its gated models to all.
        os.environ.setdefault("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")
        # The usual cache holds what that login has fetched, and serves it without asking the hub. An operator
        # who shares the login, or keeps the driver offline, means tenants to use it.
        if _is_on("HF_HUB_DISABLE_IMPLICIT_TOKEN") and not _is_on("HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"):
            os.environ["HF_HUB_CACHE"] = str(cache_root() / "public-hub")
        failures.quotes_errors = False
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    # So that what was fetched with a token lies only in its repository's folder, and is deleted there.
    os.environ["HF_HUB_DISABLE_SHARED_BLOBS"] = "1"


def _is_on(*variables: str) -> bool:
    """As the hub's library reads them."""
    return next(filter(None, map(os.environ.get, variables)), "").upper() in ("1", "ON", "YES", "TRUE")
