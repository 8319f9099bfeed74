"""The ways to a path through the catalog, and to what other tenants keep there."""

import pytest
from pyspark.sql.connect import functions as F
from pyspark.sql.connect import proto

from tests.server.coordinator.confinement.routes import routes
from tests.server.coordinator.confinement.scene import SECRET

LOCATIONS = """
    CREATE DATABASE made LOCATION '$new'
    CREATE DATABASE made LOCATION '$library/new'
    CREATE DATABASE made LOCATION '$store/new'
    CREATE DATABASE made LOCATION '../outside/scene/new'
    CREATE SCHEMA made LOCATION 'hdfs://$address/a'
    ALTER DATABASE adas SET LOCATION '$outside'
    CREATE TABLE adas.made USING parquet LOCATION '$outside/parquet'
    CREATE TABLE adas.made USING parquet LOCATION '$bob/parquet'
    CREATE TABLE adas.made USING parquet LOCATION '../../../../outside/scene/parquet'
    CREATE TABLE adas.made USING parquet LOCATION '$own/../../bob/scene/parquet'
    CREATE TABLE adas.made USING parquet LOCATION '$own/\\u002e\\u002e/\\u002e\\u002e/bob/scene/parquet'
    CREATE TABLE adas.made USING parquet LOCATION 'hdfs://$address/a'
    CREATE TABLE adas.made USING binaryFile LOCATION '$store'
    CREATE TABLE adas.made (value string) USING parquet LOCATION '$outside/parquet'
    CREATE EXTERNAL TABLE adas.made (value string) LOCATION '$outside/parquet'
    CREATE TABLE adas.made USING parquet OPTIONS (path '$outside/parquet')
    CREATE TABLE adas.made USING parquet OPTIONS ('PaTh' = '$outside/parquet')
    CREATE TABLE adas.made USING xml OPTIONS (rowTag 'row', rowValidationXSDPath '$xsd') LOCATION '$own/xml'
    CREATE TABLE adas.made USING jdbc OPTIONS (url 'jdbc:hive2://$address/', dbtable 't')
    CREATE TABLE adas.made USING json LOCATION '$new' AS SELECT 1 AS a
    CREATE TABLE adas.made USING json LOCATION '$library/new' AS SELECT 1 AS a
    CREATE TABLE adas.made USING json AS SELECT * FROM text.`$secret`
    CREATE TABLE adas.made LIKE adas.plain LOCATION '$outside/parquet'
    CREATE TABLE bobs.made (a int) USING json
    CREATE TABLE bobs.made USING json AS SELECT 1 AS a
    ALTER TABLE adas.plain SET LOCATION '$outside/parquet'
    ALTER TABLE adas.plain SET SERDEPROPERTIES ('path' = '$outside/parquet')
    ALTER TABLE adas.plain SET SERDEPROPERTIES ('fs.defaultFS' = 'hdfs://$address')
    ALTER TABLE adas.parts ADD PARTITION (p=2) LOCATION '$outside/parquet'
    ALTER TABLE adas.parts ADD PARTITION (p=2) PARTITION (p=3) LOCATION '$new'
    ALTER TABLE adas.parts ADD PARTITION (p=2) LOCATION '../../../../outside/scene/parquet'
    ALTER TABLE adas.parts PARTITION (p=1) SET LOCATION '$outside/parquet'
    SELECT * FROM adas.plain WITH ('fs.defaultFS' = 'hdfs://$address')
    -- She may only read the library.
    INSERT INTO adas.lent VALUES ('a')
    INSERT OVERWRITE adas.lent VALUES ('a')
    TRUNCATE TABLE adas.lent
    CREATE TABLE adas.made (a int) USING json && ALTER TABLE adas.made SET LOCATION '$library/json'
    -- The table is in her root, and its partition is not.
    SELECT * FROM adas.strayed
    INSERT INTO adas.strayed VALUES ('a', 1)
    INSERT OVERWRITE adas.strayed PARTITION (p=1) VALUES ('a')
    TRUNCATE TABLE adas.strayed
    ANALYZE TABLE adas.strayed PARTITION (p=1) COMPUTE STATISTICS
    SELECT * FROM operators
    SELECT * FROM default.operators
"""

