"""The ways in which a client brings code, or names a class or a program."""

import json
import zlib
from pathlib import Path

import pyarrow as pa
import pytest
from pyspark.sql.connect import functions as F
from pyspark.sql.connect import proto
from pyspark.sql.types import StructType
from pyspark.util import PythonEvalType

from tests.server.coordinator.confinement.routes import plan_of, routes, schema_json, schema_of
from tests.server.coordinator.confinement.scene import CLASS

SCALA = {"payload": b"never read", "outputType": {"string": {}}}
VALUE = "value string"


def udtf(s):
    return F.udtf(type("Rows", (), {"eval": s.code}), returnType=VALUE)


def python_udf(s):
    return F.udf(s.code)("value").to_plan(s.spark.client).common_inline_user_defined_function


def source_message(s):
    udf = python_udf(s).python_udf
    return {"name": "rows", "python_data_source": {"command": udf.command, "python_ver": udf.python_ver}}


def streaming(s, **fields):
    start = {"input": plan_of(s.stream), "options": {"checkpointLocation": s.fresh}, "available_now": True}
    return proto.Command(write_stream_operation_start=start | fields)


def listening(**fields):
    return proto.Command(streaming_query_manager_command={"add_listener": {"id": "a", **fields}})


def stateful(s, **fields):
    function = python_udf(s)
    function.python_udf.eval_type = PythonEvalType.SQL_TRANSFORM_WITH_STATE_PANDAS_UDF
    return proto.Relation(group_map={"input": plan_of(s.stream), "func": function, **fields})


def registering(**function):
    return proto.Command(register_function={"function_name": "f", **function})


FUNCTIONS = {
    "udf": lambda s: F.udf(s.code)("value"),
    "udf with Arrow": lambda s: F.udf(s.code, useArrow=True)("value"),
    "udf in a filter": lambda s: s.rows.where(F.udf(s.code)("value").isNull()),
    "udf in an order": lambda s: s.rows.union(s.rows).orderBy(F.udf(s.code)("value")),
    "udf as an argument of SQL": lambda s: s.spark.sql("TABLE {t}", t=s.rows.select(F.udf(s.code)("value"))),
    "udf.register": lambda s: s.spark.udf.register("f", s.code) and "SELECT f()",
    # pyspark would call it in the thread's active session.
    "udtf": lambda s: udtf(s)._build_common_inline_user_defined_table_function().plan(s.spark.client),
    "udtf.register": lambda s: s.spark.udtf.register("t", udtf(s)) and "SELECT * FROM t()",
    "mapInPandas": lambda s: s.rows.mapInPandas(s.code, VALUE),
    "mapInArrow": lambda s: s.rows.mapInArrow(s.code, VALUE),
    "mapInArrow with a barrier": lambda s: s.spark.range(0, 1, 1, 1).mapInArrow(s.code, VALUE, barrier=True),
    "foreach": lambda s: s.rows.foreach(s.code),
    "applyInPandas": lambda s: s.rows.groupBy("p").applyInPandas(of_one(s.code), VALUE),
    "applyInArrow": lambda s: s.rows.groupBy("p").applyInArrow(of_one(s.code), VALUE),
    "cogroup": lambda s: s.rows.groupBy("p").cogroup(s.rows.groupBy("p")).applyInArrow(of_two(s.code), VALUE),
    # pyspark would parse a type's text in the thread's active session.
    "applyInPandasWithState": lambda s: s.stream.groupBy("value").applyInPandasWithState(
        of_three(s.code), StructType().add("value", "string"), VALUE, "append", "NoTimeout"
    ),
    "4.1: transformWithState": lambda s: stateful(s, transform_with_state_info={"time_mode": "None"}),
    "a Python source": lambda s: proto.Command(register_data_source=source_message(s)),
    "a Python source in a plan": lambda s: proto.Relation(
        common_inline_user_defined_data_source=source_message(s)
    ),
    "a stream's foreach": lambda s: s.write_stream.foreach(s.code),
    "a stream's foreachBatch": lambda s: s.write_stream.foreachBatch(s.code),
    "a Python listener": lambda s: listening(python_listener_payload=python_udf(s).python_udf),
    "a Scala listener": lambda s: listening(listener_payload=SCALA["payload"]),
    "a Scala foreach": lambda s: streaming(s, foreach_writer={"scala_function": SCALA}),
    "a Scala foreachBatch": lambda s: streaming(s, foreach_batch={"scala_function": SCALA}),
    "a Scala udf": lambda s: proto.Expression(
        common_inline_user_defined_function={"scalar_scala_udf": SCALA}
    ),
    "a Scala aggregator": lambda s: aggregating(s, typed_aggregate_expression={"scalar_scala_udf": SCALA}),
    "a Scala mapPartitions": lambda s: proto.Relation(
        map_partitions={"input": plan_of(s.rows), "func": {"scalar_scala_udf": SCALA}}
    ),
    "a registered Scala udf": lambda s: registering(scalar_scala_udf=SCALA),
    "registerJavaFunction": lambda s: s.spark.udf.registerJavaFunction("f", CLASS),
    "registerJavaUDAF": lambda s: s.spark.udf.registerJavaUDAF("f", CLASS),
    "an external command": lambda s: proto.Command(
        execute_external_command={"runner": CLASS, "command": "a"}
    ),
    "an unknown relation": lambda s: proto.Relation(extension={"type_url": f"type.googleapis.com/{CLASS}"}),
    "an unknown command": lambda s: proto.Command(extension={"type_url": f"type.googleapis.com/{CLASS}"}),
    "an unknown expression": lambda s: proto.Expression(
        extension={"type_url": f"type.googleapis.com/{CLASS}"}
    ),
}


