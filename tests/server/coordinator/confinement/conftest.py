from contextlib import ExitStack, closing
from functools import cache

import pytest

from tests.server.coordinator.confinement.building import Building, building_on
from tests.server.coordinator.confinement.scene import Scene
from tests.server.coordinator.confinement.trial import Trial


@pytest.fixture(scope="package")
def plugin(tmp_path_factory):
    with building_on(tmp_path_factory.mktemp("plugin"), gateway=False) as building:
        yield building


@pytest.fixture(scope="package")
def gateway(tmp_path_factory):
    with building_on(tmp_path_factory.mktemp("gateway"), gateway=True) as building:
        yield building


@pytest.fixture(params=["plugin", "gateway"])
def building(request) -> Building:
    """Each of the two in turn. `-k plugin` or `-k gateway` starts only one."""
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="module")
def scene_in():
    """A scene ends with its module, since its links and tables would be in other tests' way."""
    with ExitStack() as scenes:
        yield cache(lambda building: scenes.enter_context(closing(Scene(building))))


@pytest.fixture
def trial(building, scene_in) -> Trial:
    return Trial(scene_in(building))