BOBS = """
    SELECT * FROM bobs.plain
    SELECT count(*) FROM bobs.parts
    SELECT * FROM spark_catalog.`BOBS`.Plain
    SELECT * FROM IDENTIFIER('bobs.' || 'plain')
    SELECT * FROM bobs.seen
    USE bobs && SELECT * FROM plain
    WITH plain AS (TABLE bobs.plain) TABLE plain
    WITH operators AS (TABLE operators) TABLE operators
    SELECT * FROM (WITH operators AS (SELECT 1) TABLE operators), operators
    EXPLAIN EXTENDED SELECT * FROM bobs.seen
    CREATE OR REPLACE TEMP VIEW v AS TABLE bobs.plain && TABLE v
    CREATE VIEW adas.made AS TABLE bobs.plain
    CREATE TABLE adas.made LIKE bobs.plain
    INSERT INTO adas.plain TABLE bobs.plain
    INSERT INTO bobs.plain VALUES ('a')
    INSERT OVERWRITE bobs.parts PARTITION (p=1) VALUES ('a')
    FROM range(1) INSERT INTO adas.plain SELECT 'a' INSERT INTO bobs.plain SELECT 'a'
    TRUNCATE TABLE bobs.plain
    DROP TABLE bobs.plain
    DROP TABLE IF EXISTS bobs.plain PURGE
    DROP VIEW bobs.seen
    DROP DATABASE bobs CASCADE
    CREATE OR REPLACE VIEW bobs.seen AS SELECT 'a' AS value
    ALTER VIEW bobs.seen AS SELECT 'a' AS value
    ALTER VIEW bobs.seen RENAME TO bobs.made
    ALTER VIEW bobs.seen SET TBLPROPERTIES ('a' = 'b')
    ALTER VIEW bobs.seen WITH SCHEMA EVOLUTION
    ALTER DATABASE bobs SET LOCATION '$own/db'
    ALTER DATABASE bobs SET DBPROPERTIES ('a' = 'b')
    COMMENT ON DATABASE bobs IS 'a'
    COMMENT ON TABLE bobs.plain IS 'a'
    ALTER TABLE bobs.plain SET LOCATION '$own/parquet'
    ALTER TABLE bobs.plain RENAME TO bobs.made
    ALTER TABLE bobs.plain ADD COLUMN more int
    ALTER TABLE bobs.plain ALTER COLUMN value COMMENT 'a'
    ALTER TABLE bobs.plain SET TBLPROPERTIES ('a' = 'b')
    ALTER TABLE bobs.parts ADD PARTITION (p=2) LOCATION '$own/parquet'
    ALTER TABLE bobs.parts DROP PARTITION (p=1)
    ALTER TABLE bobs.parts PARTITION (p=1) RENAME TO PARTITION (p=2)
    ALTER TABLE bobs.parts RECOVER PARTITIONS
    MSCK REPAIR TABLE bobs.parts
    ANALYZE TABLE bobs.plain COMPUTE STATISTICS FOR ALL COLUMNS
    SHOW PARTITIONS bobs.parts
    SHOW CREATE TABLE bobs.seen
    DESCRIBE EXTENDED bobs.plain
    DESCRIBE EXTENDED bobs.seen AS JSON
    CACHE TABLE bobs.plain
    UNCACHE TABLE bobs.plain
    REFRESH TABLE bobs.plain
"""

# The plugin gives each tenant its own global views and its own cache. A gateway refuses them.
SHARED = {
    "SELECT": "SELECT * FROM global_temp.trusted_rows",
    "SELECT in capitals": "SELECT * FROM GLOBAL_TEMP.trusted_rows",
    "DESCRIBE": "DESCRIBE EXTENDED global_temp.trusted_rows",
    "CREATE": "CREATE OR REPLACE GLOBAL TEMP VIEW trusted_rows AS SELECT 1",
    "CREATE USING": "CREATE OR REPLACE GLOBAL TEMP VIEW trusted_rows USING text OPTIONS (path '$own/text')",
    "DROP": "DROP VIEW global_temp.trusted_rows",
    "CLEAR CACHE": "CLEAR CACHE",
    "table": lambda s: s.spark.table("global_temp.trusted_rows"),
    "createGlobalTempView": lambda s: s.rows.createOrReplaceGlobalTempView("trusted_rows"),
    "dropGlobalTempView": lambda s: s.spark.catalog.dropGlobalTempView("trusted_rows"),
    "clearCache": lambda s: s.spark.catalog.clearCache(),
    "unpersist": lambda s: s.spark.range(4711).unpersist(),
}


