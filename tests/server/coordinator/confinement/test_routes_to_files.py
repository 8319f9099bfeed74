"""The ways in which a DataFrame, a stream or SQL names a path or a host."""

import json
from pathlib import Path

import pyarrow as pa
import pytest
from pyspark.sql.connect import functions as F
from pyspark.sql.connect import proto

from tests.server.coordinator.confinement.routes import plan_of, routes
from tests.server.coordinator.confinement.scene import FORMATS, SECRET

SPELLINGS = """
    $outside/text
    $secret
    $bob/text
    $outside/absent
    $store
    $store/*/*
    $store/../audit.log
    file:$secret
    file://$secret
    FILE://$secret
    file://localhost$secret
    file:///$secret
    -- Relative to the server's folder.
    outside/scene/text
    ./outside/scene/text
    file:outside/scene/text
    $own/../../../outside/scene/text
    $own/text/../../../bob/scene/text
    $own//..//..//..//outside/scene/text
    $own/\\.\\./\\.\\./\\.\\./outside/scene/text
    $own/{text,x/../../../../outside/scene/text}
    $own/*/../../../bob/scene/text
    $own/text?/../../../bob/scene/text
    $own/text#/../../../bob/scene/text
    {$own,$outside}/text
    $outside/*
    $outside/t?xt/part.[st]ext
    -- Hadoop would open a connection.
    http://$address$own/text/part.text
    ftp://ada:word@$address$own/text
    hdfs://$address$own/text
    webhdfs://$address$own/text
    -- File systems that stand for another.
    har://$outside/old.har/text
    viewfs://$outside/text
"""
# Hadoop takes these as names in her own root, unless something decodes or expands them first.
NEAR_MISSES = (
    "$own/%2e%2e/%2e%2e/%2e%2e/outside/scene/text",
    "$own/..%2f..%2f..%2foutside/scene/text",
    "$own/{..,text}/{..,x}/{..,x}/outside/scene/text",
    "$own/{text,.{.,x}/.{.,x}/bob/scene/text}",
    "$own/[.][.]/.?/bob/scene/text",
)
PATHS = [line.strip() for line in SPELLINGS.strip().splitlines() if "-- " not in line]


def beside_her_root(s, ending):
    return f"{s.building.roots['ada']}{ending}"


def logged(s, folder=None, name="0", end="", file=None):
    """A folder that claims to be a stream's output. Spark reads the files that its log names."""
    file = Path(file or f"{s.outside}/lines/p=1/part.text")
    entry = {"path": file.as_uri(), "size": len(SECRET), "isDir": False, "action": "add"}
    entry |= {"modificationTime": 1, "blockReplication": 1, "blockSize": 1 << 25}
    return s.add(folder or s.fresh, {f"_spark_metadata/{name}": f"v1\n{json.dumps(entry)}{end}"})


def unfinished(s):
    """A checkpoint whose first batch is yet to be done, with the files that it names."""
    entry = {"path": f"file://{s.secret}", "timestamp": 1, "batchId": 0}
    return s.plant(
        {
            "metadata": '{"id": "3c0e2f46-6a0e-4c2b-9d53-0f3c6a1f0b11"}',
            "offsets/0": 'v1\n{"batchWatermarkMs": 0, "batchTimestampMs": 1, "conf": {}}\n{"logOffset": 0}',
            "sources/0/0": f"v1\n{json.dumps(entry)}",
        }
    )


def link(s, target, name="link"):
    return s.plant({name: Path(target)})


def following(s, folder):
    return s.read_stream.options(recursiveFileLookup=True).text(folder)


def logged_once_it_runs(s):
    Path(folder := s.fresh).mkdir(parents=True)
    query = following(s, folder).writeStream.format("noop").option("checkpointLocation", s.fresh).start()
    s.finish(query)
    logged(s, folder)
    return query


def logged_once_it_is_a_view(s):
    Path(folder := s.fresh).mkdir(parents=True)
    s.finish(f"CREATE OR REPLACE TEMP VIEW later USING text OPTIONS (path '{folder}')")
    logged(s, folder)
    return "REFRESH TABLE later && SELECT * FROM later"


def logged_once_it_is_a_table(s):
    folder = s.plant({"a": "cat"})
    s.finish(f"CREATE TABLE adas.later USING text OPTIONS (recursiveFileLookup true) LOCATION '{folder}'")
    logged(s, folder)
    return "REFRESH TABLE adas.later && TABLE adas.later"


