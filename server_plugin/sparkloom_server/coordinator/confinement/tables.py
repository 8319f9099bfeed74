"""Who may use and change what is in Spark's own catalog.

A table is as open as its files. A view, a function or a database that a confined tenant made is that tenant's
alone. One that anybody else made has no owner: all may use it, and no confined tenant may change it.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypedDict

from sparkloom_protos.errors import NotAllowedError
from sparkloom_server.config import PREFIX
from sparkloom_server.coordinator.confinement.rules import Confinement

_HIVE = "org.apache.hadoop.hive.ql.io"
# Spark reads these of Hive's tables with its own sources.
_HIVE_FORMATS: dict[tuple[str, ...], str] = {
    (f"{_HIVE}.parquet.serde.ParquetHiveSerDe", f"{_HIVE}.parquet.MapredParquetInputFormat"): "parquet",
    (f"{_HIVE}.orc.OrcSerde", f"{_HIVE}.orc.OrcInputFormat"): "orc",
}
# The properties that Spark, Hive and Hadoop act on have a dot in their names, or are among these.
_PLAIN_PROPERTY = re.compile(r"(?!(external|storage_handler|path|location|provider|columns)$)[\w -]+", re.I)
_NAMES_A_PLACE = re.compile(r"(path|location|dir|directory|folder|url|uri)s?$", re.I)
_NAMES_A_CLASS = re.compile(r"(impl|class|factory)$", re.I)
_COMPUTES_A_NAME = re.compile(r"identifier[^!-~]*(\(|/\*|--)", re.I)
_IS_A_PATH = re.compile(r"/|[\w+.-]+:/")


class Table(TypedDict):
    name: str
    owner: str | None
    is_view: bool
    provider: str
    hive_classes: list[str]
    options: dict[str, str]
    location: str


def is_open(confinement: Confinement, owner: str | None) -> bool:
    return owner in (None, confinement.caller.user)


def use(confinement: Confinement, what: str, owner: str | None) -> None:
    if not is_open(confinement, owner):
        raise confinement.refusal(f"Using another tenant's {what}")


def own(confinement: Confinement, what: str, owner: str | None) -> None:
    confinement.change(f"Changing the {what}")
    if owner != confinement.caller.user:
        raise confinement.refusal(f"Changing the {what}, which you did not make,")


def read(confinement: Confinement, table: Table) -> None:
    if table["is_view"]:
        use(confinement, f"view {table['name']}", table["owner"])
        return
    with _hiding_where(f"The table {table['name']}"):
        confinement.read(table["location"])
    _check_format(confinement, table)


def visible(confinement: Confinement, tables: Sequence[Table]) -> list[bool]:
    """Which of them a listing shows. No folder is opened for it."""

    def shows(table: Table) -> bool:
        if table["is_view"]:
            return is_open(confinement, table["owner"])
        try:
            _check_format(confinement, table)
        except NotAllowedError:
            return False
        return confinement.paths.allows(table["location"], writing=False)

    return [shows(table) for table in tables]


def write(confinement: Confinement, table: Table) -> None:
    read(confinement, table)
    confinement.source(table["provider"], {})
    confinement.write(table["location"])


def own_table(confinement: Confinement, table: Table) -> None:
    """Its definition. Whoever may write the files of a table without an owner may change that too."""
    if table["owner"] is None and not table["is_view"]:
        write(confinement, table)
    else:
        own(confinement, f"{'view' if table['is_view'] else 'table'} {table['name']}", table["owner"])


def check_partitions(confinement: Confinement, table: str, folders: Sequence[str], writing: bool) -> None:
    with _hiding_where(f"A partition of the table {table}", writing=writing):
        for folder in folders:
            (confinement.write if writing else confinement.read)(folder)


def database_folder(confinement: Confinement, name: str, location: str) -> str:
    """Where the tenant's managed tables of that database go."""
    if confinement.paths.allows(location, writing=True):
        return location
    # Without a root, it is a folder that every write is refused.
    return f"{confinement.paths.home or 'file:/your-first-root'}/spark-warehouse/{name}.db"


def check_definition(
    confinement: Confinement, named: Sequence[tuple[str, Any]], in_added_catalog: bool, of_database: bool
) -> None:
    """What a CREATE or an ALTER says. Spark's own catalog is guarded again when it is told of the change."""
    # What an added catalog does with a folder cannot be seen.
    reach = confinement.write if in_added_catalog or of_database else confinement.read
    for kind, value in named:
        match kind:
            case "location":
                reach(value)
            case "serde":
                raise confinement.refusal(
                    "A table with ROW FORMAT or STORED AS", "Name its format with USING."
                )
            case "options" | "properties" if in_added_catalog:
                _check_added_catalogs(confinement, value)
            case "provider" if not in_added_catalog:
                confinement.source(value, {})
            case "options":
                confinement.options(value)
            case "properties":
                if of_database and "location" in value:
                    reach(value.pop("location"))
                for key in value:
                    _check_property(confinement, key)
            case "propertyKeys" if not in_added_catalog:
                _check_property(confinement, value)


def check_stored_sql(confinement: Confinement, text: str) -> None:
    if _COMPUTES_A_NAME.search(text):
        raise confinement.refusal("IDENTIFIER in a permanent view or function", "Write the name out.")


def _check_property(confinement: Confinement, key: str) -> None:
    if not _PLAIN_PROPERTY.fullmatch(key):
        raise confinement.refusal(f"The property {key}", "Choose a name of your own, without a dot.")


def _check_added_catalogs(confinement: Confinement, properties: Mapping[str, str]) -> None:
    for key, value in properties.items():
        if _NAMES_A_CLASS.search(key):
            raise confinement.refusal(f"The property {key}")
        if _NAMES_A_PLACE.search(key) or (key != "comment" and _IS_A_PATH.match(value)):
            confinement.write(value)


def _check_format(confinement: Confinement, table: Table) -> None:
    provider = table["provider"] or "hive"
    if provider.lower() == "hive":
        provider = _HIVE_FORMATS.get(tuple(table["hive_classes"]), provider)
    # Hive's metastore adds that one.
    options = {key: value for key, value in table["options"].items() if key != "serialization.format"}
    confinement.source(provider, {})
    try:
        confinement.options(options)
    except NotAllowedError:
        raise confinement.refusal(f"An option of the table {table['name']}") from None


@contextmanager
def _hiding_where(what: str, *, writing: bool = False) -> Iterator[None]:
    """The usual refusal would show another tenant's path."""
    try:
        yield
    except NotAllowedError:
        settings = f"{PREFIX}allowedRoots{'' if writing else ' or readableRoots'}"
        raise NotAllowedError(f"{what} is not under a root of yours in {settings}.") from None
