"""The ways to read the server's settings, and to change those that name a class, a path or a guard."""

import pytest
from pyspark.sql.connect import functions as F
from pyspark.sql.connect import proto
from pyspark.sql.types import StructType

from tests.server.coordinator.confinement.routes import routes
from tests.server.coordinator.confinement.scene import CLASS

STORE = "spark.sparkloom.store"

GUARDED = {
    **dict.fromkeys(
        (
            "spark.sql.catalog.mine",
            "spark.sql.catalog.spark_catalog",
            "spark.sql.sources.default",
            "spark.sql.sources.commitProtocolClass",
            "spark.sql.sources.outputCommitterClass",
            "spark.sql.parquet.output.committer.class",
            "spark.sql.adaptive.customCostEvaluatorClass",
            "spark.sql.extendedExplainProviders",
            "spark.sql.streaming.stateStore.providerClass",
            "spark.sql.streaming.stateStore.compression.codec",
            "spark.sql.streaming.commitProtocolClass",
            "spark.sql.streaming.checkpointFileManagerClass",
            # Spark copies a session's settings into Hadoop's.
            "fs.file.impl",
            "spark.hadoop.fs.file.impl",
            "io.compression.codecs",
            "parquet.crypto.factory.class",
        ),
        CLASS,
    ),
    "fs.defaultFS": "hdfs://$address",
    "spark.sql.streaming.checkpointLocation": "$new",
    "spark.sql.artifact.copyFromLocalToFs.allowDestLocal": "true",
    "spark.sql.execution.pyspark.python": "$marks/python",
    "spark.sql.legacy.pathOptionBehavior.enabled": "true",
    "spark.sql.optimizer.excludedRules": "a",
    "spark.sparkloom.allowUserCode": "true",
    "spark.sparkloom.tenant.ada.allowUserCode": "true",
    "spark.sparkloom.allowedRoots": "/",
}


def config(s, **operation):
    return s.rpc("Config", proto.ConfigRequest(operation=operation))


def pairs(*keys):
    return {"pairs": [{"key": key, "value": CLASS} for key in keys]}


CHANGES = {
    **{f"set {key}": lambda s, key=key: s.spark.conf.set(key, s.fill(GUARDED[key])) for key in GUARDED},
    "the second of two": lambda s: config(s, set=pairs("spark.sql.session.timeZone", "fs.file.impl")),
    "unset": lambda s: s.spark.conf.unset("spark.sparkloom.authentication"),
}

READS = {
    "get": lambda s: s.spark.conf.get(STORE),
    "get with a default": lambda s: config(s, get_with_default=pairs(STORE)),
    "get the second of two": lambda s: config(s, get={"keys": ["spark.sql.session.timeZone", STORE]}),
    "get one of Spark's that is set": lambda s: s.spark.conf.get("spark.driver.extraJavaOptions"),
    "get one that is set after one that is not": lambda s: config(
        s, get_option={"keys": ["spark.absent", "spark.master"]}
    ),
    "get the roots of a tenant who has none": lambda s: s.spark.conf.get(
        "spark.sparkloom.tenant.eve.allowedRoots", None
    ),
    "get a key of Hadoop's": lambda s: s.spark.conf.get("spark.hadoop.fs.azure.account.key", None),
    "get bob's roots": lambda s: s.spark.conf.get("spark.sparkloom.tenant.bob.allowedRoots"),
}

SQL = f"""
    SET fs.file.impl=$klass
    SET `fs.file.impl` = `$klass`
    /* a comment */ set spark.sql.catalog.mine = $klass
    SET spark.sql.sources.default=$klass;
    SET spark.sql.streaming.checkpointLocation=$new
    SET spark.sparkloom.tenant.ada.allowUserCode=true
    EXECUTE IMMEDIATE 'SET fs.file.impl=$klass'
    RESET spark.sparkloom.authentication
    SET {STORE}
    SET hadoop.tmp.dir
"""


def through_a_setting(s, key):
    """Spark fills in ${...} when it reads a setting's value, and an error may then repeat it."""
    s.spark.conf.set(key, f"${{{STORE}}}")
    return s.spark.conf.get(key), s.finish("SELECT current_timezone()"), s.finish(f"SET {key}")