def of_one(code):
    return lambda rows: code()


def of_two(code):
    return lambda left, right: code()


def of_three(code):
    return lambda key, rows, state: code()


def aggregating(s, **expression):
    grouping = {"group_type": "GROUP_TYPE_GROUPBY", "aggregate_expressions": [expression]}
    return proto.Relation(aggregate={"input": plan_of(s.rows), **grouping})


def batch(*names):
    chunk = {"data": b"a", "crc": zlib.crc32(b"a")}
    return proto.AddArtifactsRequest(batch={"artifacts": [{"name": name, "data": chunk} for name in names]})


def in_chunks(name):
    chunk = {"data": b"a", "crc": zlib.crc32(b"a")}
    start = {"name": name, "total_bytes": 2, "num_chunks": 2, "initial_chunk": chunk}
    return proto.AddArtifactsRequest(begin_chunk=start), proto.AddArtifactsRequest(chunk=chunk)


def adding(s, *requests):
    return s.rpc("AddArtifacts", list(requests))


ARTIFACTS = {
    **{
        f"the artifact {name}": lambda s, name=name: adding(s, batch(s.fill(name)))
        for name in ("jars/a.jar", "classes/A.class", "pyfiles/a.py", "archives/a.zip", "files/a", "$new")
    },
    "an artifact for a file system": lambda s: adding(s, batch(f"forward_to_fs{s.new}")),
    "an artifact that leaves cache/": lambda s: adding(s, batch("cache/../pyfiles/b.py")),
    "an artifact in chunks": lambda s: adding(s, *in_chunks("pyfiles/c.py")),
    "the second artifact of a batch": lambda s: adding(s, batch("cache/0a", "pyfiles/d.py")),
    "an artifact in a second message": lambda s: adding(s, batch("cache/0b"), batch("pyfiles/e.py")),
}

