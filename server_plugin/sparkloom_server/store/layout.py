"""Where things lie in the store, and its format version. docs/store.md describes both."""

from __future__ import annotations

import hashlib
import re
import uuid
from dataclasses import dataclass, field
from functools import cache

from sparkloom_protos.errors import SetupError, StoreError
from sparkloom_server.store.store import Store

FORMAT_VERSION = 2
OWNERS, MODELS = "owners", "models"
FORMAT_FILE = "format.json"


@dataclass(frozen=True)
class Format:
    format_version: int
    # Tells this store from another that has the same URI on a different host.
    store_id: str
    # The records that a migration has yet to do, or could not.
    unmigrated: list[str] = field(default_factory=list)


def open_format(store: Store) -> Format:
    """Makes the store if it is new."""
    found: Format | None = store.read_json(FORMAT_FILE, Format)
    if found is None:
        found = Format(FORMAT_VERSION, uuid.uuid4().hex)
        store.write_json(FORMAT_FILE, found, durable=True)
    if found.format_version > FORMAT_VERSION:
        raise SetupError(
            f"The store {store.shown} has format {found.format_version}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade Sparkloom on the server."
        )
    return found


@cache
def require_visible(uri: str, store_id: str) -> None:
    """Run by each executor before its first use of the store."""
    try:
        found: Format | None = Store(uri).read_json(FORMAT_FILE, Format)
    except StoreError as error:
        raise StoreError(
            "An executor cannot read the store. Give executors its credentials with "
            f"spark.executorEnv.*. {error}"
        ) from None
    if found is None or found.store_id != store_id:
        raise SetupError(
            f"An executor cannot see the store {Store(uri).shown}. Set spark.sparkloom.store "
            "(sparkloom serve --store) to a place that all hosts share, such as s3://bucket/sparkloom."
        )


def owner_folder(owner: str) -> str:
    """Safe, short and distinct for any name, even where the file system ignores case."""
    readable = re.sub("[^a-z0-9]+", "-", owner.lower()).strip("-")[:32] or "anonymous"
    return f"{OWNERS}/{readable}-{hashlib.sha256(owner.encode()).hexdigest()[:24]}"
