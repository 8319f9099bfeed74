"""Which catalog, database or file a name leads to."""

from __future__ import annotations

import re

from sparkloom_server.coordinator.confinement import lists
from sparkloom_server.coordinator.confinement.sql.catalog import SESSION_CATALOG, Catalog
from sparkloom_server.coordinator.confinement.sql.queries import KEYWORDS
from sparkloom_server.coordinator.confinement.sql.tokens import Name, UncheckableError

# PySpark has such a view made for each DataFrame in `spark.sql("... {df}", df=df)`, and dropped again.
PASSING_VIEW = "_pyspark_connect_temp_view_"
# Some catalogs take a path for a name.
_LIKE_A_PATH = re.compile(r"[/:\\]")


def is_file(name: Name) -> bool:
    """As in parquet.`/data/rows`."""
    return len(name) == 2 and (is_format(name[0]) or bool(_LIKE_A_PATH.search(name[1])))


def is_format(word: str) -> bool:
    return any(word.lower() in lists.names("sources", group) for group in ("allowed", "refused"))


def of_table(catalog: Catalog, name: Name, current: Name = ()) -> Name:
    """With its catalog. In Spark's own, it has three parts."""
    if len(name) > 1 and is_catalog(catalog, name[0]):
        return _checked(catalog, name, 3)
    current = current or catalog.current
    if len(name) > 1 and current[0] != SESSION_CATALOG:
        # If that catalog has no such table, Spark takes the name for a format and a path.
        raise UncheckableError(f"The name {shown(name)}", "Start it with its catalog.")
    return _checked(catalog, (*(current if len(name) == 1 else current[:1]), *name), 3)


def of_database(catalog: Catalog, name: Name) -> Name:
    if not is_catalog(catalog, name[0]):
        name = (catalog.current[0], *name)
    return _checked(catalog, (*name, "default") if shown(name).lower() == SESSION_CATALOG else name, 2)


def check_new(name: str) -> None:
    """Where a query has such a word, it is not always looked up."""
    if name.upper() in KEYWORDS or name.lower().startswith(PASSING_VIEW):
        raise UncheckableError(f"The name {name}", "Choose another.")


def keep_case_rule(setting: str) -> None:
    """A name could be checked under one rule, and used under the other."""
    if setting == "spark.sql.caseSensitive":
        raise UncheckableError(f"Changing the setting {setting}")


def shown(name: Name) -> str:
    return ".".join(name)


def is_catalog(catalog: Catalog, word: str) -> bool:
    return word.lower() == SESSION_CATALOG or catalog.is_added(word)


def _checked(catalog: Catalog, name: Name, length: int) -> Name:
    is_added = name[0].lower() != SESSION_CATALOG
    if _LIKE_A_PATH.search("".join(name)) or not (is_added or len(name) == length):
        raise UncheckableError(f"The name {shown(name)}", "Name a table or a database of a catalog.")
    if is_added:
        return name
    if name[1].lower() == catalog.fixed_setting("spark.sql.globalTempDatabase"):
        raise global_views()
    return (SESSION_CATALOG, "default" if name[1] == "DEFAULT" else name[1], *name[2:])


def global_views() -> UncheckableError:
    return UncheckableError("A global temporary view", "All tenants share those. Use a temporary view.")