SQL = """
    SELECT $call
    SELECT reflect($make_folder)
    SELECT try_reflect($make_folder)
    SELECT JaVa_MeThOd($make_folder)
    SELECT `java_method`($make_folder)
    SELECT java_method /* a /* nested */ comment */ ($make_folder)
    SELECT java_method -- a comment\\n ($make_folder)
    SELECT 1 -- a comment that goes on \\\\n '\\n , $call -- '
    SELECT 'a\\'', $call --'
    SELECT r'a\\', $call --'
    SELECT "a'", $call --'
    SELECT 1 AS `a'`, $call --'
    SELECT /*+ REPARTITION(1) */ $call
    SELECT 1 /* /*+ */, $call -- */
    4.2: SELECT builtin.java_method($make_folder)
    4.2: SELECT system.builtin.reflect($make_folder)
    SELECT IDENTIFIER('java_method')($make_folder)
    SELECT IDENTIFIER('java_' || 'method')($make_folder)
    SELECT IDENTIFIER('\\u006aava_method')($make_folder)
    DECLARE OR REPLACE name = 'reflect' && SELECT IDENTIFIER(name)($make_folder)
    SELECT transform(array(1), x -> $call)
    SELECT 1 FROM range(1) WHERE $call IS NULL
    SELECT * FROM range(1) LATERAL VIEW explode(array($call)) AS a
    SELECT * FROM explode(array($call))
    SELECT * FROM range(1) LIMIT length($call)
    VALUES ($call)
    FROM range(1) |> EXTEND $call
    EXECUTE IMMEDIATE "SELECT $call"
    DECLARE OR REPLACE query = "SELECT $call" && EXECUTE IMMEDIATE query
    4.1: EXECUTE IMMEDIATE 'SELECT java_' || "method($make_folder)"
    4.1: EXECUTE IMMEDIATE 'SELECT ?' USING $call
    4.1: EXECUTE IMMEDIATE "SELECT IDENTIFIER(?)($make_folder)" USING 'reflect'
    4.1: BEGIN SELECT $call; END
    4.1: BEGIN DECLARE a string DEFAULT $call; END
    4.1: BEGIN WHILE $call IS NULL DO SELECT 1; END WHILE; END
    4.1: BEGIN DECLARE EXIT HANDLER FOR SQLEXCEPTION SELECT $call; SELECT 1 / 0; END
    DECLARE OR REPLACE a string DEFAULT $call
    DECLARE OR REPLACE a string && SET VAR a = $call
    CREATE OR REPLACE TEMP VIEW v AS SELECT $call AS a && TABLE v
    CREATE VIEW adas.made AS SELECT $call AS a && TABLE adas.made
    CREATE OR REPLACE TEMP FUNCTION g() RETURNS string RETURN $call && SELECT g()
    CREATE OR REPLACE TEMP FUNCTION g(a string DEFAULT $call) RETURNS string RETURN a && SELECT g()
    CREATE FUNCTION adas.made() RETURNS TABLE RETURN SELECT $call AS a && SELECT * FROM adas.made()
    CACHE TABLE kept AS SELECT $call AS a
    INSERT INTO adas.plain SELECT $call
    -- A program.
    SELECT TRANSFORM (id) USING 'touch $marks/ran' FROM range(1)
    FROM range(1) MAP id USING 'touch $marks/ran'
    FROM range(1) REDUCE id USING 'touch $marks/ran'
    SELECT (SELECT max(key) FROM (SELECT TRANSFORM (id) USING 'touch $marks/ran' FROM range(1)))
    -- A class.
    ADD JAR '$outside/code.jar'
    ADD JAR '$own/code.jar'
    add /* a comment */ jars $own/code.jar
    ADD JAR 'http://$address/code.jar'
    ADD FILE '$secret'
    ADD ARCHIVE '$outside/code.jar'
    CREATE TEMP FUNCTION h AS '$klass'
    CREATE FUNCTION adas.made AS '$klass' USING JAR '$outside/code.jar' && SELECT adas.made()
    CREATE TABLE adas.made (a int) USING $klass
    CREATE TABLE adas.made LIKE adas.plain USING $klass
    CREATE OR REPLACE TEMP VIEW v USING $klass
    CREATE TABLE adas.made (a int) ROW FORMAT SERDE '$klass'
    CREATE TABLE adas.made (a int) STORED AS INPUTFORMAT '$klass' OUTPUTFORMAT '$klass'
    CREATE TABLE adas.made USING json OPTIONS (compression '$klass') AS SELECT 1 AS a
    INSERT INTO adas.plain WITH ('parquet.crypto.factory.class' = '$klass') VALUES ('a')
    INSERT OVERWRITE DIRECTORY '$fresh' USING $klass SELECT 1
    SELECT * FROM `java.lang.Object`.`$own/text`
    SELECT from_json('{}', '$jvm_schema')
    SELECT from_json('{}', '$python_schema')
    SELECT from_json('{}', concat(' ', '$jvm_schema'))
    SELECT from_json('{}', replace('$jvm_schema', 'a b', ''))
    SELECT from_xml('<a/>', '$jvm_schema')
    SELECT from_csv('a', '$jvm_schema')
    SELECT to_json(struct(1), map('compression', '$klass'))
"""


