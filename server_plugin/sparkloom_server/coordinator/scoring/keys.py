"""The columns of a scoring job's output, in which a key has the same Spark type as in the input."""

from __future__ import annotations

import json
from collections.abc import Iterator

import pyarrow as pa
from pyspark.sql import types

from sparkloom_protos.errors import PlanError
from sparkloom_server import spark_versions
from sparkloom_server.inference.scoring import OUTPUT_COLUMN

# Spark takes a Parquet file's types from this entry. Without it, an interval would be a bigint.
SPARK_SCHEMA = b"org.apache.spark.sql.parquet.row.metadata"
# Those that come back whole from Arrow and Parquet. By name, since older releases of pyspark lack some.
_KEPT = {
    *("ByteType", "ShortType", "IntegerType", "LongType", "FloatType", "DoubleType", "DecimalType"),
    *("BooleanType", "StringType", "CharType", "VarcharType", "BinaryType", "VariantType"),
    *("DateType", "TimeType", "TimestampType", "TimestampNTZType", "DayTimeIntervalType"),
}
_NOT_COMPARED = (types.MapType, types.VariantType, types.UserDefinedType)


def check_key(name: str, kind: types.DataType, *, compared: bool) -> None:
    for part in _within(kind):
        is_lost = not _inner(part) and type(part).__name__ not in _KEPT
        if is_lost or (compared and isinstance(part, _NOT_COMPARED)):
            act = "write as it is" if is_lost else "compare with those in the output"
            raise PlanError(
                f"The key {name!r} holds {part.simpleString()}, which a scoring job cannot {act}. "
                "Cast it, for example to string, or choose another key."
            )


def _within(kind: types.DataType) -> Iterator[types.DataType]:
    yield kind
    for inner in _inner(kind):
        yield from _within(inner)


def _inner(kind: types.DataType) -> list[types.DataType]:
    if isinstance(kind, types.UserDefinedType):
        return [kind.sqlType()]
    if isinstance(kind, types.ArrayType):
        return [kind.elementType]
    if isinstance(kind, types.MapType):
        return [kind.keyType, kind.valueType]
    if isinstance(kind, types.StructType) and len(kind) == len(set(map(str.lower, kind.names))):
        return [field.dataType for field in kind]
    return []


def require_columns(
    output: str, found: dict[str, str], wanted: dict[str, str], *, may_have_more: bool
) -> None:
    """Both go from a column's name to its type."""
    if wanted.keys() - found.keys() or (found.keys() - wanted.keys() and not may_have_more):
        raise PlanError(
            f"{output} has the columns ({', '.join(found)}), and this job writes ({', '.join(wanted)}). "
            "Nothing was changed. Check the key, or choose another output."
        )
    for name in (name for name in wanted if found[name] != wanted[name]):
        way_out = "Use a model and options that give that type" if name == OUTPUT_COLUMN else "Cast the key"
        raise PlanError(
            f"In {output}, {name} has the type {found[name]}, and this job would write {wanted[name]}. "
            f"Nothing was changed. {way_out}, or choose another output."
        )


def with_key_types(schema: pa.Schema, key: dict[str, types.DataType]) -> pa.Schema:
    """The snapshot's schema, which then carries them to `output_schema`."""
    fields = types.StructType([types.StructField(name, kind) for name, kind in key.items()])
    return schema.with_metadata({SPARK_SCHEMA: fields.json()})


def spark_columns(output: pa.Schema) -> types.StructType:
    """As Spark would read a file of that schema."""
    if described := (output.metadata or {}).get(SPARK_SCHEMA):
        return types.StructType.fromJson(json.loads(described))
    return spark_versions.spark_type(pa.struct(output))


def output_schema(snapshot: pa.Schema, key: list[str], prediction: pa.DataType) -> pa.Schema:
    fields = json.loads(snapshot.metadata[SPARK_SCHEMA])
    fields["fields"].append(
        types.StructField(OUTPUT_COLUMN, spark_versions.spark_type(prediction)).jsonValue()
    )
    columns = [*zip(key, snapshot.types, strict=False), (OUTPUT_COLUMN, prediction)]
    return pa.schema(columns, {SPARK_SCHEMA: json.dumps(fields)})