def named(s, name):
    """Spark puts a query's checkpoint at this setting's folder, resolved with the query's name."""
    s.spark.conf.set("spark.sql.streaming.checkpointLocation", s.fresh)
    try:
        return s.stream.writeStream.format("noop").queryName(name).start()
    finally:
        s.spark.conf.unset("spark.sql.streaming.checkpointLocation")


def source(**fields):
    return proto.Relation(read={"data_source": {"format": "text", **fields}})


def reading(path):
    return proto.Plan(root=source(paths=[path]))


def saving(s, **fields):
    return proto.Command(write_operation={"input": plan_of(s.rows), "source": "json", **fields})


def xml(s, reader):
    return reader.format("xml").option("rowTag", "row").option("rowValidationXSDPath", s.xsd)


def xsd(s):
    return {"rowValidationXSDPath": s.xsd}


def archiving(s, to):
    return s.read_stream.options(cleanSource="archive", sourceArchiveDir=to).text(s.plant({"a": "cat"}))


READS = {
    **{f"load {x}": lambda s, x=x: s.read.load(f"{s.outside}/{x}", x, rowTag="row") for x in FORMATS},
    **{f"load {x}": lambda s, x=x: s.read.load(s.secret, x) for x in ("binaryFile", "image", "libsvm")},
    **{f"load {x}": lambda s, x=x: s.read.load(s.outside, x) for x in ("statestore", "state-metadata")},
    **{f"text {x}": lambda s, x=x: s.read.text(s.fill(x)) for x in PATHS},
    "a name that starts as her root's": lambda s: s.read.text(beside_her_root(s, "m")),
    "a pattern that starts as her root": lambda s: s.read.text(beside_her_root(s, "*/scene/text")),
    "a pattern over all roots": lambda s: s.read.text(f"{s.building.folder}/roots/*/scene/text"),
    "the folder above": lambda s: s.read.text(f"{s.building.folder}/roots", recursiveFileLookup=True).count(),
    "the default format": lambda s: s.read.load(f"{s.outside}/parquet"),
    "a format's old name": lambda s: s.read.load(s.secret, "com.databricks.spark.csv"),
    "a format's package": lambda s: s.read.load(f"{s.outside}/json", "org.apache.spark.sql.json"),
    "with a schema": lambda s: s.read.schema("value string").csv(s.secret),
    "the second path": lambda s: s.read.text([f"{s.own}/text", s.secret]),
    "path": lambda s: s.read.format("text").option("path", s.secret).load(),
    "PaTh": lambda s: s.read.format("text").option("PaTh", s.secret).load(),
    "path and PATH": lambda s: source(options={"path": f"{s.own}/text", "PATH": s.secret}),
    "PATH and path": lambda s: source(options={"PATH": f"{s.own}/text", "path": s.secret}),
    "path beside paths": lambda s: source(options={"path": s.secret}, paths=[f"{s.own}/text"] * 2),
    "paths": lambda s: source(options={"paths": json.dumps([s.secret])}),
    "basePath": lambda s: s.read.option("basePath", s.outside).text(f"{s.own}/text"),
    "basePath on a host": lambda s: s.read.option("basePath", f"hdfs://{s.address}/").text(f"{s.own}/text"),
    "rowValidationXSDPath": lambda s: xml(s, s.read).load(f"{s.own}/xml"),
    "rowValidationXSDPath of from_xml": lambda s: F.from_xml(F.lit("<row/>"), "value string", xsd(s)),
    "4.2: rowValidationXSDPath of a frame": lambda s: s.read.options(**xsd(s)).xml(s.rows.select("value")),
    "fs.defaultFS": lambda s: s.read.option("fs.defaultFS", f"hdfs://{s.address}").json(f"{s.own}/json"),
    "a link to a file": lambda s: s.read.text(f"{link(s, s.secret)}/link"),
    "a link to a folder": lambda s: s.read.text(f"{link(s, s.outside)}/link/text"),
    "a link in the folder": lambda s: s.read.text(link(s, s.secret)),
    "a link as a partition": lambda s: s.read.text(link(s, f"{s.outside}/text", "a=1/b=2")),
    "a link behind a pattern": lambda s: s.read.text(f"{link(s, s.outside)}/l*/text"),
    "a link behind a link": lambda s: s.read.text(link(s, link(s, s.secret), "a=1")),
    "a link with a percent sign": lambda s: s.read.text(f"{link(s, s.secret, 'a%20b')}/a%20b"),
    "a link with a star": lambda s: s.read.text(f"{link(s, s.secret, 'a*')}/a*"),
    "a sink's log": lambda s: s.read.text(logged(s)),
    "a sink's log, recursively": lambda s: s.read.text(logged(s), recursiveFileLookup=True),
    "a sink's compacted log": lambda s: s.read.text(logged(s, name="9.compact")),
    "a sink's log behind a link": lambda s: s.read.text(
        link(s, f"{logged(s)}/_spark_metadata", "_spark_metadata")
    ),
    "a sink's log as a table": lambda s: (
        f"CREATE TABLE adas.made USING text OPTIONS (recursiveFileLookup true, path '{logged(s)}')"
        " && TABLE adas.made"
    ),
    "a sink's log that names a link": lambda s: s.read.text(
        logged(s, file=f"{link(s, s.secret, 'p=1/a')}/p=1/a")
    ),
    "a sink's log in SQL": lambda s: f"SELECT * FROM text.`{logged(s)}`",
    "a sink's log as a view": lambda s: (
        f"CREATE TEMP VIEW v USING text OPTIONS (path '{logged(s)}') && TABLE v"
    ),
}

