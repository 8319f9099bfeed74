import uuid

import pytest

from tests.server.coordinator.scoring.outputs import Folder, Table


@pytest.fixture
def folder(loom, topics, tmp_path):
    return Folder(loom, topics, tmp_path / "out")


@pytest.fixture
def table(loom, topics):
    yield (made := Table(loom, topics, f"scored_{uuid.uuid4().hex}"))
    loom.spark.sql(f"DROP TABLE IF EXISTS {made.name}")


@pytest.fixture(params=["folder", "table"])
def output(request):
    return request.getfixturevalue(request.param)
