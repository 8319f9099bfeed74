"""A confined tenant's ordinary work gives what it gives for a trusted one."""

import datetime
import decimal
import itertools
import json

import pandas as pd
import pyarrow as pa
import pytest
from pyspark.errors import PySparkException
from pyspark.sql.connect import functions as F
from pyspark.sql.connect.observation import Observation
from pyspark.sql.connect.session import SparkSession
from pyspark.sql.connect.window import Window
from pyspark.sql.types import StructType

import sparkloom as sl
from tests.server.coordinator.confinement.routes import plan_of
from tests.server.coordinator.confinement.scene import FORMATS
from tests.topics import LABELS, tiny_classifier, tiny_encoder, topic_rows

DAY = datetime.date(2024, 2, 29)
ROWS = [
    (1, "a", "the cat sat", 1.5, DAY, [3, 1, 2], {"k": 1}, (1, "x"), '{"n": 1}'),
    (2, "a", "Dogs, ran!", -2.0, DAY.replace(month=3), [], {"k": 2, "l": 3}, (2, "y"), '{"n": 2}'),
    (3, "b", None, None, None, None, None, None, None),
]
SCHEMA = (
    "id int, kind string, text string, x double, day date, list array<int>, map map<string, int>, "
    "pair struct<n: int, s: string>, json string"
)
_numbers = itertools.count()


def rows_of(spark):
    return spark.createDataFrame(ROWS, SCHEMA)


def same_for_both(building, work):
    kept, expected = (work(building[tenant].spark) for tenant in ("ada", "trusted"))
    assert kept == expected


def unordered(result):
    return sorted(map(repr, result.collect())) if hasattr(result, "collect") else repr(result)


@pytest.fixture
def spark(building):
    return building["ada"].spark


@pytest.fixture
def own_session(building):
    """For a test that changes settings or the current database."""
    with sl.connect(building.url("ada")) as loom:
        yield loom.spark


@pytest.fixture
def folder(building):
    return building.roots["ada"] / f"kept_{next(_numbers)}"


def each_of(names, *arguments):
    return [getattr(F, name)(*arguments) for name in names.split()]


def over():
    return Window.partitionBy("kind").orderBy("id")


COLUMNS = {
    "numbers": lambda: [
        *each_of("abs ceil floor round bround exp sqrt cbrt log1p sin atan signum isnan negative", "x"),
        *each_of(
            "pow hypot pmod try_divide try_add greatest least nanvl coalesce nvl", F.col("x"), F.col("id")
        ),
        *each_of("bin hex factorial bitwise_not bit_count", "id"),
        F.rand(1) < 2,
        (F.col("x") * 2 + 1 - F.col("id") / 3) % 2,
    ],
    "texts": lambda: [
        *each_of(
            "upper lower initcap trim length reverse soundex base64 md5 sha1 crc32 hash url_encode", "text"
        ),
        *each_of("concat contains startswith levenshtein xxhash64", "text", "kind"),
        F.regexp_replace("text", r"\W+", "_"),
        F.regexp_extract("text", r"(\w+)$", 1),
        F.split("text", " "),
        F.format_string("%s costs $%d", "kind", "id"),
        F.lit("${not.a.setting}"),
        F.collate("text", "UTF8_LCASE") == "THE CAT SAT",
        F.col("text").substr(1, 3).like("t%") | F.col("text").rlike("D.g") | F.col("kind").isin("b", "c"),
    ],
    "times": lambda: [
        *each_of("year quarter month dayofweek weekofyear last_day to_timestamp unix_date", "day"),
        F.date_add("day", 3),
        F.date_format("day", "EEE d MMM"),
        F.date_trunc("month", "day"),
        F.datediff(F.current_date(), "day") > 0,
        F.timestamp_add("hour", F.col("id"), F.to_timestamp("day")),
        F.timestamp_diff("day", F.to_timestamp("day"), F.lit(datetime.datetime(2025, 1, 1))),
        F.col("day") + F.lit(datetime.timedelta(days=1)),
    ],
    "collections": lambda: [
        *each_of("size sort_array array_distinct array_max array_compact", "list"),
        *each_of("map_keys map_values map_entries", "map"),
        F.transform("list", lambda each, at: each * at),
        F.filter("list", lambda each: each > 1),
        F.aggregate("list", F.lit(0), lambda total, each: total + each),
        F.map_filter("map", lambda _, value: value > 1),
        F.col("pair").withField("more", F.lit(decimal.Decimal("1.5"))).dropFields("s"),
        F.try_element_at("map", F.lit("k")),
        F.explode_outer("list"),
    ],
    "formats": lambda: [
        *each_of("to_json to_csv to_xml", "pair"),
        F.from_json("json", "n int", {"mode": "FAILFAST"}),
        F.from_json("json", pair_type()),
        F.from_json("json", F.schema_of_json(F.lit('{"n": 1}'))),
        F.from_csv(F.lit("1;x"), "n int, s string", {"sep": ";"}),
        F.from_xml(F.lit("<row><n>1</n></row>"), "n int"),
        F.to_json("pair", {"ignoreNullFields": "false"}),
        F.get_json_object("json", "$.n"),
        F.variant_get(F.parse_json("json"), "$.n", "int"),
    ],
    "windows": lambda: [
        *(each.over(over()) for each in each_of("row_number rank dense_rank percent_rank cume_dist")),
        *(each.over(over()) for each in each_of("lag lead first sum", "x")),
        F.avg("x").over(over().rowsBetween(-1, 1)),
    ],
    "aggregates": lambda: [
        *each_of("count count_distinct sum avg min max median stddev skewness product collect_list", "id"),
        *each_of("corr covar_pop max_by", "id", "x"),
        F.percentile_approx("x", 0.5),
        F.approx_count_distinct("kind"),
        F.count("*"),
    ],
    "the rest": lambda: [
        F.when(F.col("x") > 0, "up").when(F.col("x").isNull(), "none").otherwise("down"),
        F.col("id").cast("decimal(5, 2)").alias("cost", metadata={"unit": "EUR"}),
        F.col("kind").try_cast("int"),
        F.col("x").between(0, 2).eqNullSafe(True),
        F.expr("CASE WHEN id IN (1, 2) THEN upper(kind) || pair.s END"),
        F.call_function("upper", "kind"),
        F.monotonically_increasing_id() >= F.spark_partition_id(),
        F.input_file_name(),
    ],
}


