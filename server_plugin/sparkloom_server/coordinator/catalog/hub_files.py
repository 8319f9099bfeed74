"""The files of one commit of a hub model, on their way through the driver's disk."""

from __future__ import annotations

import hashlib
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub.file_download import http_get
from huggingface_hub.utils import build_hf_headers
from tqdm import tqdm

from sparkloom_protos.errors import UnreachableError
from sparkloom_protos.model_files import select_model_files
from sparkloom_protos.v1.models_pb2 import HubModel
from sparkloom_server.config import Config
from sparkloom_server.coordinator.tenancy import limits
from sparkloom_server.coordinator.tenancy.namespace import FILES, Namespace
from sparkloom_server.store.cache import cache_root
from sparkloom_server.store.folders import file_chunks
from sparkloom_server.store.locks import locked
from sparkloom_server.store.progress import doing
from sparkloom_server.store.store import Files

# The hub's library starts an interrupted file anew, which for a smaller one is no loss.
RESUMED_FROM_BYTES = 64 << 20
_WEIGHTS = (".safetensors", ".bin")
_KEPT_SECONDS = 24 * 3600


class HubFiles:
    def __init__(
        self, config: Config, namespace: Namespace, model: HubModel, commit: str, sizes: dict[str, int]
    ) -> None:
        self._config = config
        self._namespace = namespace
        self._model = model
        self._commit = commit
        self._sizes = dict(sizes)

    def select(self, *, weights: bool, code: bool) -> dict[str, int]:
        """The sizes of the files that make up the model, if they are within the limit."""
        names = select_model_files(self._sizes, self.read, weights=weights, code=code)
        limits.check_model(self._config, sum(self._sizes[name] for name in names))
        return {name: self._sizes[name] for name in names}

    def read(self, name: str) -> bytes:
        with self._downloaded(name) as path:
            return path.read_bytes()

    def copy(self, sizes: dict[str, int]) -> Files:
        """Into the store. If that is interrupted, the large files stay on disk for the next attempt."""
        namespace, files = self._namespace, {}
        size, target = sum(sizes.values()), namespace.new_folder(FILES)
        limits.check_room(self._config, namespace, size)
        with self._partial_folder() as partial:
            for name in sizes:
                with self._fetched(name, partial) as (path, sha256):
                    # A mirror may not have told the sizes.
                    size += (found := path.stat().st_size) - sizes[name]
                    limits.check_model(self._config, size)
                    with doing(f"storing {name}", found) as progress:
                        files[name] = namespace.store.put(target, progress.counted(file_chunks(path)))
                    if sha256 not in (None, files[name].sha256):
                        path.unlink()
                        raise UnreachableError(f"{name} came damaged from the hub. Try again.")
        if self._model.token:
            return files
        return {name: replace(file, is_public=True) for name, file in files.items()}

    @contextmanager
    def _fetched(self, name: str, partial: Path) -> Iterator[tuple[Path, str | None]]:
        """The file, and its checksum if that is still to be compared."""
        model, token = self._model, self._model.token or None
        cached = not token and huggingface_hub.try_to_load_from_cache(model.id, name, revision=self._commit)
        if name.endswith(_WEIGHTS) and not cached:
            url = huggingface_hub.hf_hub_url(model.id, name, revision=self._commit)
            about = huggingface_hub.get_hf_file_metadata(url, token=token)
            if about.size and about.size >= RESUMED_FROM_BYTES:
                limits.check_model(self._config, about.size)
                path = partial / name.replace("/", "--")
                _resume(url, build_hf_headers(token=token), path, about.size)
                # For a file this large, the hub's tag is its checksum.
                yield path, about.etag if len(about.etag or "") == 64 else None
                return
        with self._downloaded(name) as path:
            yield path, None

    @contextmanager
    def _downloaded(self, name: str) -> Iterator[Path]:
        model = self._model
        limits.check_model(self._config, self._sizes[name])
        # What a private token fetched must not stay in the cache that all owners share.
        with tempfile.TemporaryDirectory(prefix="sparkloom-hub-") as private:
            access: dict[str, Any] = {"token": model.token, "cache_dir": private} if model.token else {}
            yield Path(huggingface_hub.hf_hub_download(model.id, name, revision=self._commit, **access))

    @contextmanager
    def _partial_folder(self) -> Iterator[Path]:
        key = repr((self._namespace.store.uri, self._namespace.owner, self._model.id, self._commit))
        folder = cache_root() / "hub" / hashlib.sha256(key.encode()).hexdigest()[:32]
        for other in folder.parent.glob("*/"):
            with suppress(OSError):
                if all(
                    time.time() - each.stat().st_mtime > _KEPT_SECONDS for each in (other, *other.iterdir())
                ):
                    shutil.rmtree(other)
        folder.parent.mkdir(exist_ok=True)
        with locked(folder.with_suffix(".lock")):
            folder.mkdir(exist_ok=True)
            yield folder
            shutil.rmtree(folder)


def _resume(url: str, headers: dict[str, str], path: Path, size: int) -> None:
    path.touch()
    with path.open("r+b") as file, doing(f"copying {path.name} from the hub", size) as progress:
        progress.done_bytes = file.seek(0, 2)

        class Bar(tqdm):
            def __init__(self, **_: Any) -> None:
                super().__init__(disable=True)

            def update(self, n: float | None = 1) -> None:
                progress.done_bytes += int(n or 0)

        bar: Any = Bar
        http_get(url, file, resume_size=file.tell(), headers=headers, expected_size=size, tqdm_class=bar)