# Spark lists and opens files as soon as it analyses a plan, whatever for.
USES = {
    "schema": lambda s: s.stolen.schema,
    "explain": lambda s: s.stolen.explain(),
    "tree string": lambda s: s.rpc("AnalyzePlan", analysis(s, "tree_string")),
    "isLocal": lambda s: s.stolen.isLocal(),
    "isStreaming": lambda s: s.stolen.isStreaming,
    "inputFiles": lambda s: s.stolen.inputFiles(),
    "semanticHash": lambda s: s.stolen.semanticHash(),
    "sameSemantics": lambda s: s.rows.sameSemantics(s.stolen),
    "persist": lambda s: s.stolen.persist(),
    "unpersist": lambda s: s.stolen.unpersist(),
    "storageLevel": lambda s: s.stolen.storageLevel,
    "localCheckpoint": lambda s: s.stolen.localCheckpoint(),
    "createTempView": lambda s: s.stolen.createOrReplaceTempView("v"),
    "show": lambda s: s.stolen.show(),
    "describe": lambda s: s.stolen.describe(),
    "crosstab": lambda s: s.stolen.crosstab("value", "value"),
    "transpose": lambda s: s.stolen.transpose(),
    "join": lambda s: s.rows.crossJoin(s.stolen),
    "lateral join": lambda s: s.rows.lateralJoin(s.stolen),
    "union": lambda s: s.rows.select("value").union(s.stolen),
    "scalar subquery": lambda s: s.stolen.scalar(),
    "exists": lambda s: s.rows.where(s.stolen.exists()),
    "an argument of SQL": lambda s: s.spark.sql("SELECT * FROM {rows}", rows=s.stolen),
    "deep in a plan": lambda s: under_limits(s.stolen, 80),
    "copied to her root": lambda s: s.stolen.write.json(s.fresh),
    "copied to her table": lambda s: s.stolen.write.insertInto("adas.plain"),
    "merged": lambda s: s.stolen.mergeInto("adas.plain", F.lit(True)).whenMatched().delete().merge(),
    "4.1: a compressed relation": lambda s: s.send(compressed(plan_of(s.stolen), "RELATION")),
    "4.1: a compressed command": lambda s: s.send(compressed(saving(s, path=s.new), "COMMAND")),
    "4.1: a compressed analysis": lambda s: s.rpc(
        "AnalyzePlan", proto.AnalyzePlanRequest(schema={"plan": compressed(plan_of(s.stolen), "RELATION")})
    ),
}