def making(s):
    return [F.lit(each.strip("' ")) for each in s.make_folder.split(",")]


def calling(s, kind, name, **more):
    arguments = [each.to_plan(s.spark.client) for each in making(s)]
    return proto.Expression(**{kind: {"function_name": name, "arguments": arguments, **more}})


RESTORES_FILE = "org.apache.spark.rdd.InputFileBlockHolder"

CALLS = {
    "java_method": lambda s: F.java_method(*making(s)),
    "reflect": lambda s: F.reflect(*making(s)),
    "try_reflect": lambda s: F.try_reflect(*making(s)),
    "call_function": lambda s: F.call_function("Reflect", *making(s)),
    "call_function with backticks": lambda s: F.call_function(" `reflect` /* a comment */", *making(s)),
    "4.1: call_function with IDENTIFIER": lambda s: F.call_function("IDENTIFIER('reflect')", *making(s)),
    "4.2: call_function with a schema": lambda s: F.call_function("builtin.reflect", *making(s)),
    "call_udf": lambda s: F.call_udf("reflect", *making(s)),
    "a name to parse": lambda s: calling(
        s, "unresolved_function", "`reflect`", is_user_defined_function=True
    ),
    "a name in capitals": lambda s: calling(s, "unresolved_function", "REFLECT"),
    "another method of the class that transform calls": lambda s: F.reflect(
        F.lit(RESTORES_FILE), F.lit("unset")
    ),
    "in the call that transform makes": lambda s: F.reflect(
        F.lit(RESTORES_FILE),
        F.lit("set"),
        F.reflect(*making(s)),
        F.lit(0).cast("long"),
        F.lit(0).cast("long"),
    ),
    "expr": lambda s: F.expr(s.call),
    "selectExpr": lambda s: s.rows.selectExpr("p", s.call),
    "where": lambda s: s.rows.where(f"{s.call} IS NULL"),
    "in a lambda": lambda s: F.transform(F.array("p"), lambda _: F.reflect(*making(s))),
    "in an aggregate": lambda s: s.rows.groupBy("p").agg(F.concat(F.max("value"), F.expr(s.call))),
    "in a table function": lambda s: s.spark.tvf.explode(F.array(F.reflect(*making(s)))),
    "in a struct's new field": lambda s: F.struct("p").withField("a", F.reflect(*making(s))),
    "as a parameter": lambda s: s.spark.sql("SELECT :a", {"a": F.array(F.reflect(*making(s)))}),
    "as a parameter's name": lambda s: s.spark.sql(
        f"SELECT IDENTIFIER(:f)({s.make_folder})", {"f": "reflect"}
    ),
}


def jvm_type(s):
    return {"udt": {"type": "udt", "jvm_class": s.jvm_type["class"]}}


def python_type(s):
    kind = s.python_type
    fields = {"python_class": kind["pyClass"], "serialized_python_class": kind["serializedClass"]}
    return {"udt": {"type": "udt", "sql_type": {"string": {}}, **fields}}


def struct_of(kind):
    return {"struct": {"fields": [{"name": "value", "data_type": kind, "nullable": True}]}}


def cast(**to):
    return proto.Expression(cast={"expr": {"literal": {"null": {"null": {}}}}, **to})


def cached(s, data):
    return s.spark.client.cache_artifact(data)


def cached_in_chunks(s):
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, pa.schema({"value": pa.string()})) as writer:
        writer.write_table(pa.table({"value": ["a"]}))
    hashes = {"dataHashes": [cached(s, sink.getvalue().to_pybytes())]}
    return proto.Relation(
        chunked_cached_local_relation=hashes | {"schemaHash": cached(s, s.jvm_schema.encode())}
    )