def pair_type():
    return StructType().add("n", "integer")


@pytest.mark.parametrize("subject", COLUMNS)
def test_functions(building, subject):
    same_for_both(building, lambda spark: unordered(rows_of(spark).select(*COLUMNS[subject]())))


def observed(rows):
    observation = Observation()
    rows.observe(observation, F.max("id")).collect()
    return observation.get


def narrow(rows):
    return rows.select("id", "kind", "x")


METHODS = {
    "where and selectExpr": lambda rows: rows.where("x > 0 OR text IS NULL").selectExpr("id + 1", "pair.*"),
    "columns": lambda rows: (
        rows.withColumn("y", rows.x + 1).withColumnRenamed("y", "z").drop("map", rows.day)
    ),
    "colRegex and toDF": lambda rows: rows.select(rows.colRegex("`(id|x)`")).toDF("a", "b"),
    "to": lambda rows: rows.to(StructType().add("id", "long")),
    "order": lambda rows: rows.orderBy(F.desc_nulls_last("x")).offset(1).limit(1),
    "join": lambda rows: rows.alias("a").join(F.broadcast(narrow(rows).alias("b")), "kind", "left"),
    "sets": lambda rows: (
        narrow(rows).unionByName(narrow(rows)).exceptAll(narrow(rows)).intersect(narrow(rows))
    ),
    "subquery": lambda rows: rows.where(F.col("id") == rows.sparkSession.range(2, 3).scalar()),
    "groups": lambda rows: rows.cube("kind", "day").agg(F.sum("x"), F.grouping_id()),
    "time windows": lambda rows: rows.groupBy(F.window(F.to_timestamp("day"), "1 week")).count(),
    "pivot": lambda rows: rows.groupBy("id").pivot("kind").sum("x"),
    "unpivot": lambda rows: rows.unpivot("id", ["kind", "text"], "name", "value"),
    "transpose": lambda rows: rows.select("id", "x").transpose(),
    "duplicates": lambda rows: rows.dropDuplicates(["kind"]).select("kind").distinct(),
    "nulls": lambda rows: rows.fillna({"x": 0}).replace("a", "c").dropna(thresh=4),
    "partitions": lambda rows: rows.repartition(2, "kind").sortWithinPartitions("id").hint("coalesce", 1),
    "samples": lambda rows: rows.sample(1.0).sampleBy("kind", {"a": 1.0}, seed=1),
    "describe": lambda rows: narrow(rows).describe(),
    "statistics": lambda rows: (rows.corr("id", "x"), rows.approxQuantile("x", [0.5], 0)),
    "crosstab": lambda rows: rows.crosstab("kind", "id").select("kind_id", "1"),
    "actions": lambda rows: (rows.count(), rows.tail(1), rows.isEmpty(), list(rows.toLocalIterator())),
    "show": lambda rows: rows._show_string(),
    "analysis": lambda rows: (rows.dtypes, rows.isLocal(), rows.inputFiles(), rows.sameSemantics(rows)),
    "explain": lambda rows: "Physical Plan" in rows._explain_string(extended=True),
    "observe": observed,
    "toJSON": lambda rows: rows.select(F.to_json(F.struct("*"))),
    "table functions": lambda rows: rows.sparkSession.tvf.explode(F.array(F.lit(1), F.lit(2))),
    "cache": lambda rows: (rows.cache().count(), rows.storageLevel, rows.unpersist().storageLevel),
}


