"""One server with tenants, whose runner keeps one model. Its coordinator, runner and store fail in turn."""

import socket
from contextlib import ExitStack

import pytest

import sparkloom as sl
from sparkloom_server.store.layout import owner_folder
from sparkloom_server.store.store import Store
from sparkloom_server.tokens import Tokens
from tests.server.inference.metering.scraping import counters, matching, predictions, scrape
from tests.servers import TRUSTING, free_port, has_ended, serving, serving_through_gateway, until
from tests.topics import tiny_classifier


@pytest.fixture(scope="module")
def site(request, tmp_path_factory):
    settings = {"authentication": "tokens", "admins": "boss", "metricsPort": (port := free_port())}
    conf = TRUSTING | {f"spark.sparkloom.{name}": value for name, value in settings.items()}
    folder = tmp_path_factory.mktemp("metered")
    options = {"master": "local[1]", "env": {"SPARKLOOM_MODELS_PER_WORKER": "1"}}
    with (
        serving_through_gateway(folder, own_conf=conf, **options)
        if request.config.getoption("--gateway")
        else serving(folder, conf=conf, **options) as site,
        ExitStack() as looms,
    ):
        for tenant in ("ada", "bob", "boss"):
            token, _ = Tokens(Store(str(site.store))).create(tenant)
            setattr(site, tenant, looms.enter_context(sl.connect(f"{site.url}/;token={token}")))
        site.metrics_port = port
        yield site


def upload(site, name):
    return site.ada.upload(tiny_classifier(), name=name, progress=False)


def rows_of(site, **labels):
    return counters(scrape(site.metrics_port), **labels)[0]


def loaded(site):
    models = site.boss._link.query(cluster={}).cluster.loaded
    return [(each.host, each.tenant, each.model, each.device, each.copies) for each in models]


@pytest.fixture(scope="module")
def borrowed(site):
    """Bob has nothing of his own, so no record names him."""
    (model := upload(site, "lent")).share("bob")
    model.predict(["cat"])
    upload(site, "private").predict(["cat", "dog"])
    site.bob.model("ada/lent").predict(["cat", "dog", "ada"])
    until(lambda: rows_of(site, tenant="bob") == 3)


def test_rows_go_to_whoever_runs_the_model_and_nobody_else_sees_them(site, borrowed):
    assert predictions(site.bob.usage()[0]) == {"ada/lent:1": (3, 0, 0)}
    assert predictions(site.ada.usage()[0]) == {"lent:1": (1, 0, 0), "private:1": (2, 0, 0)}
    everyones = {each["tenant"]: list(predictions(each)) for each in site.boss.usage(all_tenants=True)}
    assert everyones == {"ada": ["lent:1", "private:1"], "bob": ["ada/lent:1"], "boss": []}
    with pytest.raises(sl.NotAllowedError, match="Only an admin"):
        site.bob._link.query(cluster={})
    assert site.boss._link.query(cluster={}).cluster.slots == 1


def test_what_is_loaded_follows_a_load_an_eviction_and_a_death(site):
    host = socket.gethostname()
    for name in ("early", "late"):
        upload(site, name).predict(["cat"])
        until(lambda name=name: loaded(site) == [(host, "ada", f"{name}:1", "cpu", 1)], 30)
    [gauge] = matching(scrape(site.metrics_port), "sparkloom_loaded_models")
    assert gauge.labels == {"host": host, "tenant": "ada", "model": "late:1", "device": "cpu"}
    for runner in site.model_processes()[1:]:
        runner.kill()
    until(lambda: not loaded(site), 15)


def test_a_store_that_refuses_receipts_fails_no_prediction_and_loses_no_count(site, borrowed):
    model, receipts = site.boss.model("ada/private"), site.store / owner_folder("boss") / "receipts"
    receipts.parent.mkdir(exist_ok=True)
    receipts.write_text("A file is in the folder's place.")
    assert all(model.predict(["cat", "dog"]))
    # Another tenant's later count shows that the write has been tried.
    upload(site, "meanwhile").predict(["cat"])
    until(lambda: rows_of(site, model="meanwhile:1") == 1)
    assert rows_of(site, tenant="boss") == 0
    with pytest.raises(sl.NotFoundError):
        site.boss.model("absent")
    with pytest.raises(sl.StoreError):
        site.boss.usage()
    assert [each.value for each in matching(scrape(site.metrics_port), "sparkloom_call_faults_total")] == [1]
    receipts.unlink()
    until(lambda: rows_of(site, tenant="boss") == 2)


def test_a_restart_keeps_the_counters_and_no_receipt_stays(site, borrowed, request):
    (model := upload(site, "lasting")).predict(["cat", "dog"])
    until(lambda: rows_of(site, model="lasting:1") == 2)
    if request.config.getoption("--gateway"):
        site.kill()
        site.start()
    else:
        [coordinator] = site.coordinators()
        coordinator.kill()
        until(lambda: has_ended(coordinator))
    assert "bob" in [each["tenant"] for each in site.boss.usage(all_tenants=True)]
    assert (rows_of(site, model="lasting:1"), rows_of(site, tenant="bob")) == (2, 3)
    model.predict(["rome"])
    until(lambda: rows_of(site, model="lasting:1") == 3)
    until(lambda: not list(site.store.glob("owners/*/receipts/*")))
    assert rows_of(site, model="lasting:1") == 3
