"""Filters, pages, lineage and stored bytes, for an owner, a stranger and an admin."""

from types import SimpleNamespace

import pytest

import sparkloom as sl
from sparkloom.transport import listings
from sparkloom_server.store.layout import owner_folder
from tests.server.coordinator.tenancy.fake_hub import OPEN
from tests.server.coordinator.tenancy.office import endless, train, upload
from tests.servers import contents_of, until
from tests.topics import tiny_classifier, topic_rows

PAGE = {"page": {"size": 2}}


@pytest.fixture(scope="module")
def lenas(office):
    """`line:2` is an adapter on `line:1`, which began as a hub model. Only `line:2` is shared, with bob."""
    lena = office.member("lena", "Noor")
    first = train(lena, OPEN, name="line", validation=0.25)
    second = train(lena, first.wait(timeout=300, progress=False), name="line", lora=sl.LoRA(r=2))
    second.wait(timeout=300, progress=False).share("bob")
    failed = train(office["lena"], name="Diverging", optimizer=sl.SGD(lr=1e30), max_grad_norm=0)
    with pytest.raises(sl.TrainingError):
        failed.wait(timeout=300, progress=False)
    lena.model("line:1").set_alias("old")
    lena.model("line:2").set_alias("live")
    upload(lena, "tags").set_alias("live")
    return SimpleNamespace(first=first.id, second=second.id, failed=failed.id)


def ids(jobs):
    return [job.id for job in jobs]


def titles(models):
    return [f"{model.name}:{model.version}" for model in models]


def on_disk(office, tenant):
    """The tenant's bytes, apart from records, logs and histories."""
    folder = office.server.store / owner_folder(tenant)
    kinds = ("files", "snapshots", "work", "uploads", "results")
    return sum(len(content) for kind in kinds for content in contents_of(folder / kind).values())


def sizes(parts):
    return {(part["kind"], part["name"]): part["size_bytes"] for part in parts}


def test_jobs_pass_every_filter(office, lenas):
    lena, (first, second, failed) = office["lena"], vars(lenas).values()
    for filters, wanted in [
        ({}, [failed, second, first]),
        ({"status": "FAILED"}, [failed]),
        ({"status": ["succeeded", "Cancelled"], "limit": 1}, [second]),
        ({"kind": "train", "search": "dIVERG"}, [failed]),
        ({"search": "noor"}, [second, first]),
        ({"search": OPEN}, [first]),
        ({"search": first[:10].upper()}, [first]),
        ({"search": first[5:20]}, []),
        ({"kind": "score"}, []),
        ({"limit": 0}, []),
    ]:
        assert ids(lena.jobs(**filters)) == wanted, filters
    listed = lena._link.query(jobs={"status": ["failed"], "page": {"size": 0}}).jobs
    assert (len(listed.jobs), listed.page.total) == (0, 1)
    assert dict(listed.statuses) == {"failed": 1, "succeeded": 2}


def test_a_list_of_several_pages_is_whole(office, lenas, monkeypatch):
    monkeypatch.setattr(listings, "MAX_PAGE", 1)
    lena = office["lena"]
    assert ids(lena.jobs()) == [lenas.failed, lenas.second, lenas.first]
    assert titles(lena.models()) == ["line:1", "line:2", "tags:1"]
    assert titles(lena.models(latest=True)) == ["line:2", "tags:1"]
    assert titles(limited := lena.models(newest_first=True, limit=2)) == ["line:2", "line:1"]
    assert "Models: 2 of 3" in limited._repr_html_()
    token = lena._link.query(models=PAGE).models.page.next
    with pytest.raises(sl.PlanError, match="page token"):
        lena._link.query(jobs={"page": {"size": 2, "token": token[:-6]}})


def test_only_an_admin_finds_anothers_jobs(office, lenas):
    boss, bob = office["boss"], office["bob"]
    assert ids(boss.jobs(owner="lena", status="succeeded")) == [lenas.second, lenas.first]
    assert ids(boss.jobs(all_tenants=True, search=lenas.failed)) == [lenas.failed]
    assert boss.jobs(search=lenas.failed) == bob.jobs(search=lenas.failed) == []
    with pytest.raises(sl.NotAllowedError):
        bob.jobs(owner="lena")
    listed = bob._link.query(jobs={"owner": "lena"}).jobs
    assert (listed.page.total, dict(listed.statuses)) == (0, {})


def test_a_job_tells_why_it_failed(office, lenas):
    failed, succeeded = map(office["lena"].job, (lenas.failed, lenas.first))
    assert "NaN" in failed.failure and succeeded.failure is None
    info = succeeded.info()
    assert (succeeded.kind, info["slots"]) == ("train", 1)
    assert 0 < succeeded.duration.total_seconds() < info["finished_at"] - info["created_at"]


def test_models_pass_every_filter_and_a_stranger_counts_only_what_is_shared(office, lenas):
    lena, bob, boss = office["lena"], office["bob"], office["boss"]
    assert titles(lena.models(name="line")) == titles(boss.models(name="lena/line")) == ["line:1", "line:2"]
    assert titles(lena.models(search="TOKEN-class")) == titles(lena.models(search="Tag")) == ["tags:1"]
    assert titles(lena.models(search=OPEN)) == ["line:1"]
    assert titles(bob.models(name="lena/line")) == ["line:2"]
    assert (
        bob.models(name="line")
        == bob.models(name="lena/tags")
        == office["eve"].models(name="lena/line")
        == []
    )

    wanted = {"all_tenants": True, "owner": "lena", "latest": True, **PAGE}
    own, shared = (each._link.query(models=wanted).models for each in (lena, bob))
    assert [(each.versions, dict(each.aliases)) for each in own.families] == [
        (2, {"old": 1, "live": 2}),
        (1, {"live": 1}),
    ]
    assert [(each.versions, dict(each.aliases)) for each in shared.families] == [(1, {"live": 2})]
    assert shared.page.total == 1 and not shared.models[0].shared_with
    # The adapter's files include all of its base's.
    assert own.families[0].size_bytes < sum(each._info.size_bytes for each in lena.models(name="line"))

    listed = boss._link.query(aliases={"all_tenants": True, "owner": "lena", "name": "line"}).aliases.aliases
    assert [(each.owner, each.alias) for each in listed] == [("lena", "live"), ("lena", "old")]
    assert not bob._link.query(aliases={"owner": "lena"}).aliases.aliases