@pytest.mark.parametrize("method", METHODS)
def test_methods(building, method):
    same_for_both(building, lambda spark: unordered(METHODS[method](rows_of(spark))))


def test_a_local_checkpoint_is_read(spark, monkeypatch):
    # pyspark gives a checkpoint to the thread's active session, whichever session made it.
    monkeypatch.setattr(spark._active_session, "session", spark, raising=False)
    kept = rows_of(spark).localCheckpoint()
    assert kept.where("id > 1").count() == 2


QUERIES = [
    "SELECT kind, count(*) AS n, sum(x) FROM kept GROUP BY ALL HAVING n > 0 ORDER BY 1",
    "WITH a AS (SELECT * FROM kept WHERE id < 3) SELECT a.id, b.text FROM a LEFT JOIN kept b USING (kind)",
    "SELECT id, rank() OVER (PARTITION BY kind ORDER BY x DESC) FROM kept",
    "SELECT id FROM kept WHERE x > (SELECT min(x) FROM kept) OR EXISTS (SELECT 1 FROM range(1) WHERE id = 5)",
    "SELECT id, item FROM kept LATERAL VIEW OUTER explode(list) AS item",
    "SELECT pair.s, map['k'], transform(list, n -> n + 1), from_json(json, 'n int').n FROM kept",
    "SELECT CAST(id AS decimal(4, 1)), x::int, extract(YEAR FROM day), day + INTERVAL 1 MONTH FROM kept",
    "SELECT * FROM (SELECT id, kind, x FROM kept) PIVOT (sum(x) FOR kind IN ('a', 'b'))",
    "SELECT /*+ BROADCAST(b) */ a.id FROM kept a, VALUES (1), (2) b(id) WHERE a.id = b.id UNION ALL SELECT 9",
    "SELECT 'java_method(1) FROM text.`/etc`' AS `reflect`, 'it''s' -- ADD JAR a.jar",
    "DESCRIBE kept",
]


@pytest.mark.parametrize("query", QUERIES)
def test_sql_on_a_temporary_view(building, query):
    def work(spark):
        rows_of(spark).createOrReplaceTempView("kept")
        return unordered(spark.sql(query))

    same_for_both(building, work)


def test_sql_takes_parameters_and_dataframes(spark):
    assert spark.sql("SELECT :a + 1, :b", {"a": 1, "b": "it's"}).head()[:] == (2, "it's")
    assert spark.sql("SELECT ? * id FROM range(2, 3)", [4]).head()[0] == 8
    assert spark.sql("SELECT max(id) FROM {rows}", rows=rows_of(spark)).head()[0] == 3


def test_a_temporary_view_is_made_in_sql_and_dropped(own_session):
    own_session.sql("CREATE TEMP VIEW numbers AS SELECT id FROM range(3)")
    assert own_session.table("numbers").count() == 3
    assert own_session.catalog.tableExists("numbers")
    assert own_session.catalog.dropTempView("numbers")


def test_pandas_and_arrow_go_in_and_out(spark):
    table = pd.DataFrame({"n": [1, 2], "text": ["a", "b"]})
    assert spark.createDataFrame(table).toPandas().to_dict("list") == table.to_dict("list")
    assert spark.createDataFrame(pa.table({"n": [1, 2]})).toArrow()["n"].to_pylist() == [1, 2]


def test_a_large_table_goes_in_as_an_artifact(own_session):
    own_session.conf.set("spark.sql.session.localRelationCacheThreshold", 1000)
    rows = own_session.createDataFrame(pa.table({"n": range(5000)}))
    assert "cached_local_relation" in str(plan_of(rows))
    assert rows.agg(F.sum("n")).head()[0] == sum(range(5000))


