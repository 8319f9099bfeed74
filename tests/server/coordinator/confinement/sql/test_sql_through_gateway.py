"""What a gateway keeps of SQL and tables for a confined tenant, and where names could mislead it."""

import pytest
from pyspark.errors import PySparkException
from pyspark.sql import SparkSession
from pyspark.sql.connect import functions

import sparkloom as sl


def connected(gateway, tenant, **options):
    return gateway.resources.enter_context(sl.connect(gateway.url(tenant, **options))).spark


@pytest.fixture
def ada(gateway):
    """A session of its own, since a gateway minds what each has done."""
    with sl.connect(gateway.url("ada")) as loom:
        yield loom.spark


@pytest.fixture(scope="module", autouse=True)
def filled_cache(gateway):
    """Spark then plans even the questions to its catalog in another way."""
    cached = gateway["trusted"].spark.range(27).cache()
    yield
    cached.unpersist()


@pytest.fixture(scope="module")
def secret(gateway):
    """Bob's table in the database that all share."""
    location = gateway.roots["bob"] / "sql_secret"
    gateway["bob"].spark.sql(f"CREATE TABLE sql_secret USING json LOCATION '{location}' AS SELECT 'his' AS s")
    return "sql_secret"


def rows(spark, query, **options):
    return [tuple(row) for row in spark.sql(query, **options).collect()]


def refused(match="confined"):
    return pytest.raises(PySparkException, match=match)


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("SELECT 1, 'it''s' IS NULL, r'\\' /* FROM x */ -- FROM y", [(1, False, "\\")]),
        ("VALUES (1, NULL), (NULL, 'b');", [(1, None), (None, "b")]),
        ("WITH A AS (SELECT 1 x), b AS (TABLE A) SELECT * FROM a, b WHERE 1 IN (FROM b)", [(1, 1)]),
        ("FROM range(4) |> WHERE id > 1 |> AGGREGATE sum(id), count(*)", [(5, 2)]),
        (
            "SELECT extract(year FROM d), d IS DISTINCT FROM d FROM VALUES (DATE '2020-01-02') t(d)",
            [(2020, False)],
        ),
        ("SELECT id, n FROM range(1) LATERAL VIEW explode(array(7)) e AS n GROUP BY id, n", [(0, 7)]),
        ("SELECT * FROM range(2) PIVOT (count(*) FOR id IN (0, 1))", [(1, 1)]),
        (
            "SELECT /*+ BROADCAST(b) */ rank() OVER (ORDER BY id) FROM range(1) JOIN range(1) b USING (id)",
            [(1,)],
        ),
        ("SELECT from_csv('1;2', 'a INT, b INT', map('sep', ';')).b", [(2,)]),
    ],
)
def test_queries_work(gateway, query, expected):
    assert rows(gateway["ada"].spark, query) == expected


def test_parameters_stay_values(gateway):
    ada = gateway["ada"].spark
    text = "\\' FROM ${env:HOME} --"
    assert rows(ada, "SELECT :from, :n[0]", args={"from": text, "n": functions.array(functions.lit(2))}) == [
        (text, 2)
    ]
    assert rows(ada, "SELECT 1 - ?, {df}.id FROM {df}", args=[-1], df=ada.range(1)) == [(2, 0)]
    with refused("Put spaces around it"):
        ada.sql("SELECT 1 -? || '\n, 5 --'", args=[-1])
    with refused("INSERT|temporary view"):
        ada.sql("INSERT INTO {df} VALUES (1)", df=ada.range(1))


