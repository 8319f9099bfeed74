import pytest

import sparkloom as sl
from tests.compatibility.api import RECORD, surface
from tests.compatibility.stores import unpack_releases
from tests.servers import TRUSTING, serving
from tests.topics import topic_rows

# Or else their jobs would expire, a week after they were stored.
KEEPING = {**TRUSTING, "spark.sparkloom.retentionHours": "1000000"}


def test_nothing_public_is_gone_and_nothing_new_is_unrecorded():
    recorded, present = set(RECORD.read_text().splitlines()), surface()
    assert not recorded - present, "programs that use these would break"
    assert not present - recorded, "run: python -m tests.compatibility.api"


@pytest.fixture(scope="module")
def reopened(tmp_path_factory):
    folder = tmp_path_factory.mktemp("releases")
    unpack_releases(folder / "store")
    with serving(folder, conf=KEEPING) as server:
        yield server


def test_what_the_first_release_stored_opens_whole(reopened, tmp_path):
    """Its owner `fixture` has the model topics:1 with its job, and a job that was cancelled midway."""
    with sl.connect(f"{reopened.url}/;user_id=fixture") as loom:
        cancelled, succeeded = loom.jobs()
        assert (cancelled.status, succeeded.status) == ("cancelled", "succeeded")
        assert succeeded.history()[-1]["metrics"] == pytest.approx(loom.model("topics:1").metrics)
        checkpoint = cancelled.info()["checkpoint_step"]
        assert 0 < checkpoint < cancelled.info()["total_steps"]
        resumed = cancelled.resume().wait(timeout=300, progress=False)
        for model in (loom.model("topics:1"), resumed):
            assert [each["label"] for each in model.predict(["cat dog", "rome paris"])] == [
                "animals",
                "places",
            ]
        assert (loom.model("topics").download(tmp_path / "model") / "model.safetensors").exists()


def test_what_release_0_2_stored_opens_whole(reopened):
    with sl.connect(f"{reopened.url}/;user_id=0.2.0") as loom:
        large, writer, scoring, topics = loom.jobs()
        assert [each.status for each in (writer, scoring, topics)] == ["succeeded"] * 3
        assert isinstance(scoring, sl.ScoringJob) and "succeeded" in str(topics.logs())
        assert loom.model("topics@production").shared_with == ["fixture"]
        prediction = loom.spark.sql("SELECT topic('cat dog')").head()[0]
        assert (prediction.label, len(prediction.scores)) == ("animals", 3)
        assert loom.model("writer").generate(["the cat"], max_new_tokens=2)[0]["finish_reason"]
        assert large.status == "cancelled" and large.info()["checkpoint_step"] > 0
        assert large.resume().wait(timeout=300, progress=False).metrics["accuracy"] > 0.95
        with pytest.warns(sl.TrainingWarning, match="kept no record of its rows"):
            loom.train(loom.model("topics:1"), topic_rows(12), validation=0.25, max_steps=1).cancel()


def test_what_release_0_3_stored_opens_whole(tmp_path):
    """make_store.py made it."""
    unpack_releases(tmp_path / "store", ["0.3.0"])
    with serving(tmp_path, conf=KEEPING) as server, sl.connect(f"{server.url}/;user_id=0.3.0") as loom:
        large, writer, cascade, scoring, second, first = loom.jobs()
        assert [each.status for each in (writer, cascade, scoring, second, first)] == ["succeeded"] * 5
        [usage] = loom.usage()
        assert usage["slot_seconds"] > 0
        # Two models were compared on 90 rows, and one predicted 3.
        assert sum(each["rows"] for each in usage["predictions"]) == 2 * 90 + 3

        topics = loom.model("topics@production")
        assert (topics.version, topics.shared_with) == (1, ["fixture"])
        assert first.history()[-1]["metrics"] == pytest.approx(topics.metrics)
        assert loom.model("topics:2").parent.id == topics.id
        [alias] = loom.aliases()
        assert {each["note"] for each in alias["history"]} == {None, "Retrained", "No better"}
        [comparison] = loom.model("topics:2").results()
        assert (comparison.models, comparison.counts["rows"]) == (["topics:1", "topics:2"], 90)
        assert loom.spark.sql("SELECT topic('cat dog')").head()[0].label == "animals"

        assert isinstance(scoring, sl.ScoringJob) and "succeeded" in str(scoring.logs())
        report = cascade.report()
        assert report.certified >= 0.9 and report.calls + report.spared_rows == 900
        assert cascade.student.predict(["rome paris"])[0]["label"] == "places"
        assert loom.model("writer").generate(["the cat"], max_new_tokens=2)[0]["finish_reason"]
        assert large.status == "cancelled" and large.info()["checkpoint_step"] > 0
        assert large.resume().wait(timeout=300, progress=False).metrics["accuracy"] > 0.95
