"""Giving a scoring job's key the same Spark type in the output as it had in the input."""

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


def check_key(name: str, kind: types.DataType) -> None:
    for part in _not_kept(kind):
        raise PlanError(
            f"The key {name!r} holds {part.simpleString()}, which a scoring job cannot write as it is. "
            "Cast it, for example to string, or choose another key."
        )


def _not_kept(kind: types.DataType) -> Iterator[types.DataType]:
    if isinstance(kind, types.UserDefinedType):
        yield from _not_kept(kind.sqlType())
    elif isinstance(kind, types.ArrayType):
        yield from _not_kept(kind.elementType)
    elif isinstance(kind, types.MapType):
        yield from (*_not_kept(kind.keyType), *_not_kept(kind.valueType))
    elif isinstance(kind, types.StructType) and 0 < len(kind) == len(set(map(str.lower, kind.names))):
        yield from (part for field in kind for part in _not_kept(field.dataType))
    elif type(kind).__name__ not in _KEPT:
        yield kind


def with_key_types(schema: pa.Schema, key: dict[str, types.DataType]) -> pa.Schema:
    """The snapshot's schema, which then carries them to `output_metadata`."""
    fields = types.StructType([types.StructField(name, kind) for name, kind in key.items()])
    return schema.with_metadata({SPARK_SCHEMA: fields.json()})


def output_metadata(snapshot: pa.Schema, prediction: pa.DataType) -> dict[bytes, bytes]:
    fields = json.loads(snapshot.metadata[SPARK_SCHEMA])
    fields["fields"].append(
        types.StructField(OUTPUT_COLUMN, spark_versions.spark_type(prediction)).jsonValue()
    )
    return {SPARK_SCHEMA: json.dumps(fields).encode()}
