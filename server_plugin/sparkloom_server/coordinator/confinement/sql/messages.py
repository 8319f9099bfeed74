"""The messages of Spark Connect that hold SQL, or the name of a table, a view or a database."""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import partial

from pyspark.sql.connect import proto

from sparkloom_server.coordinator.confinement import lists
from sparkloom_server.coordinator.confinement.nodes import Node
from sparkloom_server.coordinator.confinement.sql import caching, databases, names
from sparkloom_server.coordinator.confinement.sql.catalog import SESSION_CATALOG
from sparkloom_server.coordinator.confinement.sql.functions import check_function
from sparkloom_server.coordinator.confinement.sql.statements import check_expression, check_statement
from sparkloom_server.coordinator.confinement.sql.tables import Tables
from sparkloom_server.coordinator.confinement.sql.tokens import (
    Name,
    UncheckableError,
    crowded_markers,
    name_in,
    refuse_variables,
)

Check = Callable[[Tables, Node], None]
_V1, _V2 = proto.WriteOperation, proto.WriteOperationV2
_COLLECTIONS = ("array", "map", "map_from_arrays")
# Their fields have names, which are pasted in too.
_WITH_NAMES = ("Struct", "UDT", "Unparsed")
# The parser counts characters, and Java counts each of these twice.
_WIDE = re.compile("[\U00010000-\U0010ffff]")


def _check_parameters(text: str, node: Node) -> bool:
    """Whether it has any. From 4.1, Spark pastes their values into the text, where they must stay values."""
    named = {**node.args, **node.named_arguments}
    waiting = [*named.values(), *node.pos_args, *node.pos_arguments]
    if not waiting:
        return False
    while waiting:
        value = waiting.pop()
        is_computed = value.descriptor.name == "Expression" and not (
            "literal" in value.present or value.unresolved_function.function_name in _COLLECTIONS
        )
        if is_computed or value.descriptor.name in _WITH_NAMES:
            raise UncheckableError("A parameter that is no plain value, array or map")
        waiting += value.children()
    if _WIDE.search(text):
        raise UncheckableError("SQL with both parameters and a character such as an emoji", "Pass it as one.")
    # With -1 for its value, `-?` starts a comment.
    if crowded_markers(text, set(map(str.lower, named))):
        raise UncheckableError("A parameter that touches a sign, a word or a quote", "Put spaces around it.")
    return True


def _sql(tables: Tables, node: Node) -> None:
    if text := node.query or node.sql:
        check_statement(text, tables, has_parameters=_check_parameters(text, node))


def _expression(tables: Tables, node: Node) -> None:
    check_expression(node.expression, tables)


def _with_relations(tables: Tables, node: Node) -> None:
    """Spark makes each a view for a moment, which would replace and then drop one of the same name."""
    if "sql" in node.root.present:
        for alias in (each.subquery_alias.alias for each in node.references):
            if not (alias.startswith(names.PASSING_VIEW) and alias.isidentifier()):
                raise UncheckableError(f"SQL with a DataFrame named {alias!r}", "Use a temporary view.")


def _parsed(field: str, tables: Tables, node: Node) -> None:
    refuse_variables(getattr(node, field))


def _call(tables: Tables, node: Node) -> None:
    if node.function_name.lower() not in lists.names("functions", "allowed"):
        check_function(tables, name_in(node.function_name))


def _read(tables: Tables, node: Node) -> None:
    tables.read(name_in(node.unparsed_identifier))


def _write(tables: Tables, node: Node) -> None:
    if "table" in node.present:
        name = name_in(node.table.table_name)
        if node.table.save_method == _V1.SaveTable.TABLE_SAVE_METHOD_SAVE_AS_TABLE:
            tables.create(name, node.source, node.options, appends=node.mode == _V1.SAVE_MODE_APPEND)
        else:
            tables.change(name)


def _write_v2(tables: Tables, node: Node) -> None:
    name = name_in(node.table_name)
    if node.mode in (_V2.MODE_CREATE, _V2.MODE_REPLACE, _V2.MODE_CREATE_OR_REPLACE):
        tables.create(name, node.provider, node.options)
    else:
        tables.change(name)


def _write_stream(tables: Tables, node: Node) -> None:
    if node.format.lower() == "memory" and node.query_name:
        tables.create_view(name_in(node.query_name))
    if "table_name" in node.present:
        tables.keep_from_views(name := name_in(node.table_name))
        tables.create(name, node.format, node.options, appends=True)


def _create_view(tables: Tables, node: Node) -> None:
    if node.is_global:
        raise names.global_views()
    tables.create_view(name_in(node.name))


def _create_table(tables: Tables, node: Node) -> None:
    tables.rules.options(node.options, writing=True)
    options = node.options | ({"path": node.path} if node.path else {})
    if not node.schema.struct.fields:
        tables.infer_columns(node.source, options)
    tables.create(_name(tables, node.table_name), node.source, options)


