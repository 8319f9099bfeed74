"""What is particular to a table as a scoring job's output."""

import shutil
from pathlib import Path

import pytest

import sparkloom as sl
from tests.server.coordinator.scoring.outputs import ROWS, Table, ended

PREDICTION = (
    "prediction struct<label: string, score: float, error: string, truncated: boolean, model: string>"
)


def test_a_table_that_has_rows_is_replaced_only_when_asked(table):
    job = ended(table.submit(ROWS[:5]))
    assert (job.output, table.ids()) == (f"spark_catalog.default.{table.name}", list(range(5)))
    with pytest.raises(sl.PlanError, match=r"is not empty.*incremental=True.*overwrite=True"):
        table.submit(ROWS)
    assert ended(table.submit(ROWS[3:6], overwrite=True)).wait().count() == 3
    assert table.ids() == [3, 4, 5]


def test_a_table_keeps_its_format_its_partitions_and_its_other_columns(loom, table):
    loom.spark.sql(
        f"CREATE TABLE {table.name} (source string DEFAULT 'nightly', {PREDICTION}, ID bigint) "
        "USING orc PARTITIONED BY (ID)"
    )
    table.add(ROWS[:2])
    scored = table.add(ROWS[:3]).wait()
    assert sorted(map(tuple, scored.select("id", "source").collect())) == [(n, "nightly") for n in range(3)]
    assert all("/ID=" in file and file.endswith(".orc") for file in scored.inputFiles())
    with pytest.raises(sl.PlanError, match=r"would delete the other columns of .* \(source\)"):
        table.submit(ROWS, overwrite=True)


def test_what_a_killed_write_has_left_is_not_taken_in(table, tmp_path):
    [file, *_] = (Path(each.removeprefix("file:")) for each in table.add(ROWS[:5]).wait().inputFiles())
    # As a task leaves it that has committed, when the driver dies before the job does.
    (task := file.parent / "_temporary" / "0" / "task_202701010000_0001_m_000000").mkdir(parents=True)
    shutil.copy(file, task / "part-00000-left.snappy.parquet")
    table.add(ROWS[:8])
    assert table.ids() == list(range(8))


def test_a_name_means_what_it_does_in_the_session_and_stays_a_name(server, topics):
    with sl.connect(server.url) as loom:
        loom.spark.sql("CREATE DATABASE IF NOT EXISTS nightly")
        loom.spark.catalog.setCurrentDatabase("nightly")
        loom.spark.range(3).createOrReplaceTempView("select")
        job = Table(loom, loom.model("topics"), "select").add(ROWS[:4])
        assert (job.output, job.wait().count()) == ("spark_catalog.nightly.select", 4)
        assert Table(loom, loom.model("topics"), " Nightly.`SELECT`").add(ROWS[:6]).wait().count() == 6
        loom.spark.sql("CREATE VIEW seen AS SELECT * FROM nightly.select")
        loom.spark.conf.set("spark.sql.catalog.mine", "org.example.Catalog")
        for name, message in [
            ("t; DROP TABLE nightly.select", "must be a table's name"),
            ("`${system:user.name}`", "must be a table's name"),
            ("nowhere.t", "SCHEMA_NOT_FOUND"),
            ("seen", "Spark cannot write to"),
            ("mine.db.t", "set up in your session"),
        ]:
            with pytest.raises(sl.PlanError, match=message):
                Table(loom, loom.model("topics"), name).add(ROWS)
        loom.spark.sql("DROP DATABASE nightly CASCADE")


def test_a_table_that_the_catalog_has_forgotten_says_how_to_go_on(loom, table, tmp_path):
    folder = Path(table.add(ROWS[:5]).wait().inputFiles()[0].removeprefix("file:")).parent
    shutil.copytree(folder, tmp_path / "kept")
    loom.spark.sql(f"DROP TABLE {table.name}")
    shutil.copytree(tmp_path / "kept", folder)
    with pytest.raises(sl.PlanError, match="its folder holds files") as refusal:
        table.add(ROWS[:8])
    loom.spark.sql(str(refusal.value).partition("run: ")[2])
    assert table.add(ROWS[:8]).info()["counts"]["rows"] == 3


@pytest.mark.filterwarnings("ignore::sparkloom.ScoringWarning")
def test_a_table_that_is_gone_when_its_rows_are_ready_is_made_again(loom, table):
    job = table.submit([*ROWS[:3], {"id": 9, "text": None}], incremental=True, max_failed=0)
    with pytest.raises(sl.TooManyFailedError):
        ended(job)
    loom.spark.sql(f"DROP TABLE {table.name}")
    assert ended(job.resume(max_failed=1)).wait().count() == 3


def test_a_job_has_one_output(loom, topics, tmp_path):
    for to in ({}, {"to": tmp_path, "to_table": "t"}):
        with pytest.raises(sl.PlanError, match="needs one output"):
            loom.score(topics, ROWS, key="id", **to)