def test_a_tenant_keeps_tables_in_a_database_of_its_own(gateway, ada):
    root = gateway.roots["ada"]
    with refused(f"CREATE DATABASE x LOCATION 'file:{root}/x'"):
        ada.range(1).write.saveAsTable("sql_managed")
    ada.sql(f"CREATE DATABASE sql_shop LOCATION '{root}/sql_shop'")
    ada.sql("USE sql_shop")
    ada.sql("CREATE TABLE t (n BIGINT, p STRING) USING csv OPTIONS (sep '\\t') PARTITIONED BY (p)")
    ada.sql("INSERT INTO t (n, p) WITH one AS (SELECT 1) SELECT *, 'a/$\\'b' FROM one")
    ada.sql("SELECT 2 n, NULL p").write.insertInto("t")
    ada.table("t").writeTo("u").create()
    ada.table("u").write.saveAsTable("sql_shop.u", mode="append")
    assert ada.range(1).selectExpr("(SELECT sum(n) FROM u)").first()[0] == 6
    assert [column.name for column in ada.catalog.listColumns("t")] == ["n", "p"]
    assert [table.name for table in ada.catalog.listTables()] == ["t", "u"]
    assert rows(ada, "DESCRIBE u")[0][0] == "n" and "FileScan" in rows(ada, "EXPLAIN TABLE u")[0][0]
    assert ada.read.parquet(f"{root}/sql_shop/u").count() == 4

    reader, bob = connected(gateway, "ada", role="reader"), gateway["bob"].spark
    assert reader.table("sql_shop.u").count() == 4
    for statement in ("TRUNCATE TABLE sql_shop.u", "DROP TABLE sql_shop.u", "DROP DATABASE sql_shop CASCADE"):
        with refused("your role is reader"):
            reader.sql(statement)
        with refused("not .*under your allowedRoots"):
            bob.sql(statement)

    ada.sql("TRUNCATE TABLE u")
    assert ada.table("u").count() == 0
    ada.sql("USE default")
    ada.sql("DROP DATABASE sql_shop CASCADE")
    assert not (root / "sql_shop").exists()


def test_parquet_files_give_their_columns_only_where_no_tenant_can_forge_them(gateway, ada):
    own, lent = (str(each / "sql_footers") for each in (gateway.roots["ada"], gateway.library))
    for folder in (own, lent):
        gateway["trusted"].spark.range(1).write.parquet(folder)
    assert rows(ada, f"SELECT * FROM parquet.`{lent}`") == [(0,)]
    ada.sql(f"CREATE TEMP VIEW listed (id BIGINT) USING parquet OPTIONS (path '{own}')")
    assert rows(ada, "TABLE listed") == [(0,)]
    for statement in (
        f"SELECT * FROM Parquet.`{own}`",
        f"INSERT INTO parquet.`{own}` VALUES (1)",
        f"CREATE TEMP VIEW v USING parquet OPTIONS (PATH '{own}')",
        f"CREATE TABLE sql_footers LOCATION '{own}'",
        f"CREATE TABLE sql_footers (PRIMARY KEY (id)) USING parquet LOCATION '{own}'",
    ):
        with refused("List the columns"):
            ada.sql(statement)
    with refused("List the columns"):
        ada.catalog.createTable("sql_footers", own).collect()


def test_a_dataframe_keeps_the_schema_that_was_checked(gateway, ada):
    folder = str(gateway.roots["ada"] / "sql_changing")
    ada.range(1).write.parquet(folder)
    frame = ada.read.parquet(folder)
    assert frame.columns == ["id"]
    default = {"EXISTS_DEFAULT": "upper('a')"}
    changed = gateway["trusted"].spark.range(1).select(functions.lit("b").alias("s", metadata=default))
    changed.write.parquet(folder, mode="overwrite")
    assert frame.select("*").columns == ["id"]
    with refused("EXISTS_DEFAULT"):
        ada.read.parquet(folder).collect()


def test_settings_and_listings_work(ada):
    ada.sql("SET spark.sql.shuffle.partitions = 3;")
    assert rows(ada, "set spark.sql.shuffle.partitions")[0][1] == "3"
    assert ("spark_catalog",) in rows(ada, "SHOW CATALOGS")
    assert ("default",) in rows(ada, "SHOW SCHEMAS IN `spark_catalog`")
    assert rows(ada, "SHOW VIEWS IN `spark_catalog`.`default` LIKE 'sql_none'") == []
    assert rows(ada, "DESCRIBE FUNCTION abs")[0] == ("Function: abs",)
    ada.catalog.setCurrentCatalog("spark_catalog")
    ada.catalog.setCurrentDatabase("default")
    with refused():
        ada.conf.set("spark.sql.caseSensitive", "true")