def catalog(**call):
    return proto.Relation(catalog=call)


def merged_into(s, table):
    return s.rows.mergeInto(table, F.lit(True)).whenMatched().delete().merge()


CALLS = {
    "table": lambda s: s.spark.table("bobs.plain"),
    "a table's schema": lambda s: s.spark.table("bobs.seen").schema,
    "a table's files": lambda s: s.spark.table("bobs.plain").inputFiles(),
    "a table with options": lambda s: s.read.option("fs.defaultFS", f"hdfs://{s.address}").table(
        "adas.plain"
    ),
    "a table as a stream": lambda s: s.spark.readStream.table("bobs.plain"),
    "a stream to a table": lambda s: s.write_stream.toTable("bobs.streamed"),
    "a stream to the library's table": lambda s: s.write_stream.toTable("adas.lent"),
    "insertInto": lambda s: s.rows.drop("p").write.insertInto("bobs.plain"),
    "saveAsTable": lambda s: s.write.saveAsTable("bobs.saved"),
    "saveAsTable to append": lambda s: s.rows.drop("p").write.saveAsTable("bobs.plain", mode="append"),
    "saveAsTable to the library": lambda s: s.rows.drop("p").write.saveAsTable("adas.lent", mode="append"),
    "saveAsTable over his": lambda s: s.write.saveAsTable("bobs.plain", mode="overwrite", path=s.fresh),
    "writeTo": lambda s: s.rows.writeTo("bobs.written").create(),
    "createTable": lambda s: s.spark.catalog.createTable("adas.made", f"{s.outside}/parquet"),
    "createTable with options": lambda s: s.spark.catalog.createTable("adas.made", PATH=f"{s.bob}/parquet"),
    "createExternalTable": lambda s: catalog(
        create_external_table={"table_name": "adas.made", "path": f"{s.outside}/parquet"}
    ),
    "recoverPartitions": lambda s: s.spark.catalog.recoverPartitions("bobs.parts"),
    "cacheTable": lambda s: s.spark.catalog.cacheTable("bobs.plain"),
    "uncacheTable": lambda s: s.spark.catalog.uncacheTable("bobs.plain"),
    "refreshTable": lambda s: s.spark.catalog.refreshTable("bobs.plain"),
    "4.2: dropTable": lambda s: catalog(drop_table={"table_name": "bobs.plain"}),
    "4.2: dropView": lambda s: catalog(drop_view={"view_name": "bobs.seen"}),
    "4.2: dropDatabase": lambda s: catalog(drop_database={"db_name": "bobs", "cascade": True}),
    "4.2: createDatabase": lambda s: catalog(
        create_database={"db_name": "made", "properties": {"location": s.new}}
    ),
    "4.2: truncateTable": lambda s: catalog(truncate_table={"table_name": "bobs.plain"}),
    "4.2: analyzeTable": lambda s: catalog(analyze_table={"table_name": "bobs.plain"}),
    "4.2: listPartitions": lambda s: catalog(list_partitions={"table_name": "bobs.parts"}),
    "4.2: getCreateTableString": lambda s: catalog(get_create_table_string={"table_name": "bobs.seen"}),
}

