import pytest

import sparkloom as sl
from sparkloom_server.store.layout import owner_folder
from tests.server.coordinator.tenancy.office import HUB_TOKEN, endless, train, upload
from tests.servers import until
from tests.topics import tiny_encoder


def test_a_shared_model_can_be_used_and_not_changed(office, tmp_path):
    ada, bob = office["ada"], office["bob"]
    first, second = upload(ada, "tagger"), upload(ada, "tagger")
    first.share("bob")
    assert first.shared_with == ["bob"]

    borrowed = bob.model("ada/tagger")
    assert (borrowed.owner, borrowed.version, borrowed.shared_with) == ("ada", 1, [])
    assert borrowed.id in [model.id for model in bob.models(all_tenants=True)]
    assert borrowed.id not in [model.id for model in bob.models()]
    [tagged] = borrowed.predict(["ada likes paris"])
    assert len(tagged["tags"]) == 3
    assert (borrowed.download(tmp_path / "model", progress=False) / "model.safetensors").exists()
    for change in (borrowed.delete, lambda: borrowed.share("eve"), lambda: borrowed.unshare("bob")):
        with pytest.raises(sl.NotAllowedError, match="only read"):
            change()
    with pytest.raises(sl.NotFoundError, match=r"it has 1\."):
        bob.model("ada/tagger:2")
    with pytest.raises(sl.NotFoundError):
        office["eve"].model("ada/tagger")

    first.unshare("bob")
    with pytest.raises(sl.NotFoundError):
        borrowed.predict(["ada likes paris"])
    second.share("*")
    everyones = office["eve"].model("ada/tagger")
    second.delete()
    with pytest.raises(sl.NotFoundError):
        everyones.download(tmp_path / "gone")
    assert (
        office.audited(msg="share_model", tenant="ada", name="tagger:1", withdraw=False)[0]["with"] == "bob"
    )
    assert office.audited(msg="delete_model", tenant="ada", name="tagger:2", outcome="ok")
    assert office.audited(msg="delete_model", tenant="bob", model=first.id, outcome="NotAllowedError")


def test_a_queued_job_scores_nothing_once_its_model_is_withdrawn(office, idle_after):
    few, output = office["few"], tiny_encoder().parent / "withdrawn"
    (model := upload(office["ada"], "withdrawn")).share("few")
    ahead = endless(few)
    job = few.score("ada/withdrawn", [{"id": 1, "text": "ada likes paris"}], to=output, key="id")
    assert job.status == "queued"
    model.unshare("few")
    ahead.cancel()
    with pytest.raises(sl.NotFoundError, match="'ada' does not share withdrawn:1 with you"):
        job.wait(timeout=300, progress=False)
    assert not list(output.rglob("*.parquet"))


def test_what_is_trained_from_a_shared_model_needs_nothing_of_its_owners(office, gated_job):
    original = gated_job.wait(progress=False)
    original.share("bob")
    job = train(office["bob"], office["bob"].model("ada/topics:1"))
    original.unshare("bob")
    model = job.wait(timeout=300, progress=False)
    assert (model.owner, model.base_model) == ("bob", "ada/topics:1")
    for kind in ("jobs", "history", "models"):
        record = office.server.store / owner_folder("bob") / kind / f"{job.id}.json"
        assert owner_folder("ada") not in record.read_text()


def test_a_gated_model_stays_with_whoever_has_its_token(office, gated_job):
    """The driver is logged in to the hub too, and that must not open it either."""
    for tenant in ("bob", "boss"):
        with pytest.raises(sl.NotFoundError, match="gated"):
            office[tenant].pretrained("corp/gated", task=sl.Embedding())
    adas = office["ada"].pretrained("corp/gated", task=sl.Embedding(), token=HUB_TOKEN)
    with pytest.raises(sl.PlanError, match="stored model"):
        adas.share("bob")
    with pytest.raises(sl.NotFoundError):
        office["boss"]._link.command(export_model={"model": {"id": adas.id, "owner": "ada"}})


def test_an_admin_sees_and_cancels_all(office, gated_job, idle_after):
    boss, job = office["boss"], endless(office["ada"])
    assert boss.jobs() == []
    assert {job.id, gated_job.id} <= {each.id for each in boss.jobs(all_tenants=True)}
    assert boss.job(gated_job.id).history() == gated_job.history() != []
    with pytest.raises(sl.NotAllowedError, match="alone may see its data"):
        boss.job(gated_job.id).examples()
    assert boss.model("ada/topics:1").id == gated_job.id
    with pytest.raises(sl.NotAllowedError, match="admin"):
        office["bob"].jobs(all_tenants=True)

    boss.job(job.id).cancel()
    until(lambda: job.status == "cancelled")
    for change in (boss.job(job.id).resume, boss.job(job.id).delete, boss.model("ada/topics:1").delete):
        with pytest.raises(sl.NotAllowedError):
            change()
    assert office.audited(msg="train", tenant="ada", job=job.id, outcome="ok")
    assert office.audited(msg="cancel_job", tenant="boss", owner="ada", job=job.id, outcome="ok")


@pytest.mark.parametrize(
    "name", ["../ada/topics", "ada/../ada/topics", "/topics", "ADA/topics", "ada\n/topics"]
)
def test_no_name_leads_into_another_namespace(office, gated_job, name):
    with pytest.raises(sl.NotFoundError):
        office["bob"].model(name)


def test_no_uri_leads_outside_the_allowed_roots(office):
    root, adas = tiny_encoder().parent, office.server.store / owner_folder("ada")
    (root / "link").symlink_to(adas)
    for uri in (adas.as_uri(), f"{root.as_uri()}/..", f"{root.as_uri()}/%2e%2e", (root / "link").as_uri()):
        with pytest.raises(sl.NotAllowedError, match="allowedRoots"):
            office["bob"].pretrained(uri)
    with pytest.raises(sl.PlanError, match="name must be"):
        upload(office["bob"], "../escape")
