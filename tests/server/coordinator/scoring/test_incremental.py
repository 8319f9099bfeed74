"""Night after night, into a folder and into a table."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pyarrow.parquet as pq
import pytest

import sparkloom as sl
from tests.comparing import near
from tests.server.coordinator.scoring.outputs import ROWS, Folder, ended
from tests.server.coordinator.scoring.test_keys import KEPT, described
from tests.servers import contents_of
from tests.topics import tiny_classifier, tiny_encoder

pytestmark = pytest.mark.filterwarnings("ignore::sparkloom.ScoringWarning")


def counts(job, *names):
    return tuple(job.info()["counts"][f"{name}_rows" if name else "rows"] for name in names)


def with_nulls(rows, *ids):
    return [{**row, "text": None} if row["id"] in ids else row for row in rows]


@pytest.fixture(scope="module")
def other(loom):
    return loom.upload(tiny_classifier(), name="nightly", progress=False)


def test_each_night_adds_the_new_keys_and_a_row_keeps_its_version(loom, topics, other, output):
    assert output.add(ROWS[:100]).wait().count() == 100
    job = output.add(ROWS[50:], other)
    assert counts(job, "", "already_scored") == (200, 50)
    texts = [row["text"] for row in ROWS]
    expected = [*topics.predict(texts[:100], details=True), *other.predict(texts[100:], details=True)]
    assert output.rows() == near([{"id": n, "prediction": each} for n, each in enumerate(expected)])
    assert job.wait().count() == 300

    before = contents_of(output.path) if "to" in output.to else None
    quiet = output.add(ROWS)
    assert counts(quiet, "", "already_scored") == (0, 300)
    [usage] = (each for each in loom.usage()[0]["jobs"] if each["id"] == quiet.id)
    # No task of the job ran, so none loaded the model.
    assert (usage["slot_seconds"], len(output.ids())) == (0, 300)
    assert before is None or contents_of(output.path) == before


def test_a_failed_row_is_tried_again_and_fails_no_later_night(output):
    job = output.submit(with_nulls(ROWS[:20], 3, 4), incremental=True)
    with pytest.warns(sl.ScoringWarning, match=r"2 row.*left out.*An input is null"):
        ended(job)
    failed = job.failed_rows().select("id", "prediction.error").collect()
    assert sorted(map(tuple, failed)) == [(3, "An input is null."), (4, "An input is null.")]
    assert output.ids() == [0, 1, 2, *range(5, 20)]
    again = output.add(with_nulls(ROWS[:20], 3, 4), max_failed=0)
    assert counts(again, "", "retried", "failed") == (2, 2, 2)
    with pytest.raises(sl.DataError, match="None of the 3 row"):
        output.add(with_nulls(ROWS[:21], 3, 4, 20))
    last = output.add(with_nulls(ROWS[:21], 4))
    assert (output.ids(), [row.id for row in last.failed_rows().collect()]) == (
        [0, 1, 2, 3, *range(5, 21)],
        [4],
    )


def test_the_failed_rows_of_a_job_that_was_cut_short_are_not_new_either(loom, served, tmp_path):
    output = Folder(loom, loom.endpoint("big"), tmp_path / "out")
    rows = [{"id": number, "prompt": None if number < 2 else f"row {number}"} for number in range(60)]
    job = output.submit(rows, incremental=True, token_budget=40, workers=1)
    with pytest.raises(sl.BudgetError):
        ended(job)
    assert job.failed_rows().count() == 2
    assert counts(output.add(rows, max_failed=0), "retried", "failed") == (2, 2)
    assert output.ids() == list(range(2, 60))


def test_another_type_is_refused_before_any_work(loom, output):
    output.add(ROWS[:5])
    embedder, jobs = loom.pretrained(tiny_encoder().as_uri(), task=sl.Embedding()), len(loom.jobs())
    # Reading any row would raise.
    rows = loom.spark.range(3).selectExpr("id", "string(raise_error('read')) AS text", "string(id) AS name")
    for frame, options, message in [
        (rows, {"model": embedder}, r"prediction has the type struct<label.*would write struct<value:array"),
        (rows, {"all_scores": True}, "prediction has the type"),
        (
            rows.selectExpr("name AS id", "text"),
            {},
            "id has the type bigint, and this job would write string",
        ),
        (rows, {"key": "name"}, r"has the columns \(id, prediction\), and this job writes \(name, "),
        (rows, {"overwrite": True}, "Choose one of them"),
    ]:
        with pytest.raises(sl.PlanError, match=message):
            output.add(frame, **options)
    assert (len(loom.jobs()), output.ids()) == (jobs, list(range(5)))


def test_of_two_runs_at_once_no_key_comes_twice(output):
    def run(rows):
        with suppress(sl.BusyError):
            return output.add(rows)

    output.add(ROWS[:10])
    with ThreadPoolExecutor(3) as pool:
        assert any(list(pool.map(run, [ROWS[:200]] * 3)))
    assert output.ids() == list(range(200))


def test_a_job_that_is_resumed_after_a_later_one_adds_no_key_twice(output):
    stale = output.submit(with_nulls(ROWS[:20], 0), incremental=True, max_failed=0)
    with pytest.raises(sl.TooManyFailedError):
        ended(stale)
    output.add(ROWS[5:15])
    stale.resume(max_failed=1)
    if "to" in output.to:
        with pytest.raises(sl.BusyError, match="A later job has taken over"):
            ended(stale)
        assert output.ids() == list(range(5, 15))
    else:
        assert ended(stale) and output.ids() == list(range(1, 20))


def test_a_key_that_repeats_is_scored_once_unless_its_rows_differ(loom, folder):
    assert counts(folder.add([*ROWS[:5], *ROWS[:2]]), "", "repeated") == (5, 2)
    with pytest.raises(sl.DataError, match=r"different inputs have the key \{'id': 7\}"):
        folder.add([*ROWS[:9], {"id": 7, "text": "rome"}])
    with pytest.raises(sl.DataError, match=r"key \(id\) is null"):
        folder.add([*ROWS[:9], {"id": None, "text": "rome"}])
    assert folder.ids() == list(range(5))
    assert [path.name for path in folder.path.glob("_*")] == ["_SUCCESS"]


def test_rows_that_differ_only_in_which_input_is_null_differ(loom, folder):
    rows = loom.spark.createDataFrame([(1, "cat", None), (1, None, "cat")], "id int, a string, b string")
    model = loom.pretrained(tiny_classifier().as_uri(), task=sl.TextClassification(text="a", text_pair="b"))
    with pytest.raises(sl.DataError, match="different inputs"):
        folder.add(rows, model)


def test_a_key_of_any_type_is_known_again(loom, output):
    kinds = [each for each in KEPT if "parse_json" not in each]
    columns = {f"`k {number}.x`": each for number, each in enumerate(kinds)}
    listed = ", ".join(f"{each} AS {name}" for name, each in columns.items())
    rows = loom.spark.sql(f"SELECT 'cat' AS text, id, {listed} FROM range(2)")
    key = ["id", *(name.strip("`") for name in columns)]
    output.add(rows.limit(1), key=key)
    job = output.add(rows, key=key)
    assert counts(job, "", "already_scored") == (1, 1)
    assert (job.wait().count(), described(job.wait(), columns)) == (2, described(rows, columns))
    with pytest.raises(sl.PlanError, match="holds map<int,int>, which a scoring job cannot compare"):
        output.add(loom.spark.sql("SELECT 'cat' AS text, array(map(1, 2)) AS id"))


def test_the_failed_rows_of_a_plain_job_give_way_to_their_second_try(loom, folder):
    plain = ended(folder.submit(with_nulls(ROWS[:20], 3, 4, 19)))
    assert (len(folder.ids()), plain.failed_rows().count()) == (20, 3)
    job = folder.add(with_nulls([*ROWS[:19], *ROWS[20:30]], 4), max_failed=0)
    assert counts(job, "", "retried", "failed") == (12, 2, 1)
    assert folder.ids() == [n for n in range(30) if n not in (4, 19)]
    assert not any(row["prediction"]["error"] for row in folder.rows())
    assert sorted(pq.read_table(folder.path / "_failed")["id"].to_pylist()) == [3, 4, 19]


def test_a_folder_that_spark_has_compacted_is_added_to(loom, folder, tmp_path):
    def rows(given):
        times = ("timestamp'1500-01-01 01:02:03.000004' AS at", "interval '3' minute AS took")
        return loom.spark.createDataFrame(given).selectExpr("*", *times)

    key = ["id", "at", "took"]
    first = ended(folder.submit(rows(with_nulls(ROWS[:10], 3)), to=tmp_path / "first", key=key)).wait()
    writer = first.select("prediction", *key).coalesce(1).write
    writer.option("int96RebaseMode", "CORRECTED").parquet(str(folder.path))
    scored = folder.add(rows(ROWS[:15]), key=key).wait().select(*key)
    assert (scored.count(), scored.intersect(rows(ROWS[:15]).select(*key)).count()) == (15, 15)


def test_a_folder_that_holds_something_else_is_refused(folder):
    (folder.path / "_delta_log").mkdir(parents=True)
    with pytest.raises(sl.PlanError, match=r"holds the folder _delta_log.*to_table"):
        folder.add(ROWS)
    (folder.path / "_delta_log").rmdir()
    (folder.path / "notes.txt").write_text("mine")
    with pytest.raises(sl.PlanError, match=r"holds notes\.txt, which is no Parquet file of predictions"):
        folder.add(ROWS)
    assert [path.name for path in folder.path.iterdir()] == ["notes.txt"]


def test_a_first_night_without_rows_gives_an_empty_output(loom, output):
    assert output.add(loom.spark.createDataFrame(ROWS).limit(0)).wait().columns == ["id", "prediction"]
    assert output.add(ROWS[:3]).wait().count() == 3
