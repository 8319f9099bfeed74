import pytest

from tests.server.coordinator.confinement.building import Building, building_on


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
