import uuid

import pytest

from tests.server.coordinator.scoring.outputs import Folder, Table


@pytest.fixture
def folder(loom, tmp_path):
    return Folder(loom, "endpoint:big", tmp_path / f"out_{uuid.uuid4().hex}")


@pytest.fixture
def table(loom):
    yield (made := Table(loom, "endpoint:big", f"sorted_{uuid.uuid4().hex}"))
    loom.spark.sql(f"DROP TABLE IF EXISTS {made.name}")