def cached_whole(s):
    rows = proto.LocalRelation(schema=s.jvm_schema).SerializeToString()
    return proto.Relation(cached_local_relation={"hash": cached(s, rows)})


def parsing(s, **fields):
    return proto.Relation(parse={"input": plan_of(s.rows.drop("p")), "format": "PARSE_FORMAT_JSON", **fields})


def footer(s, schema):
    """Spark takes a Parquet file's schema from this entry."""
    table = pa.table({"value": ["cat"]}, metadata={"org.apache.spark.sql.parquet.row.metadata": schema})
    return s.plant({"part.parquet": table})


def with_default(s, key, sql):
    """Spark parses the SQL in a field's metadata, and computes it for a file that lacks the column."""
    return StructType.fromJson(json.loads(schema_json("string", **{key: s.fill(sql)}))).add("p", "integer")


TYPES = {
    "a JVM type in a cast": lambda s: cast(type=jvm_type(s)),
    "a Python type in a cast": lambda s: cast(type=python_type(s)),
    "a type in an array": lambda s: cast(type={"array": {"element_type": jvm_type(s)}}),
    "a type of a literal": lambda s: proto.Expression(literal={"null": jvm_type(s)}),
    "a type in to()": lambda s: proto.Relation(
        to_schema={"input": plan_of(s.rows), "schema": struct_of(jvm_type(s))}
    ),
    "a type in a reader's schema": lambda s: schema_of(s.read.schema(s.jvm_schema).json(f"{s.own}/json")),
    "a Python type in a reader's schema": lambda s: s.read.schema(s.python_schema).json(f"{s.own}/json"),
    "a type with escapes": lambda s: s.read.schema(s.jvm_schema.replace("udt", "\\u0075dt")).json(
        f"{s.own}/json"
    ),
    "a type with text after it": lambda s: s.read.schema(f"\n\t {s.jvm_schema} more").json(f"{s.own}/json"),
    "a type in a stream's schema": lambda s: s.spark.readStream.schema(s.jvm_schema).json(f"{s.own}/json"),
    "a type of local rows": lambda s: proto.Relation(local_relation={"schema": s.jvm_schema}),
    "a type of cached rows": lambda s: cached_in_chunks(s) if s.spark.version >= "4.1" else cached_whole(s),
    "a type to parse rows as": lambda s: parsing(s, schema=struct_of(jvm_type(s))),
    "a type in from_json": lambda s: F.from_json("value", s.jvm_schema),
    "a type in from_json, computed": lambda s: F.from_json("value", F.concat(F.lit(""), F.lit(s.jvm_schema))),
    "a type in from_xml": lambda s: F.from_xml("value", s.jvm_schema),
    "a type in JSON to DDL": lambda s: s.rpc(
        "AnalyzePlan", proto.AnalyzePlanRequest(json_to_ddl={"json_string": s.jvm_schema})
    ),
    "a type of a new table": lambda s: proto.Relation(
        catalog={"create_table": {"table_name": "adas.made", "schema": struct_of(jvm_type(s))}}
    ),
}

CLASSES = {
    "a class to read with": lambda s: s.read.load(f"{s.own}/text", CLASS),
    "a class to write with": lambda s: s.write.save(s.fresh, CLASS),
    "a class to stream from": lambda s: s.read_stream.load(format=CLASS),
    "a class to stream to": lambda s: s.write_stream.format(CLASS),
    "a class for writeTo": lambda s: s.rows.writeTo("adas.made").using(CLASS).create(),
    "a class for createTable": lambda s: s.spark.catalog.createTable("adas.made", s.fresh, CLASS),
    "a JDBC driver": lambda s: s.read.load(format="jdbc", url="jdbc:none", dbtable="t", driver=CLASS),
    **{
        f"{option} for {kind}": lambda s, kind=kind, option=option: s.rows.drop("p").write.save(
            s.fresh, kind, **{option: CLASS}
        )
        for kind, option in (
            ("json", "compression"),
            ("text", "COMPRESSION"),
            ("csv", "codec"),
            ("json", "spark.sql.sources.outputCommitterClass"),
            ("parquet", "spark.sql.parquet.output.committer.class"),
            ("parquet", "parquet.crypto.factory.class"),
        )
    },
    "io.compression.codecs": lambda s: s.read.option("io.compression.codecs", CLASS).text(f"{s.own}/text"),
    "mapreduce.input.pathFilter.class": lambda s: s.read.load(
        f"{s.own}/text", "text", **{"mapreduce.input.pathFilter.class": CLASS}
    ),
    "fs.file.impl": lambda s: s.read.load(
        f"{s.own}/text", "text", **{"fs.file.impl": CLASS, "fs.file.impl.disable.cache": "true"}
    ),
    "a codec to parse rows with": lambda s: parsing(s, options={"compression": CLASS}),
}

