"""Saves the classes that Spark loads, for the JVM's class data sharing: python -m tests.class_archive"""

import tempfile

from pyspark.sql import SparkSession

from tests.servers import CLASS_ARCHIVE, StockServer, running

STATEMENTS = """
CREATE DATABASE shop
CREATE TABLE shop.sales USING parquet PARTITIONED BY (id) AS SELECT * FROM rows
INSERT INTO shop.sales SELECT text, id FROM rows
DESCRIBE EXTENDED shop.sales
SHOW TABLES IN shop
SELECT *, rank() OVER (PARTITION BY text ORDER BY id) FROM shop.sales JOIN rows USING (id, text)
SELECT explode(array(named_struct('a', xxhash64(text)))) FROM rows WHERE id IN (SELECT id FROM range(2))
CACHE TABLE rows
DROP DATABASE shop CASCADE
"""


def use_much_of(spark, folder):
    rows = spark.createDataFrame([(1, "one")], "id long, text string")
    rows.createTempView("rows")
    same = rows.repartition(1).mapInArrow(lambda batches: batches, rows.schema, barrier=True)
    same.groupBy("text").count().sort("text").collect()
    for kind in ("parquet", "json", "csv"):
        rows.write.save(f"{folder}/{kind}", kind)
        spark.read.load(f"{folder}/{kind}", kind).collect()
    stream = spark.readStream.load(f"{folder}/parquet", "parquet", rows.schema).writeStream
    stream.trigger(availableNow=True).option("checkpointLocation", f"{folder}/checkpoint")
    stream.start(f"{folder}/streamed").awaitTermination()
    for statement in STATEMENTS.strip().splitlines():
        spark.sql(statement).collect()


if __name__ == "__main__":
    CLASS_ARCHIVE.parent.mkdir(exist_ok=True)
    draft = CLASS_ARCHIVE.with_suffix(".draft")
    saving = f'-XX:TieredStopAtLevel=1 -XX:+UseSerialGC "-XX:ArchiveClassesAtExit={draft}" -Xlog:disable'
    with (
        tempfile.TemporaryDirectory() as folder,
        running(StockServer(folder, conf={"spark.driver.extraJavaOptions": saving})) as server,
    ):
        spark = SparkSession.builder.remote(server.url).create()
        use_much_of(spark, folder)
        spark.stop()
    draft.replace(CLASS_ARCHIVE)