def _name(tables: Tables, text: str) -> Name:
    """The Catalog API looks in Spark's own catalog first, whichever is the current one."""
    name = name_in(text)
    if tables.catalog.current[0] != SESSION_CATALOG and not names.is_catalog(tables.catalog, name[0]):
        raise UncheckableError(f"The name {text}", "Start it with its catalog.")
    return name


def _on_table(act: Callable[[Tables, Name], None], tables: Tables, node: Node) -> None:
    # Beside a database, a table's name is not parsed.
    name = (SESSION_CATALOG, node.db_name, node.table_name) if "db_name" in node.present else None
    act(tables, name or _name(tables, node.table_name or node.view_name))


def _on_database(act: Callable[[Tables, Name], object], tables: Tables, node: Node) -> None:
    if "db_name" in node.present:
        act(tables, _name(tables, node.db_name))


def _set_database(tables: Tables, node: Node) -> None:
    name, catalog = name_in(node.db_name), tables.catalog.current[0]
    databases.use(tables, name if names.is_catalog(tables.catalog, name[0]) else (catalog, *name))


def _exists(tables: Tables, node: Node) -> None:
    """Whether a name is taken is no secret, but Spark would load a database's function to say so."""
    refuse_variables(f"{node.db_name} {node.table_name}")
    if node.function_name:
        check_function(tables, (*filter(None, [node.db_name]), *name_in(node.function_name)))


def _settings(tables: Tables, node: Node) -> None:
    for key in (*(pair.key for pair in node.set.pairs), *node.unset.keys):
        names.keep_case_rule(key)


def _refuse_global_view(tables: Tables, node: Node) -> None:
    raise names.global_views()


def _refuse_clearing(tables: Tables, node: Node) -> None:
    raise tables.rules.refusal("Clearing the cache, which all tenants share,", "Uncache each table.")


OF_SQL = (_sql, _expression)
_READ_TABLE = (
    "GetCreateTableString GetTable GetTableProperties IsCached ListColumns ListPartitions RefreshTable"
)
CHECKS: dict[str, Check] = {
    "SQL": _sql,
    "SqlCommand": _sql,
    "Expression.ExpressionString": _expression,
    "ConfigRequest.Operation": _settings,
    "WithRelations": _with_relations,
    "Read.DataSource": partial(_parsed, "schema"),
    "LocalRelation": partial(_parsed, "schema"),
    "DataType.Unparsed": partial(_parsed, "data_type_string"),
    "Expression.Cast": partial(_parsed, "type_str"),
    "AnalyzePlanRequest.DDLParse": partial(_parsed, "ddl_string"),
    **dict.fromkeys(
        ("Expression.UnresolvedFunction", "CallFunction", "UnresolvedTableValuedFunction"), _call
    ),
    "Read.NamedTable": _read,
    "RelationChanges": _read,
    "WriteOperation": _write,
    "WriteOperationV2": _write_v2,
    "WriteStreamOperationStart": _write_stream,
    "MergeIntoTableCommand": lambda tables, node: tables.change(name_in(node.target_table_name)),
    "CreateDataFrameViewCommand": _create_view,
    **dict.fromkeys(("CreateTable", "CreateExternalTable"), _create_table),
    **dict.fromkeys(_READ_TABLE.split(), partial(_on_table, Tables.read)),
    **dict.fromkeys(("CacheTable", "UncacheTable"), partial(_on_table, caching.check_table)),
    **dict.fromkeys(("AnalyzePlanRequest.Persist", "AnalyzePlanRequest.Unpersist"), caching.check_frame),
    **dict.fromkeys(
        ("AnalyzeTable", "RecoverPartitions", "TruncateTable"), partial(_on_table, Tables.change)
    ),
    "DropTable": partial(_on_table, Tables.drop),
    "DropView": partial(_on_table, Tables.drop_view),
    "DropTempView": lambda tables, node: tables.drop_view((node.view_name,)),
    "DropGlobalTempView": _refuse_global_view,
    "ClearCache": _refuse_clearing,
    **dict.fromkeys(
        ("GetDatabase", "ListFunctions", "ListTables", "ListViews"), partial(_on_database, databases.read)
    ),
    "CreateDatabase": lambda tables, node: databases.create(
        tables, _name(tables, node.db_name), node.properties.get("location")
    ),
    "DropDatabase": lambda tables, node: databases.drop(
        tables, _name(tables, node.db_name), if_exists=node.if_exists
    ),
    "SetCurrentDatabase": _set_database,
    "SetCurrentCatalog": lambda tables, node: databases.use(tables, (node.catalog_name,)),
    **dict.fromkeys(("DatabaseExists", "FunctionExists", "GetFunction", "TableExists"), _exists),
}