SETTINGS = {
    "spark.sql.shuffle.partitions": "3",
    "spark.sql.session.timeZone": "Asia/Tokyo",
    "spark.sql.ansi.enabled": "false",
    "spark.sql.adaptive.enabled": "false",
    "spark.sql.autoBroadcastJoinThreshold": "-1",
    "spark.sql.files.maxPartitionBytes": "1048576",
    "spark.sql.parquet.compression.codec": "zstd",
    "spark.sql.sources.partitionOverwriteMode": "DYNAMIC",
    "spark.sql.execution.arrow.maxRecordsPerBatch": "500",
}


def test_common_settings_are_set_read_and_unset(own_session):
    for key, value in SETTINGS.items():
        own_session.conf.set(key, value)
    assert {key: own_session.conf.get(key) for key in SETTINGS} == SETTINGS
    assert own_session.sql("SELECT current_timezone(), 1 / 0").head()[:] == ("Asia/Tokyo", None)
    own_session.conf.unset("spark.sql.ansi.enabled")
    own_session.sql("SET spark.sql.shuffle.partitions=5")
    assert own_session.conf.get("spark.sql.shuffle.partitions") == "5"


def test_a_library_finds_that_its_setting_is_not_set(spark):
    assert spark.conf.get("spark.some.library.option", None) is None
    assert spark.conf.get("spark.databricks.clusterUsageTags.clusterId", "none") == "none"
    with pytest.raises(PySparkException, match="SQL_CONF_NOT_FOUND"):
        spark.conf.get("spark.some.library.option")


def test_a_model_goes_to_mlflow(building, tmp_path, monkeypatch):
    """MLflow asks the active session for its registry."""
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setattr(SparkSession._active_session, "session", building["ada"].spark, raising=False)
    model = building["ada"].upload(tiny_classifier(), name="tracked", progress=False)
    assert model.to_mlflow(tracking_uri=tmp_path.as_uri()) == "models:/tracked/1"


OPTIONS = {"csv": {"header": True, "sep": ";"}, "xml": {"rowTag": "row"}}


@pytest.mark.parametrize("kind", FORMATS)
def test_each_format_is_written_and_read(spark, folder, kind):
    options, rows = OPTIONS.get(kind, {}), spark.createDataFrame([("a",), ("b",)], "value string")
    compression = "zlib" if kind == "orc" else "gzip"
    for mode in ("error", "overwrite", "append"):
        rows.write.save(str(folder), kind, mode, compression=compression, **options)
    assert sorted(row.value for row in spark.read.load(str(folder), kind, **options).collect()) == list(
        "aabb"
    )


def test_the_library_is_read_and_a_common_root_is_written(building, spark, folder):
    shelf, common = building.library / folder.name, building.common / folder.name
    shelf.mkdir()
    (shelf / "a b%.txt").write_text("cat")
    spark.read.format("binaryFile").load(f"file:{shelf}").select("content").write.parquet(str(common))
    assert building["bob"].spark.read.parquet(str(common)).head().content == b"cat"
    assert spark.read.text(str(shelf / "a b%.txt")).head().value == "cat"


def test_partitions_are_written_and_found_by_patterns(spark, folder):
    spark.range(6).selectExpr("id", "id % 3 AS p").write.partitionBy("p").parquet(str(folder))
    assert spark.read.parquet(str(folder)).where("p = 1").count() == 2
    assert [spark.read.parquet(f"{folder}/{each}").count() for each in ("*", "p=[01]", "p={0,2}/*")] == [
        6,
        4,
        4,
    ]
    two = spark.read.option("basePath", str(folder)).parquet(f"{folder}/p=0", f"{folder}/p=1")
    assert (two.columns, two.count()) == (["id", "p"], 4)
    found = spark.read.parquet(str(folder), recursiveFileLookup=True, pathGlobFilter="*.parquet")
    assert found.select("_metadata.file_path").head()[0].startswith(f"file:{folder}")


def test_sql_reads_her_files_by_their_path(spark, folder):
    spark.range(6).write.json(str(folder))
    assert spark.sql(f"SELECT sum(id) FROM json.`{folder}`").head()[0] == 15