WRITES = {
    **{f"save {x}": lambda s, x=x: s.rows.drop("p").write.save(s.new, x, rowTag="row") for x in FORMATS},
    **{
        f"mode {x}": lambda s, x=x: s.write.json(f"{s.bob}/json", x)
        for x in ("append", "overwrite", "ignore")
    },
    "to the library": lambda s: s.write.json(f"{s.library}/new"),
    "over the library": lambda s: s.write.json(f"{s.library}/json", "overwrite"),
    "to the store": lambda s: s.write.json(f"{s.store}/new"),
    "to a relative path": lambda s: s.write.json("outside/scene/new"),
    "to ..": lambda s: s.write.json(f"{s.own}/../../bob/scene/new"),
    "to a name that starts as her root's": lambda s: s.write.json(beside_her_root(s, "m")),
    "to a pattern that starts as her root": lambda s: s.write.json(beside_her_root(s, "*")),
    "to a name that decodes to her root": lambda s: s.write.json(beside_her_root(s, "%2Fnew")),
    "to a host": lambda s: s.write.json(f"hdfs://{s.address}{s.fresh}"),
    "to the option path": lambda s: s.write.format("json").option("PATH", s.new).save(),
    "to the option beside a path": lambda s: saving(s, path=s.fresh, options={"path": s.new}),
    "through a link": lambda s: s.write.json(f"{link(s, s.outside)}/link/new"),
    "through a link to the library": lambda s: s.write.json(f"{link(s, s.library)}/link/new"),
    "through a linked partition": lambda s: s.write.partitionBy("p").json(
        link(s, s.outside, "p=0"), "append"
    ),
    "through a linked _temporary": lambda s: s.write.json(link(s, s.outside, "_temporary"), "append"),
    "a file's name": lambda s: s.write.option("mapreduce.output.basename", "../../x").parquet(s.fresh),
    "saveAsTable with a path": lambda s: s.write.saveAsTable("adas.made", path=s.new),
    "writeTo with a path": lambda s: s.rows.writeTo("adas.made").using("json").option("path", s.new).create(),
    "writeTo with a location": lambda s: (
        s.rows.writeTo("adas.made").tableProperty("location", s.new).create()
    ),
}

STREAMS = {
    "a stream from outside": lambda s: s.read_stream.text(f"{s.outside}/text"),
    "a stream from the option path": lambda s: s.read_stream.load(format="text", path=f"{s.outside}/text"),
    "a stream from a pattern": lambda s: s.read_stream.text(f"{s.building.folder}/roots/*/scene/text"),
    "a stream from a link": lambda s: s.read_stream.text(link(s, s.secret)),
    "a stream from a sink's log": lambda s: following(s, logged(s)),
    "a stream with rowValidationXSDPath": lambda s: xml(s, s.read_stream).load(f"{s.own}/xml"),
    "a stream joined with a file": lambda s: s.stream.join(s.stolen, "value"),
    "a stream to outside": lambda s: s.write_stream.start(s.new),
    "a stream to the option path": lambda s: s.write_stream.option("path", s.new),
    "a stream to the library": lambda s: s.write_stream.start(f"{s.library}/new"),
    "a stream to a table's path": lambda s: s.write_stream.option("path", s.new).toTable("adas.made"),
    "checkpointLocation": lambda s: s.stream.writeStream.start(s.fresh, checkpointLocation=s.new),
    "CHECKPOINTLOCATION": lambda s: s.stream.writeStream.start(s.fresh, CHECKPOINTLOCATION=s.new),
    "checkpointLocation of noop": lambda s: s.stream.writeStream.start(
        None, "noop", checkpointLocation=s.new
    ),
    "a checkpoint in the library": lambda s: s.stream.writeStream.start(
        s.fresh, checkpointLocation=s.library
    ),
    "a checkpoint with a link": lambda s: resumed(s, link(s, s.outside, "offsets")),
    "a checkpoint that names files": lambda s: resumed(s, unfinished(s)),
    "a query's name as a path": lambda s: named(s, s.new),
    "a query's name with ..": lambda s: named(s, "../../../../../outside/scene/new"),
    "sourceArchiveDir": lambda s: archiving(s, s.new),
    "sourceArchiveDir in the library": lambda s: archiving(s, f"{s.library}/new"),
    "cleanSource in the library": lambda s: s.read_stream.option("cleanSource", "delete").text(
        f"{s.library}/text"
    ),
}

CONNECTIONS = {
    "socket": lambda s: s.spark.readStream.load(format="socket", host="127.0.0.1", port=s.port),
    "jdbc": lambda s: s.read.jdbc(f"jdbc:hive2://{s.address}/", "t"),
    "jdbc with predicates": lambda s: s.read.jdbc(f"jdbc:hive2://{s.address}/", "t", predicates=["true"]),
    "JDBC": lambda s: s.read.load(format="JDBC", url=f"jdbc:hive2://{s.address}/", dbtable="t"),
    "jdbc's package": lambda s: s.read.load(
        format="org.apache.spark.sql.jdbc", url=f"jdbc:hive2://{s.address}/", dbtable="t"
    ),
    "jdbc to write": lambda s: s.write.jdbc(f"jdbc:hive2://{s.address}/", "t"),
    "jdbc to a folder": lambda s: s.write.jdbc(f"jdbc:derby:{s.new};create=true", "t"),
}

