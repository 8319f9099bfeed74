"""What a tenant measures stays with that tenant, and takes bounded room."""

import pytest

import sparkloom as sl
from sparkloom_protos.v1.comparisons_pb2 import Result
from sparkloom_protos.v1.tasks_pb2 import Task
from sparkloom_server.coordinator.tenancy.namespace import Namespace
from sparkloom_server.coordinator.tenancy.records import ModelRecord
from sparkloom_server.coordinator.tenancy.results import keep_result, kept_results
from sparkloom_server.store.layout import owner_folder
from sparkloom_server.store.store import Store
from sparkloom_server.tasks.model_spec import ModelSpec
from tests.routers import router, tickets
from tests.server.coordinator.tenancy.office import train
from tests.topics import topic_rows


def test_nothing_of_the_data_passes_through_a_shared_model_and_a_reader_keeps_nothing(office):
    ada, bob = office["ada"], office["bob"]
    adas = train(ada, name="lent-router").wait(timeout=300, progress=False)
    adas.share("bob")
    own = adas.evaluate(tickets(9), by="region")
    bobs, lent = bob.upload(router(), name="own-router", progress=False), bob.model("ada/lent-router")
    comparison = bob.compare([lent, bobs], [*topic_rows(24), *tickets(24)])
    assert (comparison.models, comparison.model_counts) == (["ada/lent-router:1", "own-router:1"], [{}, {}])
    assert [each.fingerprint for each in bobs.results()] == [comparison.fingerprint]
    with pytest.raises(sl.NotAllowedError, match="not shared"):
        lent.results()
    reader = office.member("ada", "rita", "reader")
    assert reader.compare(["lent-router", "lent-router"], tickets(24)).person == "rita"
    assert [each.fingerprint for each in reader.model("lent-router").results()] == [own.fingerprint]


def test_over_the_quota_a_result_is_given_and_not_kept(office):
    model = office["thrifty"].upload(router(), name="over-quota", progress=False)
    filler = office.server.store / owner_folder("thrifty") / "results/filler.json"
    filler.parent.mkdir(exist_ok=True)
    filler.write_bytes(bytes(1_000_000))
    try:
        with pytest.warns(sl.EvaluationWarning, match="not kept.*maxStoredGb"):
            assert model.evaluate(tickets(9))["accuracy"] == 1
        assert model.results() == []
    finally:
        filler.unlink()
        model.delete()


def test_only_the_latest_twenty_are_kept_and_they_count_as_stored(tmp_path):
    namespace = Namespace(Store(str(tmp_path)), "ada")
    namespace.publish(ModelRecord("id", "router", 0, ModelSpec(Task(), {}), "", 0))
    for number in range(25):
        keep_result(namespace, "id", Result(evaluation={"origin": {"fingerprint": str(number)}}))
    kept = [int(each.evaluation.origin.fingerprint) for each in kept_results(namespace, "id").results]
    assert kept == list(range(24, 4, -1))
    assert namespace.stored_bytes() == (tmp_path / "ada/results/id.json").stat().st_size
    for number in range(3):
        keep_result(namespace, "id", Result(evaluation={"origin": {"by": str(number) * 400_000}}))
    assert len(kept_results(namespace, "id").results) == 2