@pytest.mark.parametrize(
    "query",
    [
        "SELECT * FROM range(1) where, sql_secret",
        "SELECT * FROM VALUES 1 + group by, sql_secret",
        "SELECT is distinct FROM sql_secret",
        "WITH trim (SELECT * FROM sql_secret) SELECT 1",
        "WITH sql_secret AS (TABLE sql_secret) TABLE sql_secret",
        "SELECT * FROM (WITH sql_secret AS (SELECT 1) SELECT 1), sql_secret",
        # Spark does not look for WITH's names in a named window.
        "WITH sql_secret AS (SELECT 1) SELECT 1 WINDOW w AS (ORDER BY (SELECT max(s) FROM sql_secret))",
    ],
)
def test_a_table_cannot_hide_among_keywords(gateway, secret, query):
    with refused() as refusal:
        gateway["ada"].spark.sql(query)
    assert str(gateway.roots["bob"]) not in str(refusal.value)


def test_a_view_never_comes_to_mean_anothers_table(gateway, ada, secret):
    ada.range(1).createTempView(secret)
    assert rows(ada, f"TABLE {secret}") == [(0,)]
    with refused("Dropping the view"):
        ada.catalog.dropTempView(secret)

    ada.sql("CREATE TEMP VIEW sql_inner AS SELECT 'hers' AS s")
    ada.sql("CREATE TEMP VIEW sql_outer AS SELECT s FROM sql_inner")
    assert rows(ada, "TABLE sql_outer") == [("hers",)]
    ada.sql("DROP VIEW sql_inner")
    create = f"CREATE TABLE sql_inner USING json LOCATION '{gateway.roots['bob'] / secret}'"
    with refused("Another tenant has just used the name"):
        gateway["bob"].spark.sql(create)
    gateway["trusted"].spark.sql(create)
    with refused("default.sql_inner"):
        ada.table("sql_outer").collect()


def test_a_bare_name_never_comes_to_mean_anothers_table(gateway, ada, secret):
    ada.sql(f"CREATE DATABASE sql_twin LOCATION '{gateway.roots['ada']}/sql_twin'")
    ada.sql("USE sql_twin")
    ada.sql(f"CREATE TABLE {secret} (n INT)")
    with refused("Name tables with their databases"):
        ada.sql("USE default")


def test_a_table_is_where_the_catalog_says(gateway, ada):
    trusted, own = gateway["trusted"].spark, gateway.roots["ada"] / "sql_split"
    trusted.sql(
        f"CREATE TABLE sql_posing (Location STRING COMMENT '{own}') USING json COMMENT '\nLocation: {own}' "
        f"LOCATION '{gateway.outside}' TBLPROPERTIES (Location_ '{own}')"
    )
    trusted.sql(f"CREATE TABLE sql_split (n INT, p INT) USING json PARTITIONED BY (p) LOCATION '{own}'")
    trusted.sql(f"ALTER TABLE sql_split ADD PARTITION (p = 1) LOCATION '{gateway.outside}'")
    for table in ("sql_posing", "sql_split"):
        with refused("not all under your"):
            ada.table(table).collect()

    trusted.sql(f"CREATE TABLE sql_lent USING json LOCATION '{gateway.library}/sql_lent' AS SELECT 1 n")
    ada.table("sql_lent").createTempView("sql_borrowed")
    assert rows(ada, "TABLE sql_borrowed") == [(1,)]
    for name in ("sql_lent", "sql_borrowed"):
        with refused():
            ada.sql(f"INSERT INTO {name} VALUES (2)")


def test_a_function_of_a_database_is_not_called(gateway, ada, secret):
    gateway["trusted"].spark.sql(f"CREATE FUNCTION sql_peek() RETURN (SELECT max(s) FROM {secret})")
    for call in (functions.expr("sql_peek()"), functions.call_function("sql_peek")):
        with refused("sql_peek.* is refused"):
            ada.range(1).select(call).collect()


