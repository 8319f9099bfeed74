"""The statements that make tables, views and databases. A clause that is not named here is refused."""

from __future__ import annotations

from sparkloom_server.coordinator.confinement.sql import caching, databases, names
from sparkloom_server.coordinator.confinement.sql.queries import properties
from sparkloom_server.coordinator.confinement.sql.reading import Reader
from sparkloom_server.coordinator.confinement.sql.tokens import UncheckableError


def create_table(reader: Reader) -> None:
    reader.takes("IF NOT EXISTS")
    name, source = reader.name(), ""
    has_columns = _columns(reader)
    if reader.takes("USING"):
        source = names.shown(reader.name())
    options: dict[str, str] = {}
    while True:
        if reader.takes("OPTIONS"):
            _add(options, properties(reader.take("group")))
        elif reader.takes("LOCATION"):
            _add(options, {"path": reader.string()})
        elif reader.takes("PARTITIONED BY", "CLUSTER BY", "CLUSTERED BY", "SORTED BY"):
            reader.check([reader.take("group")])
        elif reader.takes("INTO"):
            reader.take("number")
            reader.takes("BUCKETS")
        elif not _comment(reader):
            break
    if reader.takes("AS") or reader.next.kind != "end":
        reader.query()
    elif not has_columns:
        reader.tables.infer_columns(source, options)
    reader.tables.create(name, source, options)


def create_view(reader: Reader) -> None:
    """A temporary one."""
    name = reader.name()
    has_columns = _columns(reader)
    if reader.takes("USING"):
        source = names.shown(reader.name())
        options = properties(reader.take("group")) if reader.takes("OPTIONS") else {}
        reader.end()
        reader.rules.source(source, options)
        if not has_columns:
            reader.tables.infer_columns(source, options)
        reader.tables.create_view(name)
        return
    _comment(reader)
    if not reader.takes("AS"):
        raise reader.unknown()
    if reader.has_parameters:
        # Their values would become part of the view's text, which Spark parses again.
        raise UncheckableError("A view with parameters", "Make it with createTempView.")
    reader.query()
    reader.tables.create_view(name)


def cache_table(reader: Reader) -> None:
    """Or uncaches it."""
    name = reader.name()
    if reader.takes("OPTIONS") and list(map(str.lower, properties(reader.take("group")))) != ["storagelevel"]:
        raise reader.unknown()
    if reader.next.kind != "end":
        raise caching.refusal()
    caching.check_table(reader.tables, name)


def create_database(reader: Reader) -> None:
    reader.takes("IF NOT EXISTS")
    name = reader.name()
    _comment(reader)
    location = reader.string() if reader.takes("LOCATION") else None
    _comment(reader)
    reader.end()
    databases.create(reader.tables, name, location)


def _columns(reader: Reader) -> bool:
    """Whether it lists any, and not only constraints."""
    if reader.next.word != "(":
        return False
    reader.check([group := reader.take("group")])
    return bool(group.inner) and group.inner[0].word not in (
        "CHECK",
        "CONSTRAINT",
        "FOREIGN",
        "PRIMARY",
        "UNIQUE",
    )


def _comment(reader: Reader) -> bool:
    return reader.takes("COMMENT") and bool(reader.take("string"))


def _add(options: dict[str, str], more: dict[str, str]) -> None:
    if options.keys() & more.keys():
        raise UncheckableError("A location or an option that is given twice")
    options.update(more)