def test_functions_are_searched_and_paged(office, lenas):
    lena = office["lena"]
    for name, model in {"route": "line@live", "baseline": "line:1", "tag": "tags@live"}.items():
        lena.create_function(name, model)

    def listed(loom, **wanted):
        found = loom._link.query(functions=wanted).functions
        return [each.name for each in found.functions], found.page

    names, page = listed(lena, **PAGE)
    assert (names, page.total) == (["baseline", "route"], 3)
    assert listed(lena, page={"size": 2, "token": page.next})[0] == ["tag"]
    assert [listed(lena, search=text)[0] for text in ("@LIVE", "Base")] == [["route", "tag"], ["baseline"]]
    assert listed(office["bob"], search="baseline")[1].total == 0


def test_a_parent_is_named_only_to_those_who_may_read_it(office, lenas):
    lena, bob, boss = office["lena"], office["bob"], office["boss"]
    first, second = lena.models(name="line")
    assert (first.parent, second.parent.id, boss.model("lena/line").parent.id) == (None, first.id, first.id)
    assert lena.job(lenas.second).wait(progress=False).parent.id == first.id
    assert bob.model("lena/line").parent is None

    def children(loom, model):
        wanted = {"all_tenants": True, "parent": model._reference}
        return titles(loom._link.query(models=wanted).models.models)

    assert children(lena, first) == ["line:2"]
    with pytest.raises(sl.NotFoundError):
        children(bob, first)
    borrowed = train(bob, bob.model("lena/line"), name="offshoot").wait(timeout=300, progress=False)
    assert (borrowed.parent.owner, borrowed.parent.id) == ("lena", second.id)
    assert children(bob, second) == children(boss, second) == ["offshoot:1"] and not children(lena, second)
    second.unshare("bob")
    try:
        assert bob.model("offshoot").parent is None
    finally:
        second.share("bob")


def test_the_parts_add_up_to_the_usage_and_to_the_disk(office, lenas, tmp_path):
    lena = office["lena"]
    lena.model("line:2").download(tmp_path / "merged", progress=False)
    lena.model("line:1").evaluate(topic_rows(6))
    lena.pretrained(OPEN)
    lena.pretrained(tiny_classifier().as_uri())
    lena._link.command(upload_chunk={"upload_id": "1" * 32, "data": b"half of a file"})
    upload(lena, "gone").delete()
    stored = lena.storage()
    parts, uncounted = sizes(stored["parts"]), sizes(stored["uncounted"])
    hub_copy = sum(file.stat().st_size for file in tiny_classifier().iterdir())
    assert (
        parts["hub copy", f"{OPEN}@{'c' * 40}"]
        == parts["imported model", tiny_classifier().as_uri()]
        == hub_copy
    )
    assert parts["unfinished uploads", None] == len(b"half of a file")
    assert len(parts) == 9 and list(uncounted) == [("deleted models", None)]
    assert sum(parts.values()) == stored["stored_bytes"] == lena.usage()[0]["stored_bytes"]
    assert stored["stored_bytes"] + sum(uncounted.values()) == on_disk(office, "lena")

    # The first job still needs it.
    lena.delete_pretrained(OPEN)
    assert lena.storage() == stored
    with pytest.raises(sl.PlanError, match="Only jobs or stored versions use"):
        lena.delete_pretrained(OPEN)


def test_a_tenant_at_its_quota_can_give_up_a_hub_copy(office):
    small = office["small"]
    for model in small.models():
        model.delete()
    small.pretrained(OPEN)
    before = small.storage()
    with pytest.raises(sl.NotAllowedError, match="maxStoredGb"):
        upload(small, "no-room")
    with pytest.raises(sl.NotFoundError, match=f"Did you mean '{OPEN}'"):
        small.delete_pretrained("corp/opn")
    small.delete_pretrained(OPEN)
    after = small.storage()
    assert [part["kind"] for part in before["parts"]] == ["hub copy"] and before["quota_bytes"]
    assert after["stored_bytes"] == 0 and before["parts"][0] in after["uncounted"]
    upload(small, "room").delete()


def test_only_time_on_slots_counts_as_running(office, idle_after):
    few = office["few"]
    running, second, third = (endless(few) for _ in range(3))
    assert running.info()["activity"] != "copying the data"
    queue = few._link.query(jobs={"queue": True}).jobs.jobs
    assert [(job.id, job.queue_position) for job in queue] == [(second.id, 1), (third.id, 2)]
    assert ids(few.jobs(status="queued")) == [third.id, second.id]
    assert second.duration is None and running.duration < running.duration

    until(lambda: running.info()["step"])
    for job in (third, second, running):
        job.cancel()
        until(lambda job=job: job.status == "cancelled")
    so_far = running.duration
    assert second.duration is None and so_far == running.duration
    assert running.resume().duration > so_far
