"""Whether the caller may reach what a table's name stands for."""

from __future__ import annotations

from collections.abc import Mapping

from sparkloom_protos.errors import NotAllowedError, PlanError
from sparkloom_server.coordinator.confinement import lists
from sparkloom_server.coordinator.confinement.rules import Confinement
from sparkloom_server.coordinator.confinement.sql import names, races
from sparkloom_server.coordinator.confinement.sql.catalog import SESSION_CATALOG, Catalog, Description
from sparkloom_server.coordinator.confinement.sql.names import PASSING_VIEW, shown
from sparkloom_server.coordinator.confinement.sql.queries import uses_of
from sparkloom_server.coordinator.confinement.sql.tokens import Name, UncheckableError, name_in, tokenize

_MOST_PARTITIONS = 200


class Tables:
    def __init__(self, rules: Confinement, catalog: Catalog, history: races.History) -> None:
        self.rules, self.catalog, self.history = rules, catalog, history
        self._views_seen: set[str] = set()

    def read(self, name: Name, *, is_sure: bool = True) -> None:
        """A name that may mean something other than a table need not exist."""
        if name in self.history.cleared or (len(name) == 1 and name[0].startswith(PASSING_VIEW)):
            return
        if names.is_file(name):
            self.rules.source(name[0], {"path": name[1]})
            self.infer_columns(name[0], {"path": name[1]})
        elif len(name) > 1:
            self.reach(names.of_table(self.catalog, name))
        elif _is_temporary(found := self.catalog.table(name, is_likely=is_sure)):
            self._read_view(name[0], found)
        elif found and found.get("catalog_name") == SESSION_CATALOG:
            self._check(full_name := (SESSION_CATALOG, *found["namespace"], *name), found, writing=False)
            self._note_bare(full_name, writing=False)
        else:
            self.reach(self._in_full(name, writing=False), must_exist=is_sure or found is not None)
            return
        self.history.cleared[name] = True

    def change(self, name: Name) -> None:
        """Its rows or its columns."""
        self.rules.change(f"Changing {shown(name)}")
        if names.is_file(name):
            self.infer_columns(name[0], {"path": name[1]})
            self.rules.source(name[0], {"path": name[1]}, writing=True)
        else:
            self.keep_from_views(name)
            self.reach(self._in_full(name, writing=True), writing=True)

    def infer_columns(self, source: str, options: Mapping[str, str]) -> None:
        """A Parquet footer can hold code, and only in a DataFrame can the gateway fix the schema first."""
        if (source or self.rules.installed.default_source).lower() != "parquet":
            return
        paths = [value for key, value in options.items() if key.lower() in ("path", "paths")]
        if not paths or not all(map(self.rules.paths.is_read_only_for_all, paths)):
            raise UncheckableError(
                "Taking a table's columns from Parquet files that tenants can write",
                "List the columns in CREATE TABLE, or use spark.read.parquet and a temporary view.",
            )

    def keep_from_views(self, name: Name) -> None:
        if len(name) > 1:
            return
        word = name[0].lower()
        if word in self.history.views or word.startswith(PASSING_VIEW) or self.is_view(name):
            way_out = "Write to its files, or name a table with its database."
            raise self.rules.refusal(f"Changing the temporary view {name[0]}", way_out)
        self.history.changed.add(word)

    def is_view(self, name: Name) -> bool:
        """A temporary one."""
        return len(name) == 1 and _is_temporary(self.catalog.table(name, is_likely=False))

    def create(self, name: Name, source: str, options: Mapping[str, str], *, appends: bool = False) -> None:
        """Or replaces it. A location counts as the option "path"."""
        self.rules.change(f"Making the table {shown(name)}")
        full_name = self._in_full(name, writing=True)
        if full_name[0] != SESSION_CATALOG:
            if source and source.lower() not in lists.names("sources", "tables"):
                self.rules.source(source, {})
            self.rules.options(options, writing=True)
            return
        _, database, table = full_name
        names.check_new(table)
        self.rules.source(source, {})
        if (found := self.catalog.table(full_name, is_likely=False)) is not None:
            self._check(full_name, found, writing=True)
        if not (found and appends):
            folder = f"{self.catalog.database_location(full_name[:2]) or 'none:'}/{table.lower()}"
            has_location = "path" in map(str.lower, options)
            if not (
                self.rules.paths.allows(folder, writing=True) or (has_location and database == "default")
            ):
                raise self.rules.refusal(
                    f"Making a table in the database {database}, which is not under your allowedRoots,",
                    f"Make one with CREATE DATABASE x LOCATION '{self.rules.paths.home or '<root>'}/x'.",
                )
            if database != "default" or not has_location:
                self.rules.write(folder)
        # Even to be read, since its name could otherwise be checked for one folder and used for another.
        self.rules.options(options, writing=True)
        races.hold(self.rules.caller.user, full_name, to_create=True)

    def drop(self, name: Name) -> None:
        self.rules.change(f"Dropping {shown(name)}")
        full_name = self._in_full(name, writing=True)
        if self.reach(full_name, writing=True, must_exist=False):
            races.hold(self.rules.caller.user, full_name, to_create=False)

    def create_view(self, name: Name) -> None:
        names.check_new(name[-1])
        if name[-1].lower() in self.history.changed:
            what = f"A view with the name of the table {name[-1]}, which this session has changed,"
            raise self.rules.refusal(what, "Choose another name.")
        self.history.views.add(name[-1].lower())
        self.history.cleared.clear()

    def drop_view(self, name: Name) -> None:
        """A query that was checked for the view may then find a table of that name."""
        try:
            full_name = self._in_full(name, writing=False)
            self.reach(full_name, must_exist=False)
        except (NotAllowedError, UncheckableError):
            what = f"Dropping the view {shown(name)}, a name that is also out of your reach,"
            raise self.rules.refusal(what, "You can replace a temporary view.") from None
        if full_name[0] != SESSION_CATALOG and not self.is_view(name):
            self.rules.change(f"Dropping {shown(name)}")

    def enter(self, database: Name) -> None:
        """One in which others make tables too is about to be the session's current one."""
        for table, writing in self.history.bare_names.items():
            self._check_namesake((*database, table), writing=writing)
        self.history.shared_databases.add(database)

    def reach(self, full_name: Name, *, writing: bool = False, must_exist: bool = True) -> bool:
        """Whether Spark's own catalog has it."""
        if full_name[0] != SESSION_CATALOG:
            return False
        found = self.catalog.table(full_name, is_likely=must_exist)
        if found is not None:
            self._check(full_name, found, writing=writing)
        elif must_exist:
            # Not left to Spark, since someone could make the table meanwhile.
            raise _not_found(full_name)
        else:
            races.hold(self.rules.caller.user, full_name, to_create=False)
        return found is not None

    def _check(self, full_name: Name, found: Description, *, writing: bool) -> None:
        name = shown(full_name[1:])
        if found.get("type") not in ("MANAGED", "EXTERNAL") or not found.get("provider"):
            way_out = "Use a table of files, or a temporary view."
            raise UncheckableError(f"{name}, which is a lasting view or no table of files,", way_out)
        self._check_location(name, found.get("location", ""), writing=writing)
        # Hive's metastore adds this one.
        options = {
            k: v for k, v in found.get("storage_properties", {}).items() if k != "serialization.format"
        }
        self.rules.source(found["provider"], options, writing)
        if found.get("partition_columns") and found.get("partition_provider") == "Catalog":
            if len(partitions := self.catalog.partitions(full_name)) > _MOST_PARTITIONS:
                what = f"The table {name}, which has over {_MOST_PARTITIONS} partitions to check,"
                raise UncheckableError(what, "Use its folder by its path.")
            for partition in partitions:
                location = self.catalog.partition_location(full_name, partition)
                self._check_location(name, location, writing=writing)

    def _check_location(self, name: str, location: str, *, writing: bool) -> None:
        # The refusal of a path would tell where another's table is.
        if not self.rules.paths.allows(location, writing=writing):
            roots = "allowedRoots" if writing else "allowedRoots or readableRoots"
            raise self.rules.refusal(f"The table {name}, whose files are not all under your {roots},")
        (self.rules.write if writing else self.rules.read)(location)

    def _read_view(self, view: str, found: Description | None) -> None:
        """Spark keeps a view that SQL made as text, and finds its tables anew at each use."""
        if not found or "view_text" not in found or view in self._views_seen:
            return
        self._views_seen.add(view)
        home = name_in(found["view_catalog_and_namespace"])
        for name, is_sure in uses_of(tokenize(found["view_text"]), is_query=True).tables.items():
            if names.is_file(name):
                self.read(name)
                continue
            inner = self.catalog.table(name, is_likely=False) if len(name) == 1 else None
            if _is_temporary(inner):
                self._read_view(name[0], inner)
            self.reach(
                names.of_table(self.catalog, name, home), must_exist=is_sure and not _is_temporary(inner)
            )

    def _in_full(self, name: Name, *, writing: bool) -> Name:
        self.history.cleared.clear()
        if names.is_file(name):
            raise self.rules.refusal(f"The name {shown(name)}", "Name a table.")
        full_name = names.of_table(self.catalog, name)
        if len(name) == 1:
            self._note_bare(full_name, writing=writing)
        return full_name

    def _note_bare(self, full_name: Name, *, writing: bool) -> None:
        """The session may be in another database by the time that Spark looks for the table."""
        table = full_name[-1]
        for database in self.history.shared_databases - {full_name[:2]}:
            self._check_namesake((*database, table), writing=writing)
        self.history.bare_names[table] = writing or self.history.bare_names.get(table, False)

    def _check_namesake(self, full_name: Name, *, writing: bool) -> None:
        try:
            self.reach(full_name, writing=writing, must_exist=False)
        except (NotAllowedError, UncheckableError):
            raise self.rules.refusal(
                f"Using both the database {full_name[1]} and the bare name {full_name[2]} in one session",
                "A table out of your reach has that name there. Name tables with their databases.",
            ) from None


def _is_temporary(found: Description | None) -> bool:
    return found is not None and (found.get("catalog_name"), found.get("type")) == ("system", "VIEW")


def _not_found(full_name: Name) -> PlanError:
    return PlanError(
        f"[TABLE_OR_VIEW_NOT_FOUND] The table or view {shown(full_name[1:])} cannot be found. If you meant "
        "no table, put any column that has a keyword's name in backticks."
    )
