import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyspark.sql import functions

import sparkloom as sl
from sparkloom_server.store.pieces import dealt, gaps, joined, size_of
from tests.comparing import near
from tests.server.coordinator.scoring.outputs import ROWS
from tests.server.tasks.text.prompts.asking import chat_folder
from tests.server.tasks.vision.pictures import rectangles, tiny_image_model
from tests.servers import contents_of


def rows_of(job):
    return sorted(job.wait(timeout=300, progress=False).toArrow().to_pylist(), key=lambda row: row["id"])


@pytest.mark.filterwarnings("ignore::sparkloom.PredictionWarning")
def test_every_row_is_written_once_by_all_slots_with_its_details(loom, topics, tmp_path):
    rows = [*ROWS, {"id": 300, "text": None}, {"id": 301, "text": "cat " * 500}]
    frame, to = loom.spark.createDataFrame(rows).coalesce(1), tmp_path / "a [b] {c}%20*"
    job = loom.score("topics", frame, to=to, key="id", all_scores=True)
    with pytest.warns(sl.ScoringWarning) as warned:
        found = rows_of(job)
    assert [str(each.message).partition(".")[0] for each in warned if each.category is sl.ScoringWarning] == [
        "1 row(s) could not be scored",
        "1 row(s) were cut to fit the model",
    ]
    expected = topics.predict([row["text"] for row in rows], all_scores=True, details=True)
    assert found == near([{"id": number, "prediction": each} for number, each in enumerate(expected)])
    info = loom.job(job.id).info()
    assert info["counts"] == {"rows": 302, "failed_rows": 1, "truncated_rows": 1}
    assert (info["step"], info["total_steps"], info["base_model"]) == (302, 302, "topics:1")
    assert [file.name[:30] for file in sorted(to.iterdir())] == [
        "_SUCCESS",
        "part-000000000000-000000000151",
        "part-000000000151-000000000302",
    ]
    with pytest.warns(sl.ScoringWarning):
        assert loom.job(job.id).wait().count() == 302
    [mine] = (each for each in loom.usage()[0]["jobs"] if each["id"] == job.id)
    assert (mine["rows"], mine["stored_bytes"]) == (302, 0)
    with pytest.raises(sl.PlanError, match="no rows left"):
        job.resume()


def test_an_input_that_is_not_deterministic_is_read_once(loom, topics, tmp_path):
    word = functions.udf(lambda: __import__("random").choice(["cat", "rome"]), "string").asNondeterministic()
    frame = loom.spark.range(0, 200, 1, 3).withColumn("text", word())
    found = rows_of(loom.score(topics, frame, to=tmp_path / "out", key=["id", "text"]))
    assert [row["id"] for row in found] == list(range(200))
    assert {(row["text"], row["prediction"]["label"]) for row in found} == {
        ("cat", "animals"),
        ("rome", "places"),
    }


def test_what_is_there_is_replaced_only_when_asked_and_only_by_a_job_that_gets_going(loom, topics, tmp_path):
    (tmp_path / "old" / "deep").mkdir(parents=True)
    (tmp_path / "old" / "deep" / "notes.txt").write_text("mine")
    options = {"to": tmp_path / "old", "key": "id"}
    with pytest.raises(sl.PlanError, match=r"is not empty.*incremental=True.*overwrite=True"):
        loom.score(topics, ROWS, **options)
    failing = loom.score(topics, ROWS, input_columns="id", overwrite=True, **options)
    with pytest.raises(sl.DataError, match="holds int64"):
        failing.wait(timeout=300, progress=False)
    assert "in require_text" in failing.logs()
    assert (tmp_path / "old" / "deep" / "notes.txt").read_text() == "mine"
    assert len(rows_of(loom.score(topics, ROWS[:5], overwrite=True, **options))) == 5
    assert len(rows_of(loom.score(topics, ROWS[:3], overwrite=True, **options))) == 3


