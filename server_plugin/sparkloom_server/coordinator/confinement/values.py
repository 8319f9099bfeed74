"""The messages of Spark Connect that hold a path, a format, a function, a type or a setting."""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import partial

from sparkloom_server.coordinator.confinement import data_types, lists
from sparkloom_server.coordinator.confinement.nodes import Node
from sparkloom_server.coordinator.confinement.rules import Argument, Confinement

# Spark parses some functions' names as SQL, where comments and IDENTIFIER could hide another.
_PLAIN_NAME = re.compile(r"(?:(?:\w+|`[\w-]+`)\.)*(?:(\w+)|`(\w+)`)")
_CHECKPOINTS = "spark.sql.streaming.checkpointLocation"
_GIVES_DDL = ("schema_of_csv", "schema_of_json", "schema_of_xml")


def _read(confinement: Confinement, source: Node) -> None:
    confinement.source(source.format, source.options)
    confinement.data_type(source.schema)
    for path in (paths := source.paths):
        confinement.paths.read(path, alone=len(paths) == 1)


def _write(confinement: Confinement, write: Node) -> None:
    _sink(confinement, write.source, write.options, is_table="table" in write.present)
    if "path" in write.present:
        confinement.write(write.path)


def _write_table(confinement: Confinement, write: Node) -> None:
    _properties(confinement, write.table_properties)
    _sink(confinement, write.provider, write.options, is_table=True)


def _write_stream(confinement: Confinement, write: Node) -> None:
    if write.format.lower() not in ("memory", "noop") or write.table_name:
        confinement.change("Writing a stream")
    names_checkpoint = "checkpointlocation" in map(str.lower, write.options)
    # Spark would take the name as a path below, or instead of, a folder that all tenants share.
    if write.query_name and not names_checkpoint and confinement.installed.setting(_CHECKPOINTS):
        way_out = "Give the option checkpointLocation."
        raise confinement.refusal("A named stream in the server's folder of checkpoints", way_out)
    _sink(confinement, write.format, write.options, is_table="table_name" in write.present)
    if "path" in write.present:
        confinement.write(write.path)


def _sink(confinement: Confinement, source: str, options: dict[str, str], *, is_table: bool) -> None:
    if is_table and (not source or source.lower() in lists.names("sources", "tables")):
        confinement.options(options, writing=True)
    else:
        confinement.source(source, options, writing=True)


def _create_table(confinement: Confinement, table: Node) -> None:
    confinement.source(table.source, table.options)
    if table.path:
        confinement.read(table.path)


def _properties(confinement: Confinement, properties: dict[str, str]) -> None:
    for name, value in properties.items():
        if name == "location":
            confinement.write(value)
        elif name != "comment":
            confinement.options({name: value}, writing=True)


def _call(confinement: Confinement, call: Node) -> None:
    name = call.function_name
    if name.lower() in lists.names("functions", "allowed"):
        return
    if not (plain := _PLAIN_NAME.fullmatch(name)):
        raise confinement.refusal(f"The function {name}", "Name a function with letters, digits and '_'.")
    name = (plain[1] or plain[2]).lower()
    confinement.function(name, list(map(_argument, call.arguments)))
    is_listed = any(name in lists.names("functions", group) for group in lists.load("functions"))
    if not is_listed and confinement.installed.has_internal_function(name):
        raise confinement.refusal(f"The function {name}")


def _argument(expression: Node) -> Argument:
    call = expression.unresolved_function
    if call.function_name in _GIVES_DDL:
        return ""
    if call.function_name != "map":
        return _string(expression)
    strings = list(map(_string, call.arguments))
    written = [each for each in strings if each is not None]
    options = dict(zip(written[::2], written[1::2], strict=False))
    return options if 2 * len(options) == len(strings) else None


def _string(expression: Node) -> str | None:
    literal = expression.literal
    return literal.string if "string" in literal.present else None


def _user_defined_type(confinement: Confinement, kind: Node) -> None:
    if named := data_types.foreign_class(kind.jvm_class, kind.python_class, kind.serialized_python_class):
        raise confinement.refusal(f"The user-defined type {named}")


def _type_in(field: str, confinement: Confinement, node: Node) -> None:
    confinement.data_type(getattr(node, field))


def _options(confinement: Confinement, node: Node) -> None:
    confinement.options(node.options)


def _settings(confinement: Confinement, operation: Node) -> None:
    for pair in operation.set.pairs:
        confinement.set_setting(pair.key, pair.value)
    for key in operation.unset.keys:
        confinement.set_setting(key)
    with_defaults = (pair.key for pair in operation.get_with_default.pairs)
    confinement.look_up_settings([*operation.get.keys, *operation.get_option.keys, *with_defaults])


VALUE_CHECKS: dict[str, Callable[[Confinement, Node], None]] = {
    "Read.DataSource": _read,
    "Read.NamedTable": _options,
    "RelationChanges": _options,
    "Parse": _options,
    "RefreshByPath": lambda confinement, node: confinement.read(node.path),
    "WriteOperation": _write,
    "WriteOperationV2": _write_table,
    "WriteStreamOperationStart": _write_stream,
    "CreateTable": _create_table,
    "CreateExternalTable": _create_table,
    "CreateDatabase": lambda confinement, node: _properties(confinement, node.properties),
    "Expression.UnresolvedFunction": _call,
    "CallFunction": _call,
    "UnresolvedTableValuedFunction": _call,
    "DataType.UDT": _user_defined_type,
    "DataType.Unparsed": partial(_type_in, "data_type_string"),
    "DataType.StructField": partial(_type_in, "metadata"),
    "Expression.Alias": partial(_type_in, "metadata"),
    "Expression.Cast": partial(_type_in, "type_str"),
    "LocalRelation": partial(_type_in, "schema"),
    "AnalyzePlanRequest.DDLParse": partial(_type_in, "ddl_string"),
    "AnalyzePlanRequest.JsonToDDL": partial(_type_in, "json_string"),
    "ConfigRequest.Operation": _settings,
}
