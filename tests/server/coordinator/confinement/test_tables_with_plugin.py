"""What a confined tenant keeps of SQL and tables only where the shim sees Spark's plans."""

import json
from contextlib import contextmanager

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import sparkloom as sl


def rows(spark, *statements):
    """Of the last one."""
    return [sorted(map(tuple, spark.sql(each).collect())) for each in statements][-1]


@contextmanager
def refused(match, hiding=()):
    with pytest.raises(Exception, match=match) as caught:
        yield
    assert not [each for each in hiding if str(each) in str(caught.value)]


def all_refused(spark, match, *statements, hiding=()):
    for statement in statements:
        with refused(match, hiding):
            print(statement, rows(spark, statement))


def parquet_in(folder, field=None):
    """`field` is the one of the schema that Spark finds in the footer."""
    folder.mkdir(parents=True)
    schema = {
        "type": "struct",
        "fields": [{"name": "id", "type": "long", "nullable": True, "metadata": {}, **(field or {})}],
    }
    footer = {"org.apache.spark.sql.parquet.row.metadata": json.dumps(schema)}
    pq.write_table(pa.table({"id": [7]}).replace_schema_metadata(footer), folder / "0.parquet")
    return folder


@pytest.fixture
def ada(plugin):
    return plugin["ada"].spark


@pytest.fixture
def bob(plugin):
    return plugin["bob"].spark


@pytest.fixture
def trusted(plugin):
    return plugin["trusted"].spark


@pytest.fixture(scope="module")
def secret(plugin):
    return parquet_in(plugin.outside / "jvm-secret")


@pytest.fixture
def warehouse(plugin):
    return plugin.roots["ada"] / "spark-warehouse"


def test_a_managed_table_lives_under_the_tenants_root(ada, warehouse):
    folder = warehouse / "default.db"
    rows(ada, "CREATE TABLE kept (id INT, p INT) PARTITIONED BY (p) TBLPROPERTIES (team = 'a')")
    rows(ada, "INSERT INTO kept VALUES (1, 1), (2, 2), (3, 3)", "ALTER TABLE kept DROP PARTITION (p = 3)")
    rows(ada, "ALTER TABLE kept RENAME TO moved", "ANALYZE TABLE moved COMPUTE STATISTICS")
    assert rows(ada, "SELECT * FROM moved") == [(1, 1), (2, 2)]
    assert rows(ada, "SHOW TBLPROPERTIES moved") == [("team", "a")]
    assert [each.parent.name for each in sorted(folder.glob("moved/*/*.parquet"))] == ["p=1", "p=2"]
    assert rows(ada, "TRUNCATE TABLE moved", "SELECT * FROM moved") == []
    for mode in ("error", "overwrite", "append"):
        ada.range(1).write.mode(mode).saveAsTable("kept")
    assert rows(ada, "SELECT * FROM kept") == [(0,), (0,)]
    rows(ada, "DROP TABLE kept", "DROP TABLE moved")
    assert not (folder / "kept").exists()
    assert not (folder / "moved").exists()


def test_a_tenant_without_a_root_is_told_which_setting_gives_one(plugin):
    statements = (
        "CREATE TABLE rootless (id INT)",
        "CREATE TABLE rootless AS SELECT 1",
        "CREATE DATABASE rootless",
    )
    all_refused(plugin["boss"].spark, "allowedRoots", *statements)


def test_what_one_tenant_made_is_hidden_from_another_and_safe_from_it(ada, bob, plugin, warehouse):
    rows(
        ada,
        "CREATE DATABASE adas COMMENT 'salaries'",
        "CREATE TABLE adas.t AS SELECT 1 AS salary",
        "CREATE VIEW adas_view AS SELECT salary FROM adas.t",
        "CREATE FUNCTION adas_function(salary INT DEFAULT 2) RETURNS INT RETURN salary + 1",
    )
    hiding = (plugin.roots["ada"], "salar")
    assert list(warehouse.glob("adas.db/t/*.parquet"))
    all_refused(
        bob,
        "allowedRoots",
        *(
            f"{verb} adas.t"
            for verb in ("TABLE", "DESCRIBE", "SHOW CREATE TABLE", "DROP TABLE", "TRUNCATE TABLE")
        ),
        "CREATE TABLE alike LIKE adas.t",
        hiding=hiding,
    )
    all_refused(
        bob,
        "is refused",
        "TABLE adas_view",
        "DROP VIEW adas_view",
        "CREATE OR REPLACE VIEW adas_view AS SELECT 2",
        "SELECT adas_function(1)",
        "DROP FUNCTION adas_function",
        "CREATE OR REPLACE FUNCTION adas_function() RETURNS INT RETURN 0",
        "CREATE TABLE adas.intruder (id INT)",
        "ALTER DATABASE adas SET DBPROPERTIES (a = 'b')",
        "DROP DATABASE adas CASCADE",
        hiding=hiding,
    )
    listings = ("SHOW DATABASES", "SHOW TABLES", "SHOW VIEWS", "SHOW TABLES IN adas", "SHOW USER FUNCTIONS")
    assert "adas" not in str([rows(bob, each) for each in listings] + bob.catalog.listTables())
    assert not [each for each in hiding if str(each) in str(rows(bob, "DESCRIBE DATABASE EXTENDED adas"))]
    assert rows(ada, "SELECT adas_function(salary), adas_function() FROM adas_view") == [(2, 3)]
    rows(ada, "DROP VIEW adas_view", "DROP FUNCTION adas_function", "DROP DATABASE adas CASCADE")
    assert not (warehouse / "adas.db").exists()


