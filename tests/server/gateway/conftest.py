import json
import os
import secrets
from functools import cache
from pathlib import Path

import pytest

import sparkloom as sl
from sparkloom_server.store.store import Store
from sparkloom_server.tokens import Tokens
from tests.faults.recipe import Outcome, cancel_all, train
from tests.server.gateway import daemon
from tests.servers import TRUSTING, Gateway, StockServer, running


@pytest.fixture(scope="package")
def upstream_token():
    return secrets.token_hex(16)


@pytest.fixture(scope="package")
def upstream(tmp_path_factory, upstream_token):
    """Tests may kill it, if they start it again."""
    conf = {
        "spark.connect.authenticate.token": upstream_token,
        "spark.connect.progress.reportInterval": "200ms",
        # Streams end this often, so that every slow query is reattached.
        "spark.connect.execute.reattachable.senderMaxStreamDuration": "3s",
        # As managed services set it, well above the two slots.
        "spark.default.parallelism": "4",
        "spark.python.daemon.module": daemon.__name__,
    }
    folder = tmp_path_factory.mktemp("upstream")
    (folder / "changes.json").write_text("{}")
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(Path(__file__).parents[3])]))
    env = {"PYTHONPATH": path, daemon.CHANGES: str(folder / "changes.json")}
    with running(StockServer(folder, conf=conf, env=env)) as stock:
        yield stock


@pytest.fixture
def change_executors(upstream):
    """For the sessions that have not yet run Python, such as a new tenant's."""
    file = upstream.folder / "changes.json"
    yield lambda **changes: file.write_text(json.dumps(changes))
    file.write_text("{}")


@pytest.fixture(scope="package")
def gateway(upstream, upstream_token):
    settings = {"authentication": "tokens", "checkpointSeconds": 2, "maxRetries": 2}
    conf = TRUSTING | {f"spark.sparkloom.{name}": value for name, value in settings.items()}
    with running(Gateway(upstream.folder, f"{upstream.url}/;token={upstream_token}", conf=conf)) as front:
        yield front


@pytest.fixture(scope="package")
def url_of(gateway):
    return cache(lambda tenant: f"{gateway.url}/;token={Tokens(Store(str(gateway.store))).create(tenant)[0]}")


@pytest.fixture(scope="package")
def lasting_connection(url_of):
    with sl.connect(url_of("ada")) as connection:
        yield connection


@pytest.fixture(scope="package")
def undisturbed(lasting_connection):
    return Outcome(train(lasting_connection))


@pytest.fixture
def ada(lasting_connection):
    yield lasting_connection
    cancel_all(lasting_connection)
