import pytest

from tests.server.coordinator.tenancy.fake_hub import fake_hub
from tests.server.coordinator.tenancy.office import HUB_TOKEN, OPERATORS_HUB_TOKEN, Office, train
from tests.servers import until
from tests.topics import tiny_classifier, tiny_encoder


@pytest.fixture(scope="package")
def office(tmp_path_factory):
    with fake_hub(tiny_encoder(), {HUB_TOKEN, OPERATORS_HUB_TOKEN}, open_folder=tiny_classifier()) as hub:
        office = Office(tmp_path_factory.mktemp("office"), *hub)
        office.server.start()
        try:
            with office.resources:
                yield office
        finally:
            office.server.stop()


@pytest.fixture(scope="package")
def gated_job(office):
    """A finished job of ada's on the gated model. Tests must change neither it nor its model."""
    job = train(office["ada"], "corp/gated", name="topics", token=HUB_TOKEN)
    job.wait(timeout=300, progress=False)
    return job


@pytest.fixture
def idle_after(office):
    yield
    unfinished = [job for job in office["boss"].jobs(all_tenants=True) if "finished_at" not in job.info()]
    for job in unfinished:
        job.cancel()
    until(lambda: all(job.status not in ("queued", "running") for job in unfinished))