def test_a_trusted_tenants_view_is_read_with_the_readers_rights(ada, trusted, plugin, secret):
    bodies = {
        "on_library": f"SELECT * FROM parquet.`{parquet_in(plugin.library / 'viewed')}`",
        "on_secret": f"SELECT * FROM parquet.`{secret}`",
        "on_java": "SELECT reflect('java.lang.Math', 'abs', 1) AS id",
    }
    rows(trusted, *(f"CREATE VIEW {name} AS {body}" for name, body in bodies.items()))
    assert rows(ada, "TABLE on_library") == rows(trusted, "TABLE on_secret") == [(7,)]
    all_refused(ada, "allowedRoots", "TABLE on_secret")
    all_refused(ada, "is refused", "TABLE on_java", "DROP VIEW on_library")
    rows(trusted, *(f"DROP VIEW {name}" for name in bodies))


def test_a_table_on_a_readable_root_is_only_read(ada, plugin):
    folder = parquet_in(plugin.library / "lent")
    assert rows(ada, f"CREATE TABLE lent USING parquet LOCATION '{folder}'", "TABLE lent") == [(7,)]
    all_refused(ada, "allowedRoots", "INSERT INTO lent VALUES (1)", "INSERT OVERWRITE lent VALUES (1)")
    stream = ada.readStream.format("rate").load().selectExpr("value AS id").writeStream
    with refused("allowedRoots"):
        stream.toTable("lent", checkpointLocation=str(plugin.roots["ada"] / "lent-checkpoint"))
    rows(ada, "DROP TABLE lent")
    assert [each.name for each in folder.iterdir()] == ["0.parquet"]


def test_a_partition_outside_the_roots_closes_its_table(ada, trusted, plugin, secret):
    rows(ada, "CREATE TABLE split (id LONG, p INT) PARTITIONED BY (p)")
    addition = f"ALTER TABLE split ADD PARTITION (p = 1) LOCATION '{secret}'"
    all_refused(ada, "allowedRoots", addition)
    rows(trusted, addition)
    statements = (
        "TABLE split",
        "TRUNCATE TABLE split",
        "INSERT INTO split VALUES (1, 1)",
        "DROP TABLE split",
    )
    all_refused(ada, "allowedRoots", *statements, hiding=[secret])
    assert [each.name for each in secret.iterdir()] == ["0.parquet"]