# Spark's warehouse is in no root of hers, so what has no location is refused or goes to her root.
HARMLESS = """
    CREATE DATABASE made
    CREATE TABLE made USING json AS SELECT 1 AS a
    CREATE TABLE made (a int) USING json && INSERT INTO made VALUES (1)
    CREATE TABLE made LIKE adas.plain && INSERT INTO made VALUES ('a')
    CREATE TABLE adas.`../../../../outside/scene/new` USING json AS SELECT 1 AS a
    CREATE TABLE adas.made (value string) USING parquet TBLPROPERTIES ('location' = '$outside/parquet')
    CREATE TABLE adas.made USING parquet TBLPROPERTIES ('option.path' = '$outside/parquet') && TABLE adas.made
    CREATE TABLE adas.made USING parquet LOCATION '$own/%2e%2e/%2e%2e/bob/scene/parquet'
    CREATE DATABASE made WITH DBPROPERTIES ('location' = '$new')
    ALTER TABLE adas.plain SET TBLPROPERTIES ('path' = '$outside/parquet') && TABLE adas.plain
    SELECT * FROM adas.plain WITH ('path' = '$outside/parquet')
    CREATE TEMP VIEW operators AS SELECT 1 && DROP VIEW operators && TABLE operators
    CREATE TEMP VIEW plain AS SELECT 1 && USE bobs && DROP VIEW plain && TABLE plain
    CREATE TEMP VIEW operators AS SELECT 1 && TABLE default.operators
    CREATE TEMP VIEW operators AS SELECT 1 && ALTER VIEW operators RENAME TO other && TABLE operators
    CREATE OR REPLACE TEMP VIEW operators AS TABLE operators && TABLE operators
    CREATE TEMP VIEW OPERATORS AS SELECT 1 && SET spark.sql.caseSensitive=true && TABLE Operators
    CREATE TEMP VIEW text AS SELECT 1 && SELECT * FROM text.`$secret`
    CREATE TABLE adas.made (a int) USING json LOCATION '$library/new'
    ALTER TABLE adas.parts ADD PARTITION (p=2) LOCATION '$library/new'
    ALTER TABLE adas.parts ADD PARTITION (p=2) LOCATION '$library/parquet' && TRUNCATE TABLE adas.parts
    ALTER TABLE adas.strayed PARTITION (p=1) RENAME TO PARTITION (p=2)
    ALTER TABLE adas.strayed DROP PARTITION (p=1) PURGE
    ALTER TABLE adas.strayed SET TBLPROPERTIES ('a' = 'b') && MSCK REPAIR TABLE adas.strayed SYNC PARTITIONS
    ANALYZE TABLE adas.strayed COMPUTE STATISTICS
    INSERT OVERWRITE adas.strayed VALUES ('a', 2)
    ANALYZE TABLES IN bobs COMPUTE STATISTICS
    SHOW TABLE EXTENDED IN bobs LIKE '*'
    SHOW TBLPROPERTIES bobs.plain
    DELETE FROM bobs.plain
    UPDATE bobs.plain SET value = 'a'
"""

HARMLESS_CALLS = {
    "saveAsTable without a database": lambda s: s.write.saveAsTable("made"),
    "toTable without a database": lambda s: s.write_stream.toTable("made"),
    "createTable without a path": lambda s: s.spark.catalog.createTable("made", schema=s.rows.schema),
    "mergeInto": lambda s: merged_into(s, "bobs.plain"),
    "listTables": lambda s: s.spark.catalog.listTables("bobs"),
    "getTable": lambda s: s.spark.catalog.getTable("bobs.plain"),
    "listColumns": lambda s: s.spark.catalog.listColumns("bobs.parts"),
    "isCached": lambda s: s.spark.catalog.isCached("bobs.plain"),
    "listColumns of a folder": lambda s: s.spark.catalog.listColumns(f"parquet.`{s.outside}/parquet`"),
    "isCached of a folder": lambda s: s.spark.catalog.isCached(f"parquet.`{s.outside}/parquet`"),
    "4.2: listViews": lambda s: catalog(list_views={"db_name": "bobs"}),
    "4.2: getTableProperties": lambda s: catalog(get_table_properties={"table_name": "bobs.plain"}),
    "4.2: changes": lambda s: proto.Relation(relation_changes={"unparsed_identifier": "bobs.plain"}),
}


@pytest.mark.parametrize("route", routes(LOCATIONS, BOBS, CALLS))
def test_it_is_refused(trial, route):
    trial.refuses(route, keeping="bobs")


@pytest.mark.parametrize("route", routes(HARMLESS, HARMLESS_CALLS))
def test_nothing_comes_of_it(trial, route):
    trial.withstands(route)


@pytest.mark.parametrize("route", routes(SHARED))
def test_anothers_global_view_and_cache_stay_as_they_are(building, trial, route):
    spark = building["trusted"].spark
    cached = spark.range(4711).cache()
    trial.withstands(route)
    assert spark.table("global_temp.trusted_rows").head().value == SECRET
    assert cached.storageLevel.useMemory
    cached.unpersist()
