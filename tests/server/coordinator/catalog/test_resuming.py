"""A copy that was interrupted goes on where it stopped, and a long one tells how far it is."""

import shutil
import uuid
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
import torch
from safetensors.torch import save_file

import sparkloom as sl
from sparkloom_protos.rules import CHUNK_BYTES
from sparkloom_server.coordinator.catalog.hub_files import RESUMED_FROM_BYTES
from sparkloom_server.store.cache import cached_folder
from sparkloom_server.store.progress import Progress, reporting_to
from sparkloom_server.store.store import Store
from tests.server.coordinator.tenancy.fake_hub import GATED, fake_hub
from tests.server.tasks.jobs import weights_in
from tests.server.tasks.text.text_models import causal
from tests.servers import serving

WEIGHTS = "model.safetensors"


def padded_model(folder, size):
    shutil.copytree(causal(), folder)
    save_file({**weights_in(causal()), "padding": torch.rand(size // 4)}, folder / WEIGHTS)
    return folder


class Interrupting:
    """Stands between a connection and its real calls, notes the chunks, and presses Ctrl-C at one."""

    def __init__(self, link, monkeypatch):
        self.offsets, self.at = [], 2 * CHUNK_BYTES
        for method, kind in (("command", "upload_chunk"), ("query", "read_file")):
            monkeypatch.setattr(link, method, self._watching(getattr(link, method), kind))

    def _watching(self, call, kind):
        def watched(*arguments, **named):
            if kind in named and (offset := named[kind]["offset"]):
                if offset == self.at:
                    self.offsets, self.at = [], None
                    raise KeyboardInterrupt
                self.offsets.append(offset // CHUNK_BYTES)
            return call(*arguments, **named)

        return watched


def test_an_upload_resumes_and_the_same_files_still_make_a_new_version(loom, tmp_path, monkeypatch):
    folder, chunks = padded_model(tmp_path / "model", 3 * CHUNK_BYTES), Interrupting(loom._link, monkeypatch)
    with pytest.raises(KeyboardInterrupt):
        loom.upload(folder, name="resumed-upload")
    model = loom.upload(folder, name="resumed-upload")
    assert chunks.offsets == [2, 3]
    assert (model.download(tmp_path / "back") / WEIGHTS).read_bytes() == (folder / WEIGHTS).read_bytes()
    assert loom.upload(folder, name="resumed-upload").version == model.version + 1


@pytest.mark.parametrize("damaged", [False, True])
def test_a_download_resumes_unless_what_it_had_is_damaged(loom, tmp_path, monkeypatch, damaged):
    folder = padded_model(tmp_path / "model", 3 * CHUNK_BYTES)
    model, chunks = loom.pretrained(folder.as_uri()), Interrupting(loom._link, monkeypatch)
    target = tmp_path / "out" / "model"
    with pytest.raises(KeyboardInterrupt):
        model.download(target)
    assert not target.exists()
    if damaged:
        [part] = target.parent.rglob(WEIGHTS)
        part.write_bytes(bytes(part.stat().st_size))
    assert (model.download(target) / WEIGHTS).read_bytes() == (folder / WEIGHTS).read_bytes()
    assert chunks.offsets == [2, 3] + [1, 2, 3] * damaged
    assert list(target.parent.iterdir()) == [target]


def test_an_executor_fetches_only_what_its_draft_lacks(tmp_path, monkeypatch):
    monkeypatch.setenv("SPARKLOOM_CACHE", str(tmp_path / "cache"))
    store, content = Store((tmp_path / "store").as_uri()), bytes(range(256)) * 100
    files = {WEIGHTS: store.put("files", content)}
    folder = cached_folder(store, files)
    (folder.rename(folder.with_name(f"draft-{folder.name}")) / WEIGHTS).write_bytes(content[:1000])
    # The store's copy of that part is now useless, so fetching it again would fail the checksum.
    (tmp_path / "store" / files[WEIGHTS].path).write_bytes(bytes(1000) + content[1000:])
    with reporting_to(progress := Progress()):
        assert (cached_folder(store, files) / WEIGHTS).read_bytes() == content
    assert progress == Progress()


def test_a_copy_from_the_hub_shows_progress_and_resumes(tmp_path):
    folder, breaks_at = padded_model(tmp_path / "model", RESUMED_FROM_BYTES), [RESUMED_FROM_BYTES // 2]
    homes = {"HF_HOME": str(tmp_path / "hub"), "SPARKLOOM_CACHE": str(tmp_path / "cache")}
    with (
        fake_hub(folder, {""}, breaks_at) as (address, requests, _),
        serving(tmp_path, env={"HF_ENDPOINT": address, **homes}) as server,
        sl.connect(server.url) as loom,
        ThreadPoolExecutor() as background,
    ):
        link, command_id, seen = loom._link, uuid.uuid4().hex, []
        copying = background.submit(link.command, command_id, import_model={"source": {"hub": {"id": GATED}}})
        while wait([copying], timeout=0.1).not_done:
            seen.append(link.query(progress={"id": command_id}).progress)
        assert isinstance(copying.exception(), sl.SparkloomError)
        furthest = max(seen, key=lambda each: each.done_bytes)
        assert furthest.activity == f"copying {WEIGHTS} from the hub"
        assert 0 < furthest.done_bytes <= breaks_at[0] < furthest.total_bytes

        breaks_at.clear()
        requests.clear()
        back = loom.pretrained(GATED).download(tmp_path / "back")
    assert any(each.endswith(f"{WEIGHTS} from {furthest.done_bytes}") for each in requests)
    assert (back / WEIGHTS).read_bytes() == (folder / WEIGHTS).read_bytes()
    assert not list((tmp_path / "cache").rglob(WEIGHTS))
