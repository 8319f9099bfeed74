"""These tests run on the simulator and on real GPUs. They import neither Spark nor the client."""

import gc
import os
import sys
import tempfile

import pytest
import torch

# The server comes before transformers, as on an executor.
from sparkloom_server.executor.allocator import freeze_new_imports
from tests.devices.simulator import is_simulated

_own_folder = tempfile.TemporaryDirectory()
_lookups = []


def pytest_configure(config):
    # Threads would spend their time waiting for each other on such tiny models.
    torch.set_num_threads(1)
    gc.set_threshold(50_000)
    config.addinivalue_line("markers", "gpu(count=1): needs that many GPUs, real or simulated")
    config.addinivalue_line("markers", "simulated: only the simulator can run it")
    config.addinivalue_line("markers", "real: only real GPUs can run it")


def pytest_runtest_setup(item):
    for mark in item.iter_markers("gpu"):
        if torch.cuda.device_count() < (count := next(iter(mark.args), 1)):
            pytest.skip(f"needs {count} GPU(s)")
    if item.get_closest_marker("simulated") and not is_simulated():
        pytest.skip("needs the simulator")
    if item.get_closest_marker("real") and is_simulated():
        pytest.skip("needs real GPUs")
    # Or each full collection, which the server's code asks for, would walk all that the tests have imported.
    freeze_new_imports()


def pytest_runtest_logfinish():
    """After a device-side assert every later test would fail too, so pytest-xdist gets a new process."""
    try:
        if "PYTEST_XDIST_WORKER" in os.environ and torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError:
        os._exit(1)


@pytest.fixture(autouse=True)
def _alone_on_the_host(monkeypatch):
    """Or a test would wait for the other tests' memory, and take that of a server beside it."""
    monkeypatch.setenv("TMPDIR", _own_folder.name)
    monkeypatch.setattr(tempfile, "tempdir", _own_folder.name)


@pytest.fixture(autouse=True)
def offline():
    """Looking up another host fails, and fails the test even if a library goes on without it."""
    _lookups.append(asked := [])
    yield
    _lookups.pop()
    assert not asked


@sys.addaudithook
def _refuse_other_hosts(event, arguments):
    if _lookups and event == "socket.getaddrinfo" and arguments[0] not in ("127.0.0.1", "localhost"):
        _lookups[-1].append(arguments[0])
        raise RuntimeError(f"A device test asked for {arguments[0]}.")