def test_a_refusal_names_both_ways_out(gateway):
    with refused(r"ADD JAR is refused.*plugin.*tenant\.ada\.allowUserCode"):
        gateway["ada"].spark.sql("ADD JAR nothing.jar")


def test_an_added_catalog_decides_for_itself(gateway, ada, secret):
    # As its operator, past the gateway.
    address = f"{gateway.server.upstream.url}/;user_id=ada;session_id={ada.session_id}"
    operator = SparkSession.builder.remote(address).create()
    operator.release_session_on_close = False
    catalog = "org.apache.spark.sql.execution.datasources.v2.jdbc.JDBCTableCatalog"
    operator.conf.set("spark.sql.catalog.corp", catalog)
    operator.conf.set("spark.sql.catalog.corp.url", "jdbc:derby:memory:corp;create=true")
    operator.client.close()

    ada.sql("CREATE TABLE corp.APP.n AS SELECT 1 AS n")
    ada.sql("USE corp.APP")
    ada.sql("INSERT INTO n VALUES (2)")
    assert rows(ada, "SELECT sum(n) FROM n") == [(3,)]
    for statement in (f"CREATE TABLE m (n INT) LOCATION '{gateway.outside}'", "TABLE text.store"):
        with refused("allowedRoots"):
            ada.sql(statement)
    with refused("Start it with its catalog"):
        ada.catalog.listColumns(secret)


def test_a_change_of_rows_is_checked_for_its_source_too(gateway, ada, secret):
    folder = gateway.roots["ada"] / "sql_rows"
    ada.sql(f"INSERT OVERWRITE DIRECTORY '{folder}' USING json SELECT 'hers' AS s")
    ada.sql(f"CREATE TABLE sql_rows USING json LOCATION '{folder}'")
    for statement in (
        "MERGE INTO sql_rows a USING {} b ON a.s = b.s WHEN MATCHED THEN UPDATE SET s = b.s",
        "UPDATE sql_rows SET s = (SELECT max(s) FROM {})",
        "DELETE FROM sql_rows WHERE s IN (TABLE {})",
    ):
        with refused(secret):
            ada.sql(statement.format(secret))
        # Only Spark objects, as a table of plain files cannot do this.
        with refused("UNSUPPORTED|not supported"):
            ada.sql(statement.format("sql_rows"))


def test_a_stream_goes_from_table_to_table(gateway, ada):
    root = gateway.roots["ada"]
    ada.range(2).write.saveAsTable("sql_from", path=f"{root}/sql_from")
    stream = ada.readStream.table("sql_from").writeStream.trigger(availableNow=True)
    stream.options(path=f"{root}/sql_to", checkpointLocation=f"{root}/sql_done")
    stream.toTable("sql_to").awaitTermination()
    assert ada.table("sql_to").count() == 2


def test_only_what_no_other_tenant_can_read_is_cached(gateway, ada):
    own, common = (f"{each}/sql_cached" for each in (gateway.roots["ada"], gateway.common))
    ada.range(2).write.saveAsTable("sql_cached", path=own)
    ada.range(2).write.saveAsTable("sql_uncached", path=common)
    ada.sql("CACHE TABLE sql_cached")
    assert ada.catalog.isCached("sql_cached")
    ada.sql("UNCACHE TABLE IF EXISTS sql_cached")
    for frame in (ada.table("sql_cached").join(ada.read.parquet(common), "id"), ada.read.parquet(own)):
        assert frame.cache().storageLevel.useMemory and not frame.unpersist().storageLevel.useMemory
    for change in (
        ada.read.parquet(common).cache,
        ada.table("sql_uncached").unpersist,
        ada.range(27).unpersist,
        lambda: ada.sql("CACHE TABLE sql_uncached"),
        lambda: ada.sql("CACHE TABLE sql_named AS SELECT * FROM range(27)"),
        lambda: ada.catalog.uncacheTable("sql_uncached"),
    ):
        with refused("localCheckpoint"):
            change()