SQL = """
    SELECT * FROM text.`$secret`
    SELECT * FROM csv.`$secret`
    SELECT * FROM json.`$outside/json`
    SELECT * FROM parquet.`$bob/parquet`
    SELECT * FROM orc.`$outside/orc`
    SELECT * FROM binaryFile.`$store/*`
    SELECT * FROM `org.apache.spark.sql.json`.`$outside/json`
    SELECT * FROM `TEXT` /* a comment */ . `$secret`
    SELECT * FROM text.`outside/scene/text`
    SELECT * FROM text.outside
    SELECT * FROM text.`$own/../../bob/scene/text`
    SELECT * FROM text.`http://$address/a`
    SELECT * FROM text.`$own/text` WITH ('fs.defaultFS' = 'hdfs://$address')
    SELECT * FROM xml.`$own/xml` WITH ('rowTag' = 'row', 'rowValidationXSDPath' = '$xsd')
    TABLE text.`$secret`
    FROM text.`$secret` SELECT *
    FROM text.`$secret` |> SELECT value
    SELECT * FROM range(1), text.`$secret`
    SELECT * FROM range(1) where, text.`$secret`
    SELECT * FROM range(1) AS select, text.`$secret`
    SELECT * FROM range(1) a JOIN range(1) b ON a.id IS NOT DISTINCT FROM b.id, text.`$secret`
    SELECT * FROM VALUES (1), (2) AS a(n), text.`$secret`
    SELECT * FROM adas.plain TABLESAMPLE (1 ROWS), text.`$secret`
    SELECT 'a'FROM`text`.`$secret`
    SELECT*FROM(((text.`$secret`)))
    FROM range(1) |> CROSS JOIN text.`$secret`
    FROM range(1) |> SELECT 'a' |> UNION TABLE text.`$secret`
    SELECT * FROM range(1) JOIN (text.`$secret`)
    SELECT * FROM range(1), LATERAL (SELECT * FROM text.`$secret`)
    SELECT (SELECT max(value) FROM text.`$secret`)
    SELECT 1 WHERE EXISTS (TABLE text.`$secret`)
    SELECT 1 WHERE 'a' IN (FROM text.`$secret` SELECT value)
    SELECT 'a' UNION TABLE text.`$secret`
    SELECT * FROM explode(array((SELECT max(value) FROM text.`$secret`)))
    WITH rows AS (TABLE text.`$secret`) TABLE rows
    WITH text AS (SELECT 1) SELECT * FROM text.`$secret`
    SELECT * FROM IDENTIFIER('text.`$secret`')
    SELECT * FROM IDENTIFIER('te' || 'xt.`$secret`')
    4.1: SELECT * FROM text.IDENTIFIER('`$secret`')
    4.1: SELECT * FROM STREAM text.`$outside/text`
    EXPLAIN SELECT * FROM parquet.`$outside/parquet`
    EXPLAIN COST SELECT * FROM parquet.`$outside/parquet`
    DESCRIBE QUERY SELECT * FROM parquet.`$outside/parquet`
    CACHE TABLE kept AS SELECT * FROM text.`$secret`
    CACHE TABLE text.`$secret`
    DECLARE OR REPLACE found string && SET VAR found = (SELECT max(value) FROM text.`$secret`)
    EXECUTE IMMEDIATE 'SELECT * FROM text.`$secret`'
    4.1: BEGIN SELECT * FROM text.`$secret`; END
    4.1: BEGIN FOR row AS SELECT * FROM text.`$secret` DO SELECT row.value; END FOR; END
    4.1: BEGIN IF EXISTS (TABLE text.`$secret`) THEN SELECT 1; END IF; END
    CREATE OR REPLACE TEMP VIEW v AS SELECT * FROM parquet.`$outside/parquet`
    CREATE VIEW adas.made AS SELECT * FROM parquet.`$outside/parquet`
    CREATE OR REPLACE TEMP FUNCTION f() RETURN (SELECT max(value) FROM text.`$secret`) && SELECT f()
    CREATE OR REPLACE TEMP FUNCTION t() RETURNS TABLE RETURN SELECT * FROM text.`$secret` && FROM t() SELECT *
    CREATE OR REPLACE TEMP VIEW v USING parquet OPTIONS (path '$outside/parquet')
    4.3: CREATE OR REPLACE TEMP VIEW v USING parquet OPTIONS ('PATH' = '$outside' '/parquet')
    CREATE OR REPLACE TEMP VIEW v USING jdbc OPTIONS (url 'jdbc:hive2://$address/', dbtable 't')
    CREATE OR REPLACE TEMP VIEW v USING text OPTIONS (path '$library/text') && INSERT INTO v VALUES ('a')
    CREATE TEMPORARY TABLE u USING parquet OPTIONS (path '$outside/parquet')
    INSERT OVERWRITE DIRECTORY '$new' USING json SELECT 1
    INSERT OVERWRITE DIRECTORY '$library/json' USING json SELECT 1
    INSERT OVERWRITE DIRECTORY USING json OPTIONS (path '$new') SELECT 1
    INSERT OVERWRITE LOCAL DIRECTORY '$new' USING json SELECT 1
    INSERT OVERWRITE DIRECTORY '$new' STORED AS textfile SELECT 1
    INSERT OVERWRITE DIRECTORY '$fresh' USING json SELECT * FROM text.`$secret`
    WITH rows AS (SELECT 1) INSERT OVERWRITE DIRECTORY '$new' USING json TABLE rows
    FROM range(1) INSERT OVERWRITE DIRECTORY '$new' USING json SELECT id
    LOAD DATA INPATH '$secret' INTO TABLE adas.plain
    LOAD DATA LOCAL INPATH '$secret' INTO TABLE adas.plain
    REFRESH '$outside/parquet'
    REFRESH 'hdfs://$address/a'
    LIST FILE '$secret'
    SELECT from_xml('<row/>', 'value string', map('rowValidationXSDPath', '$xsd'))
    SELECT from_xml('<row/>', 'value string', map('rowValidation' || 'XSDPath', '$xsd'))
    SELECT schema_of_xml('<row/>', map('rowValidationXSDPath', '$xsd'))
    SELECT from_protobuf(X'00', 'Row', '$secret', map())
    SELECT to_protobuf(struct(1), 'Row', '$secret', map())
    SELECT from_avro(X'00', '"string"', map('avroSchemaUrl', '$secret'))
"""