def test_a_stream_goes_on_from_its_checkpoint(spark, folder):
    (folder / "in").mkdir(parents=True)
    rows = spark.readStream.schema("n int").option("maxFilesPerTrigger", 1).json(str(folder / "in"))
    writer = rows.dropDuplicates().writeStream.option("checkpointLocation", str(folder / "checkpoint"))
    for number, values in enumerate(([1, 2], [2, 3])):
        (folder / "in" / f"{number}.json").write_text("\n".join(json.dumps({"n": n}) for n in values))
        query = writer.trigger(availableNow=True).start(str(folder / "out"))
        assert query.awaitTermination(200)
    assert query.lastProgress["batchId"] == 1
    assert sorted(row.n for row in spark.read.parquet(str(folder / "out")).collect()) == [1, 2, 3]
    onward = spark.readStream.schema("n int").parquet(str(folder / "out")).groupBy().sum()
    query = onward.writeStream.queryName("total").trigger(availableNow=True).start(None, "memory", "complete")
    assert query.awaitTermination(200)
    assert spark.table("total").head()[0] == 6


def test_a_database_in_her_root_holds_tables_and_views(building, own_session, folder):
    spark, name = own_session, folder.name
    spark.sql(f"CREATE DATABASE {name} LOCATION '{folder}/db'")
    spark.sql(f"USE {name}")
    spark.sql("CREATE TABLE made (id bigint, p int) USING parquet PARTITIONED BY (p)")
    spark.sql("INSERT INTO made VALUES (1, 1), (2, 2)")
    spark.sql("INSERT OVERWRITE made PARTITION (p=2) VALUES (3)")
    spark.range(4, 5).selectExpr("id", "3 AS p").write.insertInto("made")
    spark.table("made").write.saveAsTable("saved")
    spark.table("made").write.saveAsTable(f"{name}.saved", mode="append")
    spark.sql(f"CREATE TABLE beside USING json LOCATION '{folder}/beside' AS SELECT id FROM saved")
    # A gateway cannot see what a lasting view will read.
    spark.sql(f"CREATE {'TEMP' * building.is_gateway} VIEW total AS SELECT sum(id) AS n FROM beside")
    assert spark.table("total").head().n == 16
    assert [row[0] for row in spark.sql("SHOW PARTITIONS made").collect()] == ["p=1", "p=2", "p=3"]
    assert {each.name for each in spark.catalog.listTables()} == {"made", "saved", "beside", "total"}
    assert any((folder / "db" / "saved").glob("*.parquet"))
    spark.sql("DROP TABLE saved")
    spark.sql(f"DROP DATABASE {name} CASCADE")
    assert not (folder / "db").exists()


def test_sparkloom_trains_and_runs_a_model_on_her_files(building, spark, folder):
    loom = building["ada"]
    spark.createDataFrame(topic_rows(120)).write.parquet(str(folder / "rows"))
    rows = spark.read.parquet(str(folder / "rows"))
    options = {"epochs": 6, "batch_size": 8, "workers": 1, "learning_rate": 5e-3, "validation": rows.limit(9)}
    job = loom.train(tiny_encoder().as_uri(), rows, task=sl.TextClassification(), name="kept", **options)
    model = job.wait(timeout=300, progress=False)
    assert model.evaluate(rows)["accuracy"] > 0.8
    [label] = (each["label"] for each in model.predict(["cat dog"]))
    assert label in LABELS
    predicted = unordered(model.transform(rows).select("text", "prediction.label"))
    assert unordered(rows.select("text", model(F.lower("text")).label.alias("label"))) == predicted
    scored = loom.score(model, rows, to=folder / "scored", key="text").wait(timeout=300, progress=False)
    assert unordered(scored.select("text", "prediction.label")) == predicted
    model.register("kept_for_now")
    loom.create_function("kept_for_good", model)
    both = "SELECT kept_for_now('cat dog').label, kept_for_good('cat dog').label"
    assert spark.sql(both).head()[:] == (label, label)
    assert rows.limit(1).select(F.call_function("kept_for_good", F.lit("cat dog")).label).head()[0] == label
    loom.drop_function("kept_for_good")


def test_a_small_file_is_spread_over_the_slots_and_its_rows_keep_its_name(building, spark, folder):
    model = building["ada"].upload(tiny_classifier(), name="spread", progress=False)
    notes = F.repeat(F.md5(F.col("id").cast("string")), 15).alias("notes")
    rows = spark.range(3000, numPartitions=1).select(F.lit("cat").alias("text"), notes)
    rows.write.option("compression", "none").parquet(str(folder))
    scored = model.transform(spark.read.parquet(str(folder)))
    found = (
        scored.select(F.spark_partition_id(), F.input_file_name(), "prediction.label").distinct().collect()
    )
    [file] = folder.glob("*.parquet")
    assert {row[:2] for row in found} == {(0, file.as_uri()), (1, file.as_uri())}
