"""A database of Spark's own catalog belongs to whoever may write to its folder."""

from __future__ import annotations

from sparkloom_protos.errors import PlanError
from sparkloom_server.coordinator.confinement.sql import functions, names, races
from sparkloom_server.coordinator.confinement.sql.catalog import SESSION_CATALOG
from sparkloom_server.coordinator.confinement.sql.tables import Tables
from sparkloom_server.coordinator.confinement.sql.tokens import Name

DEFAULT = (SESSION_CATALOG, "default")


def read(tables: Tables, name: Name) -> None:
    """Every session starts in the default one."""
    if (full_name := names.of_database(tables.catalog, name)) != DEFAULT:
        _folder(tables, full_name, writing=False)


def use(tables: Tables, name: Name) -> None:
    full_name = names.of_database(tables.catalog, name)
    tables.history.cleared.clear()
    if full_name[0] == SESSION_CATALOG:
        folder = None if full_name == DEFAULT else _folder(tables, full_name, writing=False)
        if not (folder and tables.rules.paths.allows(folder, writing=True)):
            functions.enter(tables, full_name)
            tables.enter(full_name)


def create(tables: Tables, name: Name, location: str | None) -> None:
    rules = tables.rules
    rules.change(f"Making the database {names.shown(name)}")
    full_name = names.of_database(tables.catalog, name)
    if full_name[0] == SESSION_CATALOG:
        if names.is_format(full_name[1]):
            raise rules.refusal(f"A database with the name of the format {full_name[1]}", "Choose another.")
        if location is None:
            way_out = f"Add LOCATION '{rules.paths.home or '<root>'}/{full_name[1]}'."
            raise rules.refusal("A database in the server's warehouse", way_out)
    if location is not None:
        rules.write(location)
    races.hold(rules.caller.user, full_name, to_create=True)


def drop(tables: Tables, name: Name, *, if_exists: bool) -> None:
    rules = tables.rules
    rules.change(f"Dropping the database {names.shown(name)}")
    full_name = names.of_database(tables.catalog, name)
    if folder := _folder(tables, full_name, writing=True, must_exist=not if_exists):
        rules.write(folder)
        for table in tables.catalog.tables_in(full_name):
            tables.drop(table)
    races.hold(rules.caller.user, full_name, to_create=False)


def _folder(tables: Tables, full_name: Name, *, writing: bool, must_exist: bool = True) -> str | None:
    if full_name[0] != SESSION_CATALOG:
        return None
    folder = tables.catalog.database_location(full_name)
    if folder is None and must_exist:
        raise PlanError(f"[SCHEMA_NOT_FOUND] The database {full_name[1]} cannot be found.")
    if folder is not None and not tables.rules.paths.allows(folder, writing=writing):
        roots = "allowedRoots" if writing else "allowedRoots or readableRoots"
        raise tables.rules.refusal(f"The database {full_name[1]}, which is not under your {roots},")
    return folder