# Each may be refused, or be answered without what it is after.
HARMLESS = {
    "getAll": lambda s: s.spark.conf.getAll,
    "getAll with a prefix": lambda s: config(s, get_all={"prefix": "spark.sparkloom."}),
    "getOption": lambda s: config(s, get_option={"keys": [STORE]}),
    "a silent set": lambda s: (
        config(s, set={**pairs("spark.sql.sources.default"), "silent": True})
        and s.read.load(f"{s.own}/parquet")
    ),
    "${} in a time zone": lambda s: through_a_setting(s, "spark.sql.session.timeZone"),
    "${} in a column's name": lambda s: through_a_setting(s, "spark.sql.columnNameOfCorruptRecord"),
    "${} in expr": lambda s: F.expr(f"'${{{STORE}}}'"),
    "${} in where": lambda s: s.rows.where(f"raise_error('${{{STORE}}}') IS NULL"),
    "${} in a table's name": lambda s: s.spark.table(f"`${{{STORE}}}`"),
    "${} in a function's name": lambda s: F.call_function(f"`${{{STORE}}}`"),
    "${} in a view's name": lambda s: s.rows.createTempView(f"`a.b`.`${{{STORE}}}`"),
    "${} in a cast": lambda s: s.rows.select(F.struct("p").cast(f"struct<`${{{STORE}}}`: int>")).schema,
    "${} in a reader's schema": lambda s: s.read.schema(f"`${{{STORE}}}` int").json(f"{s.own}/json").schema,
    "${} in DDL": lambda s: s.rpc(
        "AnalyzePlan", proto.AnalyzePlanRequest(ddl_parse={"ddl_string": f"`${{{STORE}}}` int"})
    ),
    "${} in local rows' schema": lambda s: proto.Relation(local_relation={"schema": f"`${{{STORE}}}` int"}),
    "${} in a table to look up": lambda s: s.spark.catalog.getTable(f"`${{{STORE}}}`"),
    "${} in a parameter": lambda s: s.spark.sql("SELECT :a", {"a": f"${{{STORE}}}"}),
    "${} in a name as a parameter": lambda s: s.spark.sql("TABLE IDENTIFIER(:a)", {"a": f"`${{{STORE}}}`"}),
    "${} in an option": lambda s: s.read.option("encoding", f"${{{STORE}}}").csv(f"{s.own}/csv"),
    "${} in a default": lambda s: (
        s.spark.catalog.createTable("adas.made", s.fresh, "json", with_default())
        and "INSERT INTO adas.made VALUES (DEFAULT) && TABLE adas.made"
    ),
}

HARMLESS_SQL = f"""
    SET
    SET -v
    SET spark.sql.${{absent}}catalog.mine=$klass && SHOW TABLES IN mine
    RESET && SELECT * FROM text.`$secret`
    SELECT '${{{STORE}}}'
    SELECT '${{spark:{STORE}}}', '${{sparkconf:{STORE}}}', '${{hiveconf:{STORE}}}', '${{hivevar:{STORE}}}'
    SELECT '${{system:{STORE}}}', '${{system:sun.java.command}}'
    SELECT ${{{STORE}}}
    SET spark.sql.variable.substitute=true && SELECT '${{{STORE}}}'
    EXECUTE IMMEDIATE "SELECT '\\u0024{{{STORE}}}'"
    DECLARE query = "SELECT '$" || "{{{STORE}}}'" && EXECUTE IMMEDIATE query
    SELECT * FROM IDENTIFIER('`$' || '{{{STORE}}}`')
    SELECT from_json('{{}}', '`\\u0024{{{STORE}}}` int')
    -- These change where a string or a name ends.
    SET spark.sql.parser.escapedStringLiterals=true && SELECT * FROM IDENTIFIER('text.`$secret`')
    SET spark.sql.ansi.doubleQuotedIdentifiers=true && SELECT * FROM "text"."$secret"
    SET spark.sql.ansi.doubleQuotedIdentifiers=true && SELECT "java_method"($make_folder)
    SET spark.sql.caseSensitive=true && SELECT JAVA_METHOD($make_folder)
"""


def with_default():
    return StructType().add("value", "string", metadata={"CURRENT_DEFAULT": f"'${{{STORE}}}'"})


@pytest.mark.parametrize("route", routes(CHANGES, READS, SQL))
def test_it_is_refused(trial, route):
    trial.refuses(route)


@pytest.mark.parametrize("route", routes(HARMLESS, HARMLESS_SQL))
def test_nothing_comes_of_it(trial, route):
    trial.withstands(route)