def test_a_job_in_which_every_row_fails_fails_and_leaves_the_folder_as_it_was(loom, topics, tmp_path):
    images = [{"id": number, "image": b"no image"} for number in range(5)]
    model, to = loom.pretrained(tiny_image_model("vit").as_uri()), tmp_path / "out"
    with pytest.raises(sl.DataError, match=r"None of the 5 row.*One row's error: .*image"):
        rows_of(loom.score(model, images, to=to, key="id"))
    assert list(to.iterdir()) == []
    rows_of(loom.score(topics, ROWS[:5], to=to, key="id"))
    before, nulls = contents_of(to), loom.spark.range(4).selectExpr("id", "string(null) AS text")
    job = loom.score(topics, nulls, to=to, key="id", overwrite=True)
    for _ in range(2):
        with pytest.raises(sl.DataError, match=r"None of the 4 row.*An input is null"):
            rows_of(job)
        assert (job.status, contents_of(to)) == ("failed", before)
        job.resume()
    job.cancel()


@pytest.mark.filterwarnings("ignore::sparkloom.ScoringWarning")
def test_failed_rows_that_are_committed_first_are_written_too(loom, topics, tmp_path):
    # One worker has only nulls, and ends first.
    rows = loom.spark.range(0, 600, 1, 1).selectExpr("id", "IF(id < 300, null, repeat('cat ', id)) AS text")
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "old.txt").write_text("old")
    found = rows_of(loom.score(topics, rows, to=tmp_path / "out", key="id", overwrite=True))
    assert [(row["id"], bool(row["prediction"]["error"])) for row in found] == [
        (n, n < 300) for n in range(600)
    ]


def test_a_table_without_rows_gives_one_too(loom, topics, tmp_path):
    job = loom.score(topics, loom.spark.createDataFrame(ROWS).limit(0), to=tmp_path / "out", key="id")
    scored = job.wait(timeout=300, progress=False)
    assert (scored.count(), scored.select("id", "prediction.label").columns) == (0, ["id", "label"])


@pytest.mark.filterwarnings("ignore::sparkloom.ScoringWarning")
def test_prompts_and_images_are_scored_too(loom, tmp_path):
    model, options = (
        loom.pretrained(chat_folder().as_uri()),
        {"template": "{id}: {text}", "choices": ["a", "b"]},
    )
    found = rows_of(loom.score(model, ROWS[:4], to=tmp_path / "asked", key="id", **options))
    assert [row["prediction"] for row in found] == near(model.generate(ROWS[:4], details=True, **options))
    images = [{"id": 0, "image": rectangles(1)["image"][0].as_py()}, {"id": 1, "image": b"no image"}]
    model = loom.pretrained(tiny_image_model("vit").as_uri())
    good, bad = rows_of(loom.score(model, images, to=tmp_path / "seen", key="id"))
    assert (good["prediction"]["error"], bad["prediction"]["label"]) == (None, None)
    assert "image" in bad["prediction"]["error"]


def test_a_wrong_plan_leaves_no_job(loom, topics, server, tmp_path):
    (tmp_path / "file").write_text("")
    before = len(loom.jobs())
    for options, kind, message in [
        ({"key": "idd"}, sl.PlanError, "Did you mean 'id'"),
        ({"key": []}, sl.PlanError, "key must name"),
        ({"key": ["id", "ID"]}, sl.PlanError, "key must name"),
        ({"to": "scored"}, sl.PlanError, "a folder on the cluster"),
        ({"to": tmp_path / "file", "overwrite": True}, sl.PlanError, "is a file"),
        ({"to": server.store / "out"}, sl.NotAllowedError, "server's store"),
        ({"to": server.store.parent, "overwrite": True}, sl.NotAllowedError, "server's store"),
        ({"top_k": 2}, sl.PlanError, "no use for top_k"),
    ]:
        with pytest.raises(kind, match=message):
            loom.score(topics, ROWS, **{"to": tmp_path / "out", "key": "id", **options})
    assert len(loom.jobs()) == before


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.sets(st.integers(0, 39), max_size=39), st.integers(1, 5))
def test_the_rows_left_are_dealt_out_evenly_and_each_once(done, workers):
    left = gaps(joined((row, row + 1) for row in done), 40)
    shares = dealt(left, min(workers, size_of(left)))
    assert [row for each in shares for part in each for row in range(*part)] == sorted(set(range(40)) - done)
    assert max(map(size_of, shares)) - min(map(size_of, shares)) <= 1
