"""What being on call needs, and the line in the audit log that each such act leaves."""

import json
import uuid

import pytest

import sparkloom as sl
from sparkloom.cli import main
from sparkloom.data.tables import table_message
from sparkloom.plans import train_message
from tests.server.coordinator.tenancy.office import upload
from tests.topics import tiny_encoder, topic_rows


@pytest.fixture(scope="module")
def kim(office):
    return office.member("boss", "kim")


@pytest.fixture
def cli(office, capsys):
    def run(*arguments):
        assert main([*arguments, "--remote", office.url("boss")]) == 0, capsys.readouterr().err
        return capsys.readouterr().out

    return run


def test_an_admin_reads_any_log_by_a_prefix(office, kim, gated_job, cli):
    job = kim.job(gated_job.id[:8])
    assert job.logs() == "\n".join(job.logs(follow=True)) == gated_job.logs() != ""
    for act in ("job", "log"):
        [line] = office.audited(msg=act, tenant="boss", person="kim")
        assert (line["owner"], line["job"], line["outcome"]) == ("ada", gated_job.id, "ok")
    assert cli("jobs", "logs", gated_job.id[:8]).strip() == gated_job.logs()
    assert office.audited(msg="log", person="boss", job=gated_job.id)
    assert not office.audited(msg="log", tenant="ada")

    assert office["ada"].job(gated_job.id[:8]).id == gated_job.id
    for loom, prefix in ((office["bob"], gated_job.id[:8]), (kim, "")):
        with pytest.raises(sl.NotFoundError, match="no job"):
            loom.job(prefix)


def test_a_prefix_of_two_tenants_jobs_names_neither(office, kim, idle_after):
    start, options = uuid.uuid4().hex[:20], {"task": sl.TextClassification(), "max_steps": 10**7}
    for tenant, end in (("ada", "a"), ("bob", "b")):
        loom, plan = office[tenant], train_message(tiny_encoder().as_uri(), options | {"workers": 1})
        plan.data.CopyFrom(table_message(loom.spark, topic_rows(6), set()))
        loom._link.command(start + end * 12, train=plan)
    with pytest.raises(sl.PlanError, match="2 jobs start with"):
        kim.job(start)
    assert kim.job(f"{start}a").owner == office["ada"].job(start).owner == "ada"


def test_an_admin_lists_and_rolls_back_any_alias(office, kim, cli):
    owner = office.member("night@corp", "ann")
    for _ in range(3):
        upload(owner, "paged").set_alias("live")
    owner.create_function("paged", "paged@live", details=True)
    query, name = "SELECT paged('cat').model", "night@corp/paged@live"
    assert owner.spark.sql(query).head()[0] == "paged:3"
    assert {each["name"]: each["version"] for each in kim.aliases(all_tenants=True)}[name] == 3
    assert kim.rollback(name).version == 2
    assert owner.spark.sql(query).head()[0] == "paged:2"
    assert office.audited(msg="aliases", person="kim", owner="*")
    assert office.audited(msg="rollback", person="kim", owner="night@corp", from_version=3, version=2)

    assert name in cli("aliases", "--all-tenants")
    assert "paged:1" in cli("aliases", "rollback", name)
    history = json.loads(cli("aliases", "history", name, "--json"))
    authors = [(each["tenant"], each["person"]) for each in history]
    assert authors == [("night@corp", "ann")] * 3 + [("boss", "kim"), ("boss", "boss")]

    for refused in (
        lambda: office["bob"].rollback(name),
        lambda: office["bob"].aliases(all_tenants=True),
        lambda: kim.drop_alias(name),
        lambda: kim.model(name).set_alias("other"),
    ):
        with pytest.raises(sl.NotAllowedError):
            refused()


def test_an_admins_use_of_a_model_that_is_not_shared_is_audited(office, kim):
    model = upload(office["ada"], "inspected")
    assert len(kim.model("ada/inspected").predict(["cat"])) == 1
    assert len(office.audited(msg="call", person="kim", owner="ada", model=model.id)) == 1
