import pytest

import sparkloom as sl
from tests.servers import serving
from tests.topics import tiny_encoder, topic_rows


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """The one that tests share: two slots, with user code and local folders allowed."""
    with serving(tmp_path_factory.mktemp("server")) as running:
        yield running


@pytest.fixture(scope="session")
def loom(server):
    """One session for all, since each new one starts Python workers that import torch again."""
    with sl.connect(server.url) as connection:
        yield connection


@pytest.fixture(scope="session")
def topics_job(loom):
    """A finished job on `topic_rows`. Tests may read it and its model, and must change neither."""
    job = loom.train(
        tiny_encoder().as_uri(),
        topic_rows(240),
        task=sl.TextClassification(),
        name="topics",
        epochs=4,
        batch_size=8,
        workers=2,
        validation=0.1,
        optimizer=sl.AdamW(lr=5e-3),
        strategy=sl.FedAvg(sync_every=7),
    )
    job.wait(timeout=300, progress=False)
    return job


@pytest.fixture(scope="session")
def topics(topics_job):
    return topics_job.wait(progress=False)