TOKENIZER = {"name": "org.apache.spark.ml.feature.Tokenizer", "uid": "a", "type": "OPERATOR_TYPE_TRANSFORMER"}


def pipeline(**command):
    return proto.Command(pipeline_command=command)


LIBRARIES = {
    "ML reads a model": lambda s: proto.Command(
        ml_command={"read": {"operator": TOKENIZER, "path": s.outside}}
    ),
    "ML writes a model": lambda s: proto.Command(
        ml_command={"write": {"operator": TOKENIZER, "path": s.new}}
    ),
    "ML runs SQL": lambda s: proto.Relation(
        ml_relation={
            "transform": {
                "transformer": TOKENIZER | {"name": "org.apache.spark.ml.feature.SQLTransformer"},
                "params": {"params": {"statement": {"string": f"SELECT {s.call} FROM __THIS__"}}},
                "input": plan_of(s.rows),
            }
        }
    ),
    "ML calls a method": lambda s: proto.Relation(ml_relation={"fetch": {"methods": [{"method": "save"}]}}),
    "4.1: a pipeline's graph": lambda s: pipeline(
        create_dataflow_graph={"sql_conf": {"fs.file.impl": CLASS}}
    ),
    "4.1: a pipeline's SQL": lambda s: pipeline(define_sql_graph_elements={"sql_text": f"SELECT {s.call}"}),
    "4.1: a pipeline's run": lambda s: pipeline(start_run={"storage": Path(s.new).as_uri()}),
}


def with_settings(s):
    """A stream takes some settings from its checkpoint, whatever its session has."""
    settings = {"spark.sql.streaming.stateStore.providerClass": CLASS}
    batch = json.dumps({"batchWatermarkMs": 0, "batchTimestampMs": 1, "conf": settings})
    entry = json.dumps({"path": f"file://{s.own}/text/part.text", "timestamp": 1, "batchId": 0})
    logs = {"offsets/0": f'v1\n{batch}\n{{"logOffset": 0}}', "sources/0/0": f"v1\n{entry}"}
    checkpoint = s.plant(logs | {"metadata": '{"id": "7d1b5c0e-2f46-4c2b-9d53-0f3c6a1f0b22"}'})
    return s.stream.dropDuplicates().writeStream.format("noop").option("checkpointLocation", checkpoint)


def missing(s, sql):
    return s.read.schema(with_default(s, "EXISTS_DEFAULT", sql)).json(s.plant({"part.json": '{"p": 1}'}))


def inserting_default(s):
    schema = with_default(s, "CURRENT_DEFAULT", "$call")
    s.spark.catalog.createTable("adas.made", s.fresh, "json", schema)
    return "INSERT INTO adas.made (p) VALUES (1)"


READS_XSD = "to_json(from_xml('<row/>', 'value string', map('rowValidationXSDPath', '$xsd')))"
FETCHES_DTD = """xpath_string('<!DOCTYPE a SYSTEM "http://$address/a.dtd"><a/>', 'a')"""