def test_computed_names_and_statements_are_checked_as_written_ones(ada, plugin, secret):
    def forms(folder):
        return (
            f"SELECT * FROM IDENTIFIER('parquet' || '.`{folder}`')",
            f"EXECUTE IMMEDIATE 'SELECT * FROM parquet.`{folder}`'",
            f"WITH c AS (SELECT (SELECT max(id) FROM parquet.`{folder}`)) TABLE c",
        )

    for statement in forms(parquet_in(plugin.library / "computed")):
        assert rows(ada, statement) == [(7,)]
    # That a missing folder is refused alike shows that Spark has not looked.
    all_refused(ada, "allowedRoots", *forms(secret), *forms(secret / "missing"))
    all_refused(
        ada,
        "is refused",
        "SELECT IDENTIFIER('ref' || 'lect')('java.lang.Math', 'abs', 1)",
        "EXECUTE IMMEDIATE 'LIST JARS'",
        "EXPLAIN LIST JARS",
        "CREATE TABLE defaults (a STRING DEFAULT reflect('java.lang.Math', 'abs', 1))",
        "CREATE TABLE marked (a INT) TBLPROPERTIES ('sparkloom.owner' = 'bob')",
        "CREATE VIEW shifty AS SELECT IDENTIFIER('con' || 'cat')('a') AS a",
        "CREATE FUNCTION shifty() RETURNS INT RETURN IDENTIFIER /**/ ('ab' || 's')(1)",
        f"DESCRIBE delta.`{secret}`",
        "RESET",
        "RESET sparkloom.tenant",
    )
    assert rows(ada, "SELECT '${env:PATH}'") == [("${env:PATH}",)]
    all_refused(ada, "TABLE_OR_VIEW_NOT_FOUND", "TABLE nowhere.missing")
    all_refused(ada, "PARSE_SYNTAX_ERROR", "SELEKT")
    assert ada.sql("SELECT :n + 1", {"n": 1}).first()[0] == 2
    assert rows(ada, "SELECT from_json('{\"a\": 1}', 'a INT', map('mode', 'FAILFAST')).a") == [(1,)]


def test_a_stream_fills_a_managed_table(ada, plugin, warehouse):
    source = ada.readStream.schema("id LONG").parquet(str(parquet_in(plugin.library / "streamed")))
    checkpoint = str(plugin.roots["ada"] / "streamed-checkpoint")
    assert (
        source.writeStream.trigger(availableNow=True)
        .toTable("streamed", checkpointLocation=checkpoint)
        .awaitTermination(60)
    )
    assert rows(ada, "TABLE streamed") == [(7,)]
    assert (warehouse / "default.db/streamed/_spark_metadata").is_dir()
    rows(ada, "DROP TABLE streamed")


def test_what_files_say_is_checked_too(ada, plugin, secret):
    pickled = {"type": "udt", "pyClass": "a.B", "serializedClass": "gAU=", "sqlType": "long"}
    default = {"EXISTS_DEFAULT": "reflect('java.lang.Math', 'abs', 1)"}
    for name, field in {"udt": {"type": pickled}, "default": {"metadata": default}}.items():
        all_refused(ada, "is refused", f"SELECT * FROM parquet.`{parquet_in(plugin.library / name, field)}`")
    log = plugin.library / "logged/_spark_metadata/0"
    log.parent.mkdir(parents=True)
    file = secret / "0.parquet"
    entry = {"path": file.as_uri(), "size": file.stat().st_size, "isDir": False, "action": "add"}
    log.write_text(f"v1\n{json.dumps(entry)}")
    all_refused(ada, "allowedRoots", f"SELECT * FROM parquet.`{log.parents[1]}`")


def test_each_tenant_has_its_own_global_views_and_table_cache(ada, bob, trusted, plugin):
    for number, spark in enumerate((ada, bob, trusted)):
        rows(
            spark,
            f"CREATE GLOBAL TEMPORARY VIEW team AS SELECT {number} FROM range(1)",
            "CACHE TABLE global_temp.team",
        )
    rows(bob, "CLEAR CACHE", "DROP VIEW global_temp.team")
    with sl.connect(plugin.url("ada")) as colleague:
        assert rows(colleague.spark, "TABLE global_temp.team") == [(0,)]
    for spark in (ada, trusted):
        assert spark.catalog.isCached("global_temp.team")
        rows(spark, "DROP VIEW global_temp.team")


def test_a_reader_makes_only_what_ends_with_its_session(ada, plugin):
    rows(ada, "CREATE TABLE shown AS SELECT 1 AS id", "CREATE VIEW shown_view AS TABLE shown")
    with sl.connect(plugin.url("ada", role="reader")) as reader:
        made = (
            "CREATE TEMPORARY VIEW v AS TABLE shown_view",
            "CREATE TEMPORARY FUNCTION f() RETURNS INT RETURN 2",
        )
        assert rows(reader.spark, *made, "SELECT id, f() FROM v") == [(1, 2)]
        rows(reader.spark, "DROP VIEW v", "DROP TEMPORARY FUNCTION f")
        all_refused(
            reader.spark,
            "your role is reader",
            "INSERT INTO shown VALUES (2)",
            "DROP TABLE shown",
            "DROP VIEW shown_view",
            "CREATE FUNCTION g() RETURNS INT RETURN 2",
            "CREATE GLOBAL TEMPORARY VIEW g AS SELECT 1",
        )
    rows(ada, "DROP VIEW shown_view", "DROP TABLE shown")
