import os

import pytest
from huggingface_hub import constants

import sparkloom as sl
from sparkloom_server.config import Config
from sparkloom_server.coordinator.ingest.hub_datasets import leaving_nothing_private, require_own_file
from sparkloom_server.coordinator.tenancy.roots import Roots

DOWNLOADS = f"{constants.HF_HUB_CACHE}/datasets--acme--"


@pytest.mark.parametrize(
    ("path", "own"),
    [
        ("hf://datasets/acme/pets@0abc/train.parquet", True),
        ("zip://cats/1.jpg::hf://datasets/acme/pets@0abc/all.zip", True),
        (f"{DOWNLOADS}pets/snapshots/0abc/1.jpg", True),
        ("/cache/extracted/1.jpg", True),
        ("hf://datasets/acme/payroll@0abc/train.parquet", False),
        (f"{DOWNLOADS}payroll/snapshots/0abc/1.jpg", False),
        ("/cache/../store/1.jpg", False),
        ("https://example.com/1.jpg", False),
        ("https://example.com/1.jpg::/cache/1.jpg", False),
    ],
)
def test_a_hub_data_set_reads_only_its_own_files(path, own):
    if own:
        assert require_own_file(Roots(Config()), "acme/pets", "/cache", path) is None
    else:
        with pytest.raises(sl.NotAllowedError):
            require_own_file(Roots(Config()), "acme/pets", "/cache", path)


def test_a_link_may_not_lead_out_of_the_allowed_root(tmp_path):
    folder = tmp_path / "allowed" / "pets"
    folder.mkdir(parents=True)
    (folder / "train.csv").symlink_to(tmp_path / "private.csv")
    config = Config(allowed_roots=str(folder.parent))
    with pytest.raises(sl.NotAllowedError, match="allowedRoots"):
        require_own_file(Roots(config), str(folder), "/cache", str(folder / "train.csv"))


@pytest.mark.parametrize("token", ["", "hf_secret"])
def test_what_a_token_fetched_does_not_stay_in_the_shared_cache(tmp_path, monkeypatch, token):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    folder = tmp_path / "datasets--acme--payroll"
    (folder / "blobs").mkdir(parents=True)
    (folder / "blobs" / "card").write_text("Cached before.")
    before = set(folder.rglob("*"))
    with pytest.raises(sl.DataError), leaving_nothing_private("acme/payroll", token):
        (folder / "snapshots" / "0abc").mkdir(parents=True)
        (folder / "blobs" / "rows").write_text("ada,100")
        (folder / "snapshots" / "0abc" / "train.csv").symlink_to(folder / "blobs" / "rows")
        raise sl.DataError("The load fails after its download.")
    assert len(set(folder.rglob("*")) - before) == (0 if token else 4)
    assert before <= set(folder.rglob("*"))


def test_what_a_killed_load_left_is_gone_before_the_next_one(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    rows = tmp_path / "datasets--acme--payroll" / "rows"
    if not (child := os.fork()):
        with leaving_nothing_private("acme/payroll", "hf_secret"):
            rows.parent.mkdir()
            rows.write_text("ada,100")
            os._exit(0)
    os.waitpid(child, 0)
    assert rows.exists()
    with leaving_nothing_private("acme/payroll", ""):
        assert not rows.exists()
    assert not list(tmp_path.iterdir())
