"""Aliases, functions, scoring jobs and streams, under tokens."""

import pytest
from pyspark.errors import AnalysisException, PySparkException

import sparkloom as sl
from sparkloom.cli import main
from tests.server.coordinator.tenancy.fake_hub import OPEN
from tests.server.coordinator.tenancy.office import upload
from tests.server.tasks.text.text_models import tagger
from tests.topics import topic_rows

QUERY = "SELECT adas_tags('cat').model"


@pytest.fixture(scope="module")
def live(office):
    model = upload(office["ada"], "tags")
    model.set_alias("live")
    office["ada"].create_function("adas_tags", "tags@live", details=True)
    return model


def test_a_function_is_its_tenants_alone_and_its_alias_is_audited(office, live):
    with sl.connect(office.url("ada")) as again:
        assert again.spark.sql(QUERY).head()[0] == "tags:1"
    for tenant in ("bob", "boss"):
        assert office[tenant].functions() == office[tenant].aliases() == []
        with pytest.raises(AnalysisException, match="UNRESOLVED_ROUTINE"):
            office[tenant].spark.sql(QUERY).head()
    assert office.audited(msg="set_alias", tenant="ada", name="tags", alias="live", from_version=0, version=1)


def test_an_alias_is_opened_by_those_whom_its_version_is_shared_with(office, live):
    bob = office["bob"]
    live.share("bob")
    shared = bob.model("ada/tags@live")
    with pytest.raises(sl.NotAllowedError, match="only read it"):
        shared.set_alias("mine")
    newer = upload(office["ada"], "tags")
    with pytest.raises(sl.PlanError, match=r"tags:1 is shared with 'bob', and tags:2 is not.*force=True"):
        newer.set_alias("live")
    newer.set_alias("live", force=True)
    with pytest.raises(sl.NotFoundError, match="no alias 'live'"):
        bob.model("ada/tags@live")
    newer.share("*")
    with pytest.raises(sl.PlanError, match="tags:2 is shared with every tenant, and tags:1 is not"):
        office["ada"].rollback("tags@live")
    newer.unshare("*")
    office["ada"].rollback("tags@live")
    assert bob.model("ada/tags@live").version == 1
    live.unshare("bob")


def test_a_hub_id_names_the_model_of_a_job_or_a_function(office):
    rows = [{"id": number, "text": row["text"]} for number, row in enumerate(topic_rows(3))]
    loom, to = office["visitor"], office.folder / "visitor" / "out"
    expected = [each["label"] for each in loom.pretrained(OPEN).predict(rows)]
    scored = loom.score(OPEN, rows, to=to, key="id").wait(timeout=300, progress=False)
    assert [row.prediction.label for row in scored.orderBy("id").collect()] == expected
    loom.create_function("from_python", OPEN)
    command = ["functions", "create", "--remote", office.url("visitor")]
    assert main([*command, "from_shell", OPEN]) == 0
    assert main([*command, "vector", OPEN, "--task", "embedding"]) == 0
    query = "SELECT from_python(:text).label, from_shell(:text).label, typeof(vector(:text))"
    found = loom.spark.sql(query, {"text": rows[0]["text"]}).head()
    assert tuple(found) == (expected[0], expected[0], "array<float>")
    assert loom.functions()[0]["model"].startswith(OPEN)


def test_a_tenant_scores_into_its_own_roots_and_sees_its_own_usage(office, live):
    rows = [{"id": number, **row} for number, row in enumerate(topic_rows(5))]
    model, own = upload(office["rooted"], "tags"), office.folder / "rooted" / "scored"
    for loom, name, to in ((office["ada"], live, own), (office["rooted"], model, tagger().parent / "scored")):
        with pytest.raises(sl.NotAllowedError, match="not under a root"):
            loom.score(name, rows, to=to, key="id")
    job = office["rooted"].score(model, rows, to=own, key="id")
    assert job.wait(timeout=300, progress=False).count() == 5
    assert [(each["tenant"], each["rows"]) for each in office["rooted"].usage()] == [("rooted", 5)]
    assert job.id not in str(office["ada"].usage()) and job.id in str(office["boss"].usage(all_tenants=True))
    with pytest.raises(sl.NotAllowedError):
        office["ada"].usage(all_tenants=True)


def test_the_refusal_of_foreach_batch_names_ways_that_work(office, tmp_path):
    spark, live = office["coder"].spark, upload(office["coder"], "live")
    spark.createDataFrame([("cat",)], "text string").write.json(str(tmp_path / "in"))
    scored = live.transform(spark.readStream.schema("text string").json(str(tmp_path / "in")))
    with pytest.raises(PySparkException, match=r"Use writeStream\.foreach"):
        scored.writeStream.foreachBatch(lambda batch, number: None).start()
    seen, checkpoint = tmp_path / "seen", {"checkpointLocation": str(tmp_path / "progress")}
    for writer in (
        scored.writeStream.foreach(lambda row: seen.write_text(row.prediction.words[0])),
        scored.writeStream.format("parquet").options(path=str(tmp_path / "out"), **checkpoint),
    ):
        assert writer.trigger(availableNow=True).start().awaitTermination(200)
    assert seen.read_text() == spark.read.parquet(str(tmp_path / "out")).head().prediction.words[0] == "cat"
