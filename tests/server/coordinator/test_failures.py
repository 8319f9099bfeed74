"""What an error tells a tenant of the server."""

import os

import pytest

from sparkloom_protos.errors import StoreError
from sparkloom_server.coordinator import failures, process
from sparkloom_server.store.store import Store


@pytest.mark.parametrize(("authentication", "quoted"), [("tokens", False), ("none", True)])
def test_an_unexpected_errors_words_are_for_the_log(monkeypatch, caplog, authentication, quoted):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr(failures, "quotes_errors", True)
    monkeypatch.setattr(process.logs, "log_to_stderr", lambda: None)
    process.prepare_process({"spark.sparkloom.authentication": authentication})
    assert ("sesame" in str(failures.unexpected(KeyError("sesame")))) == quoted
    assert "sesame" in caplog.text


def test_a_stores_options_are_in_no_error(tmp_path):
    (tmp_path / "file").touch()
    for uri in (f"{tmp_path.as_uri()}/file?sig=sesame", "unknown://place/store?sig=sesame"):
        with pytest.raises(StoreError, match="Cannot") as failure:
            Store(uri).write("below/name", b"")
        assert "sesame" not in str(failure.value)