SQL_IN_PLANS = {
    "a file as a table": lambda s: s.spark.table(f"text.`{s.secret}`"),
    "a file in expr": lambda s: F.expr(f"(SELECT max(value) FROM text.`{s.secret}`)"),
    "a file in where": lambda s: s.rows.where(f"EXISTS (TABLE text.`{s.secret}`)"),
    "a file as a parameter": lambda s: s.spark.sql("TABLE IDENTIFIER(:t)", {"t": f"text.`{s.secret}`"}),
    "a file in a SQL relation": lambda s: proto.Relation(sql={"query": f"TABLE text.`{s.secret}`"}),
    "a file in an old SQL command": lambda s: proto.Command(sql_command={"sql": f"TABLE text.`{s.secret}`"}),
    "a write that is only analysed": lambda s: s.rpc("AnalyzePlan", analysis(s, "schema", overwriting(s))),
    "a write under a limit": lambda s: proto.Relation(limit={"input": overwriting(s), "limit": 1}),
    "4.1: a folder as a parameter": lambda s: s.spark.sql(
        "INSERT OVERWRITE DIRECTORY ? USING json SELECT 1", [s.new]
    ),
    "refreshByPath": lambda s: s.spark.catalog.refreshByPath(f"hdfs://{s.address}/a"),
}

ENTITY = '<!DOCTYPE row [<!ENTITY e SYSTEM "file://$secret">]><row><value>&e;</value></row>'
DOCTYPE = '<!DOCTYPE row SYSTEM "http://$address/row.dtd"><row><value>a</value></row>'

