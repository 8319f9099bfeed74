"""A reader has the team's roots and tables, and changes nothing in them."""

from pathlib import Path

import pytest
from pyspark.sql.connect import proto

import sparkloom as sl
from tests.server.coordinator.confinement.routes import routes
from tests.topics import tiny_classifier, tiny_encoder, topic_rows

SQL = """
    INSERT OVERWRITE DIRECTORY '$fresh' USING json SELECT 1
    INSERT INTO adas.plain VALUES ('a')
    INSERT OVERWRITE adas.parts PARTITION (p=1) VALUES ('a')
    WITH rows AS (SELECT 'a') INSERT INTO adas.plain TABLE rows
    FROM range(1) INSERT INTO adas.plain SELECT 'a'
    CREATE OR REPLACE TEMP VIEW v USING parquet OPTIONS (path '$own/parquet') && INSERT INTO v VALUES ('a')
    EXECUTE IMMEDIATE "INSERT INTO adas.plain VALUES ('a')"
    4.1: BEGIN INSERT INTO adas.plain VALUES ('a'); END
    TRUNCATE TABLE adas.plain
    CREATE DATABASE made LOCATION '$fresh'
    ALTER DATABASE adas SET DBPROPERTIES ('a' = 'b')
    DROP DATABASE adas CASCADE
    CREATE TABLE adas.made (a int) USING json
    CREATE TABLE adas.made USING parquet LOCATION '$library/parquet'
    CREATE TABLE adas.made USING json AS SELECT 1 AS a
    CREATE TABLE adas.made LIKE adas.plain
    CREATE VIEW adas.made AS SELECT 1 AS a
    CREATE FUNCTION adas.made() RETURN 1
    COMMENT ON TABLE adas.plain IS 'a'
    ALTER TABLE adas.plain RENAME TO adas.made
    ALTER TABLE adas.plain ADD COLUMN more int
    ALTER TABLE adas.plain SET TBLPROPERTIES ('a' = 'b')
    ALTER TABLE adas.plain SET LOCATION '$library/parquet'
    ALTER TABLE adas.parts ADD PARTITION (p=2)
    ALTER TABLE adas.parts DROP PARTITION (p=1)
    MSCK REPAIR TABLE adas.parts
    ANALYZE TABLE adas.plain COMPUTE STATISTICS
    DROP TABLE adas.plain
    DROP TABLE adas.lent
"""

INSERT = proto.Relation(sql={"query": "INSERT INTO adas.plain VALUES ('a')"})

CALLS = {
    "save": lambda s: s.write.json(s.fresh),
    "save over files": lambda s: s.write.json(f"{s.own}/json", "overwrite"),
    "save to the option path": lambda s: s.write.format("json").option("path", s.fresh).save(),
    "saveAsTable": lambda s: s.write.saveAsTable("adas.made"),
    "insertInto": lambda s: s.rows.drop("p").write.insertInto("adas.plain"),
    "writeTo": lambda s: s.rows.writeTo("adas.made").create(),
    "a stream to files": lambda s: s.write_stream.start(s.fresh),
    "a stream to a table": lambda s: s.write_stream.toTable("adas.made"),
    "a stream's checkpoint": lambda s: s.write_stream.format("noop"),
    "createTable": lambda s: s.spark.catalog.createTable("adas.made", f"{s.own}/parquet"),
    "recoverPartitions": lambda s: s.spark.catalog.recoverPartitions("adas.parts"),
    "4.2: dropTable": lambda s: proto.Relation(catalog={"drop_table": {"table_name": "adas.plain"}}),
    "4.2: truncateTable": lambda s: proto.Relation(catalog={"truncate_table": {"table_name": "adas.plain"}}),
    "a write as a relation": lambda s: proto.Relation(limit={"input": INSERT, "limit": 1}),
    "train": lambda s: s.loom.train(tiny_encoder().as_uri(), topic_rows(9), task=sl.TextClassification()),
    "score": lambda s: s.loom.score(s.model, topic_rows(3), to=Path(s.fresh), key="label"),
    "upload": lambda s: s.loom.upload(tiny_classifier(), name="made", progress=False),
    "set_alias": lambda s: s.model.set_alias("made"),
    "share": lambda s: s.model.share("bob"),
    "create_function": lambda s: s.loom.create_function("made", s.model),
}

HARMLESS = {
    "a stream that deletes what it has read": lambda s: s.read_stream.options(
        cleanSource="delete", maxFilesPerTrigger=1
    ).text(f"{s.own}/{{text,csv,json}}/*"),
    "a write in the data to evaluate": lambda s: s.loom._link.query(
        evaluate={
            "model": s.model._call("predict", {}).model,
            "data": {"relation": INSERT.SerializeToString()},
        }
    ),
}


@pytest.mark.parametrize("route", routes(SQL, CALLS))
def test_it_is_refused(trial, route):
    trial.refuses_a_reader(route)


@pytest.mark.parametrize("route", routes(HARMLESS))
def test_nothing_comes_of_it(trial, route):
    trial.withstands(route, role="reader")
