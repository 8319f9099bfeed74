import gc
import os
import sys
from collections import defaultdict

import pytest
import torch

import sparkloom as sl
from sparkloom.transport.spark import SparkSession
from sparkloom_server.executor.allocator import freeze_new_imports
from tests.served import serving_model
from tests.servers import TRUSTING, Server, free_port, serving, serving_through_gateway
from tests.topics import tiny_encoder, topic_rows

# Threads that share their cores with servers spend their time waiting for each other.
torch.set_num_threads(1)
os.environ["TOKENIZERS_PARALLELISM"] = "false"
# Tests send nothing off the machine.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# Or each of the many processes that tests start would compile the server anew.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False
# The usual threshold has Python walk its objects again and again while libraries are imported.
gc.set_threshold(50_000)

# The groups of tests that take longest, from the longest down.
_LONG_GROUPS = ["shared", "faults", "gateway", "tenancy", "ui", "confined-by-plugin", "confined-by-gateway"]


def pytest_addoption(parser):
    parser.addoption(
        "--gateway", action="store_true", help="the shared server is a gateway before stock Spark"
    )
    parser.addoption("--without-spark", action="store_true", help="skips each test that needs a Spark server")


def pytest_configure(config):
    if config.getoption("--without-spark"):
        # Where a server would start, since many tests find out only as they run that they need one.
        Server._run = lambda *_, **__: pytest.skip("needs a Spark server")
    if config.getoption("dist", None) == "loadgroup":
        # pytest-xdist would start with the groups that have the most tests, which are often quick.
        config.option.loadscopereorder = False


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Under `-n`, the tests that share a server stay in one process, so that it starts once."""
    groups = defaultdict(list)
    for item in items:
        groups[group := _group_of(item)].append(item)
        item.add_marker(pytest.mark.xdist_group(group))
    if config.getoption("loadgroup", False):
        ordered = sorted(groups, key=lambda group: _turn(group, groups[group]))
        items[:] = [item for group in ordered for item in groups[group]]


def _turn(group, items):
    """Long groups go first, so that at the end neither process waits long for the other."""
    if group in _LONG_GROUPS:
        return _LONG_GROUPS.index(group), False, 0
    own_server = not {"serving", "Server"}.isdisjoint(vars(items[0].module))
    is_slow = own_server or any(item.get_closest_marker("slow") for item in items)
    return len(_LONG_GROUPS), not is_slow, -len(items)


def _group_of(item):
    folder = item.path.parent.name
    # These have servers and stores of their own.
    if folder == "faults" and item.path.stem in ("test_scoring", "test_search", "test_store"):
        return f"faults-{item.path.stem}"
    if folder in ("faults", "gateway", "tenancy", "ui"):
        return folder
    if "confinement" in item.path.parts:
        building = item.callspec.params.get("building") if hasattr(item, "callspec") else None
        return "confined-by-plugin" if "plugin" in (building, *item.fixturenames) else "confined-by-gateway"
    return item.path.stem if {"server", "second", "cli"}.isdisjoint(item.fixturenames) else "shared"


def pytest_runtest_setup():
    # Or each full collection, which the server's code asks for, would walk all that the tests have imported.
    freeze_new_imports()


@pytest.fixture(scope="session")
def model_server():
    with serving_model() as running:
        yield running


@pytest.fixture
def served(model_server):
    """What is behind the shared server's endpoints `big` and `vectors`, with no calls yet."""
    model_server.reset()
    return model_server


@pytest.fixture(scope="session")
def server(request, tmp_path_factory, model_server):
    """The one that tests share: two slots, with user code and local folders allowed."""
    settings = {
        "big.model": "llama",
        "big.maxConcurrent": 8,
        "vectors.model": "e5",
        "vectors.kind": "embedding",
    }
    settings |= {"big.url": model_server.url, "vectors.url": model_server.url}
    conf = TRUSTING | {f"spark.sparkloom.endpoint.{name}": value for name, value in settings.items()}
    conf["spark.sparkloom.metricsPort"] = metrics_port = free_port()
    folder, through_gateway = tmp_path_factory.mktemp("server"), request.config.getoption("--gateway")
    with (
        serving_through_gateway(folder, own_conf=conf)
        if through_gateway
        else serving(folder, conf=conf) as running
    ):
        running.metrics_port = metrics_port
        yield running


@pytest.fixture(scope="session")
def loom(server):
    """One session for all, since each new one starts Python workers that import torch again."""
    with sl.connect(server.url) as connection:
        yield connection


@pytest.fixture(autouse=True)
def _active_session(request):
    """`udf` and pyspark.ml work in the first session that a process has opened.

    One from an earlier test may be another server's, or lost in a restart, so no test inherits one.
    """
    session = request.getfixturevalue("loom")._link.session if "loom" in request.fixturenames else None
    SparkSession._default_session = SparkSession._active_session.session = session
    yield
    SparkSession._default_session = SparkSession._active_session.session = None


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