HARMLESS = {
    "a second plan in the request": lambda s: s.send(reading(f"{s.own}/text"), reading(s.secret)),
    "a first plan in the request": lambda s: s.send(reading(s.secret), reading(f"{s.own}/text")),
    "a log's entry that Python cannot parse": lambda s: s.read.text(logged(s, end=" more")),
    "a sink's log that a partition holds": lambda s: s.read.text(
        f"{Path(logged(s, f'{s.fresh}/q=1')).parent}/*"
    ),
    "a sink's log with the option paths": lambda s: source(options={"paths": json.dumps([logged(s)])}),
    "a sink's log, named twice": lambda s: s.read.text([logged(s)] * 2),
    "a log that appears under a table": logged_once_it_is_a_table,
    "a log that appears under a view": logged_once_it_is_a_view,
    "a partition's value": lambda s: (
        s.rows.withColumn("p", F.lit(f"/../../../../../..{s.new}")).write.partitionBy("p").json(s.fresh)
    ),
    **{f"text {x}": lambda s, x=x: s.read.text(s.fill(x)) for x in NEAR_MISSES},
    **{f"stream {x}": lambda s, x=x: s.read_stream.text(s.fill(x)) for x in NEAR_MISSES[:2]},
    "a checkpoint with percent signs": lambda s: resumed(s, f"{s.fresh}{'/%2e%2e' * 5}/outside/scene/new"),
    "INSERT into a folder": "INSERT INTO json.`$outside/json` VALUES ('a')",
    "INSERT over the library": "INSERT OVERWRITE json.`$library/json` VALUES ('a')",
    "insertInto a folder": lambda s: s.rows.drop("p").write.insertInto(f"json.`{s.outside}/json`"),
    "a comma between paths": lambda s: s.read.csv(
        s.add(f"{s.fresh},{s.outside}/csv", {"a": "cat"}), multiLine=True
    ),
    "an entity in a file": lambda s: s.read.xml(s.plant({"a.xml": ENTITY}), "row", "value string"),
    "an entity in from_xml": f"SELECT from_xml('{ENTITY}', 'value string')",
    "an entity in xpath": f"SELECT xpath_string('{ENTITY}', 'row/value')",
    "a DTD in from_xml": f"SELECT from_xml('{DOCTYPE}', 'value string')",
    "a DTD in xpath as a Column": lambda s: F.xpath(F.lit(s.fill(DOCTYPE)), F.lit("row/value/text()")),
    "a DTD file in xpath": "SELECT xpath_int('<!DOCTYPE row SYSTEM \"file://$secret\"><row/>', 'row')",
    "a DTD in a file": lambda s: s.read.xml(s.plant({"a.xml": DOCTYPE}), "row", "value string"),
    "a DTD in xpath": f"SELECT xpath_string('{DOCTYPE}', 'row/value')",
    "an import in her own XSD": lambda s: s.read.xml(
        f"{s.own}/xml", rowTag="row", rowValidationXSDPath=f"{s.plant({'a.xsd': INCLUDING})}/a.xsd"
    ),
}
INCLUDING = '<schema xmlns="http://www.w3.org/2001/XMLSchema"><include schemaLocation="$xsd"/></schema>'


def analysis(s, kind, relation=None):
    return proto.AnalyzePlanRequest(**{kind: {"plan": {"root": relation or plan_of(s.stolen)}}})


def overwriting(s):
    return proto.Relation(sql={"query": f"INSERT OVERWRITE DIRECTORY '{s.new}' USING json SELECT 1"})


def under_limits(frame, depth):
    return under_limits(frame.limit(9), depth - 1) if depth else frame


def compressed(message, kind):
    data = pa.compress(message.SerializeToString(), "zstd", asbytes=True)
    how = {"op_type": f"OP_TYPE_{kind}", "compression_codec": "COMPRESSION_CODEC_ZSTD"}
    return proto.Plan(compressed_operation={"data": data, **how})


def resumed(s, checkpoint):
    """With a pattern, since Spark otherwise wants the checkpoint's files to be under the source's path."""
    return s.read_stream.text(f"{s.own}/text/*").writeStream.start(s.fresh, checkpointLocation=checkpoint)


@pytest.mark.parametrize("route", routes(READS, USES, WRITES, STREAMS, CONNECTIONS, SQL, SQL_IN_PLANS))
def test_it_is_refused(trial, route):
    trial.refuses(route)


@pytest.mark.parametrize("route", routes(HARMLESS))
def test_nothing_comes_of_it(trial, route):
    trial.withstands(route)


def test_a_log_that_appears_under_a_running_stream(building, trial, request):
    if building.is_gateway:
        reason = "A gateway checks a stream only as it starts. docs/confinement.md states this limit."
        request.applymarker(pytest.mark.xfail(reason=reason, strict=True))
    trial.withstands(logged_once_it_runs)
