import tarfile
from pathlib import Path

import pytest

import sparkloom as sl
from tests.compatibility.api import RECORD, surface
from tests.servers import serving


def test_nothing_public_is_gone_and_nothing_new_is_unrecorded():
    recorded, present = set(RECORD.read_text().splitlines()), surface()
    assert not recorded - present, "programs that use these would break"
    assert not present - recorded, "run: python -m tests.compatibility.api"


def test_a_store_in_format_1_opens_whole(tmp_path):
    """Its owner `fixture` has the model topics:1 with its job, and a job that was cancelled midway."""
    with tarfile.open(Path(__file__).with_name("store-v1.tar.gz")) as archive:
        archive.extractall(tmp_path / "store", filter="data")
    with serving(tmp_path) as server, sl.connect(f"{server.url}/;user_id=fixture") as loom:
        cancelled, succeeded = loom.jobs()
        assert (cancelled.status, succeeded.status) == ("cancelled", "succeeded")
        assert succeeded.history()[-1]["metrics"] == pytest.approx(loom.model("topics:1").metrics)
        checkpoint = cancelled.info()["checkpoint_step"]
        assert 0 < checkpoint < cancelled.info()["total_steps"]
        resumed = cancelled.resume().wait(timeout=300, progress=False)
        for model in (loom.model("topics:1"), resumed):
            assert [each["label"] for each in model.predict(["cat dog", "rome paris"])] == [
                "animals",
                "places",
            ]
        assert (loom.model("topics").download(tmp_path / "model") / "model.safetensors").exists()