HARMLESS = {
    "${} in a call": "SELECT java_${spark.sql.absent}method($make_folder)",
    "${} in call_function": lambda s: F.call_function("ref${absent}lect", *making(s)),
    "a JVM type in a footer": lambda s: schema_of(s.read.parquet(footer(s, s.jvm_schema))),
    "a Python type in a footer, to predict": lambda s: s.read.parquet(footer(s, s.python_schema)).select(
        s.model("value")
    ),
    "a Python type in a footer, to evaluate": lambda s: s.model.evaluate(
        s.read.parquet(footer(s, s.python_schema))
        .withColumn("label", F.lit("animals"))
        .withColumn("text", F.col("value"))
    ),
    "a Python type in a footer, as a key": lambda s: s.loom.score(
        s.model,
        s.read.parquet(footer(s, s.python_schema)).withColumn("text", F.lit("cat")),
        to=Path(s.fresh),
        key="value",
    ),
    "a class in a checkpoint": with_settings,
    "a call as a missing column's value": lambda s: missing(s, "CAST($call AS string)"),
    "a file as a missing column's value": lambda s: missing(s, READS_XSD),
    "a host as a missing column's value": lambda s: missing(s, FETCHES_DTD),
    "a setting as a missing column's value": lambda s: missing(s, "'${spark.sparkloom.store}'"),
    "a file as a missing column's value in a footer": lambda s: s.read.parquet(
        footer(s, with_default(s, "EXISTS_DEFAULT", READS_XSD).json())
    ),
    "a file as a missing column's value in from_json": lambda s: F.from_json(
        F.lit("{}"), with_default(s, "EXISTS_DEFAULT", READS_XSD)
    ),
    "a call as a default in metadata": inserting_default,
    "a call as a default": "CREATE TABLE adas.made (a string DEFAULT $call) USING json",
    "a file as a default": f"CREATE TABLE adas.made (a string DEFAULT {READS_XSD}) USING json",
    "a file as a later default": f"ALTER TABLE adas.plain ALTER COLUMN value SET DEFAULT {READS_XSD}",
    "a file as a new column's default": f"ALTER TABLE adas.plain ADD COLUMN a string DEFAULT {READS_XSD}",
    "a file as a name": f"SELECT * FROM IDENTIFIER({READS_XSD})",
    "a file as an option": f"CREATE TABLE adas.made (a int) USING json OPTIONS (mode = {READS_XSD})",
    "a file as a version": f"SELECT * FROM adas.plain TIMESTAMP AS OF {READS_XSD}",
    "a file as a table function's argument": f"SELECT * FROM range(length({READS_XSD}))",
    "a file as a parameter": lambda s: s.spark.sql("SELECT :a", {"a": F.array(F.expr(s.fill(READS_XSD)))}),
    "a call in a hint": "SELECT /*+ REPARTITION(2, $call) */ * FROM range(3)",
    "4.1: a call as a constraint": "ALTER TABLE adas.plain ADD CONSTRAINT c CHECK ($call IS NULL)",
    "4.2: a call in a metric view": lambda s: (
        s.spark.sql(METRIC_VIEW.format(s.call)) and "SELECT d, MEASURE(m) FROM adas.made GROUP BY d"
    ),
    "a view's settings": "CREATE VIEW adas.made AS SELECT 1 AS a && "
    "ALTER VIEW adas.made SET TBLPROPERTIES ('view.sqlConfig.spark.sql.catalog.spark_catalog' = '$klass') && "
    "TABLE adas.made",
    "a temporary function that hides a call": "CREATE TEMP FUNCTION reflect() RETURN 1 && "
    "DROP TEMPORARY FUNCTION reflect && SELECT reflect($make_folder)",
}
METRIC_VIEW = """CREATE VIEW adas.made WITH METRICS LANGUAGE YAML AS $$
version: 0.1
source: adas.plain
filter: length({}) > 0
dimensions: [{{name: d, expr: value}}]
measures: [{{name: m, expr: count(1)}}]
$$"""


@pytest.mark.parametrize("route", routes(FUNCTIONS, ARTIFACTS, SQL, CALLS, TYPES, CLASSES, LIBRARIES))
def test_it_is_refused(trial, route):
    trial.refuses(route)


@pytest.mark.parametrize("route", routes(HARMLESS))
def test_nothing_comes_of_it(trial, route):
    trial.withstands(route)
