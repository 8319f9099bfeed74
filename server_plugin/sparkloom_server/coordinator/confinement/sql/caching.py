"""All sessions share the upstream's cache, in which a plan stands for every equal one.

So a tenant may cache, or uncache, only a plan that no other confined tenant can make.
"""

from __future__ import annotations

from sparkloom_server.coordinator.confinement.nodes import Node
from sparkloom_server.coordinator.confinement.sql.tables import Tables
from sparkloom_server.coordinator.confinement.sql.tokens import Name, UncheckableError, name_in

_OWN_ROWS = ("LocalRelation", "CachedLocalRelation", "ChunkedCachedLocalRelation", "CachedRemoteRelation")


def check_frame(tables: Tables, request: Node) -> None:
    waiting = [request.relation]
    while waiting:
        node = waiting.pop()
        kind = node.descriptor.name
        if (
            kind in _OWN_ROWS
            or (kind == "DataSource" and any(map(tables.rules.paths.is_private, node.paths)))
            or (kind == "NamedTable" and _is_private(tables, name_in(node.unparsed_identifier)))
        ):
            return
        # Its references need not be part of the plan.
        waiting += [node.root] if kind == "WithRelations" else node.children()
    raise refusal()


def check_table(tables: Tables, name: Name) -> None:
    tables.read(name)
    if not _is_private(tables, name):
        raise refusal()


def refusal() -> UncheckableError:
    return UncheckableError(
        "A change to the cache, which all tenants share, for rows that may not be yours alone",
        "Cache a table or a DataFrame that reads your own root or your own rows, or use localCheckpoint().",
    )


def _is_private(tables: Tables, name: Name) -> bool:
    location = (tables.catalog.table(name) or {}).get("location")
    return bool(location) and tables.rules.paths.is_private(str(location))
