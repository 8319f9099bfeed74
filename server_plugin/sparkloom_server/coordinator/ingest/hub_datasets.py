"""A data set that the plan names, loaded on the driver and handed to executors through the store."""

from __future__ import annotations

import os
import re
import shutil
import tempfile
import threading
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit
from weakref import WeakValueDictionary

from huggingface_hub import constants
from pyspark.sql.connect.dataframe import DataFrame
from pyspark.sql.connect.session import SparkSession

from sparkloom_protos.columns import find_column
from sparkloom_protos.dataset_tables import class_names, dataset_tables
from sparkloom_protos.errors import DataError, NotAllowedError, PlanError, SparkloomError
from sparkloom_protos.v1.training_pb2 import HubDataset
from sparkloom_server.config import Config
from sparkloom_server.coordinator.ingest import data_set_cards
from sparkloom_server.coordinator.spark import plans
from sparkloom_server.coordinator.tenancy.roots import Roots
from sparkloom_server.executor.environment import Environment
from sparkloom_server.store.tables import put_block, put_table
from sparkloom_server.training.data.snapshot import ReadBlocks

_MOST_PARTITIONS = 200
_ARCHIVE = re.compile(r"(zip|tar|gzip|bz2|xz|zstd|lz4)://")
# The files of other formats, such as HDF5 and Lance, can name further files for their library to open.
_SELF_CONTAINED = {
    *("arrow", "parquet", "csv", "json", "text", "xml", "conll", "imagefolder", "audiofolder", "webdataset"),
}
_loading = WeakValueDictionary[str, Any]()
_loading_guard = threading.Lock()


def load(
    config: Config,
    environment: Environment,
    session: SparkSession,
    source: HubDataset,
    columns: Iterable[str],
    scratch: str,
    optional: Collection[str] = (),
) -> tuple[DataFrame, dict[str, list[str]]]:
    """The rows, and the names of each class column's integers. The `optional` columns may be absent."""
    roots, blocks = Roots(config), []
    location = _location(roots, source.name)
    with (
        tempfile.TemporaryDirectory(prefix="sparkloom-dataset-") as cache,
        leaving_nothing_private(location, source.token),
        _explained(source),
    ):
        check_path = partial(require_own_file, roots, location, cache)
        loaded = _load_dataset(location, source, cache, check_path, confined=config.confines)
        dataset = _select(loaded, list(columns), optional)
        if len(dataset) == 0:
            raise DataError(f"The split {source.split!r} of {source.name} has no rows.")
        for table in dataset_tables(dataset, check_path):
            blocks.append(put_block(environment.store, scratch, table))
    read = ReadBlocks(environment, put_table(environment.store, scratch, blocks))
    numbers = session.range(0, len(blocks), 1, min(len(blocks), _MOST_PARTITIONS))
    return plans.map_in_arrow(numbers, ["id"], read, table.schema), class_names(dataset)


def _location(roots: Roots, name: str) -> str:
    if "://" in name:
        uri = urlsplit(roots.readable_uri(name))
        if uri.scheme == "file":
            return unquote(uri.path)
    # `datasets` would read any other name as a path on the driver, or as one of its own loaders.
    elif re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name) and not Path(name).exists():
        return name
    raise PlanError(f"A data set is a hub id such as 'stanfordnlp/imdb', or a file:// folder, not {name!r}.")


def require_own_file(roots: Roots, location: str, cache: str, path: str) -> None:
    """A data set's card and its image columns may name any file or URL, which the driver would read."""
    *archives, file = path.split("::")
    if all(_ARCHIVE.match(archive) for archive in archives):
        in_folder = Path(location).is_absolute()
        if not in_folder and file.startswith(f"hf://datasets/{location}@") and ".." not in file.split("/"):
            return
        plain = Path(os.path.normpath(file))
        if plain.is_relative_to(cache) or (not in_folder and plain.is_relative_to(_downloads(location))):
            return
        if in_folder and plain.is_relative_to(location):
            # A link may lead out of the allowed root.
            roots.readable_uri(Path(file).as_uri())
            return
    raise NotAllowedError(
        f"The data set names {path[:200]!r}, which is not one of its own files. Load it on the client."
    )


@contextmanager
def leaving_nothing_private(location: str, token: str) -> Iterator[None]:
    """`datasets` downloads into the hub cache that all tenants share, whatever cache it is given."""
    with _loading_guard:
        turn = _loading.setdefault(location, threading.Lock())
    # One load at a time, so that none reads what another's token fetched, or loses its own files.
    with nullcontext() if Path(location).is_absolute() else turn:
        folder = _downloads(location)
        mark = folder.with_name(f".private-{folder.name}")
        if mark.exists():  # The process died during such a load.
            shutil.rmtree(folder, ignore_errors=True)
        if token := "" if Path(location).is_absolute() else token:
            mark.parent.mkdir(parents=True, exist_ok=True)
            mark.touch()
        before = set(folder.rglob("*"))
        try:
            yield
        finally:
            # Each folder after what it holds.
            for path in sorted(set(folder.rglob("*")) - before, reverse=True) if token else ():
                (path.rmdir if path.is_dir() else path.unlink)()
            if mark.exists():
                mark.unlink()


def _downloads(location: str) -> Path:
    return Path(constants.HF_HUB_CACHE) / f"datasets--{location.replace('/', '--')}"


def _load_dataset(
    location: str, source: HubDataset, cache: str, check_path: Callable[[str], None], *, confined: bool
) -> Any:
    import datasets

    revision = source.revision
    if confined and Path(location).is_absolute():
        data_set_cards.check_folder(location, check_path)
    elif confined:
        revision = data_set_cards.check_on_hub(source)
    datasets.disable_progress_bars()
    builder = datasets.load_dataset_builder(
        location,
        source.config or None,
        revision=revision or None,
        token=source.token or None,
        cache_dir=cache,
    )
    if confined and builder.name not in _SELF_CONTAINED:
        raise NotAllowedError(
            f"The data set is in the {builder.name} format, which this server does not open for you. Load it "
            "on the client."
        )
    for files in builder.config.data_files.values():
        for file in files:
            check_path(file)
    builder.download_and_prepare()
    return builder.as_dataset(split=source.split or "train")


def _select(dataset: Any, columns: list[str], optional: Collection[str]) -> Any:
    """A field of a struct is named with a dot, as detection data sets' "objects.bbox" is."""
    if any("." in name and name not in dataset.column_names for name in columns):
        dataset = dataset.flatten()
    columns = [
        name for name in columns if name not in optional or name in map(str.casefold, dataset.column_names)
    ]
    return dataset.select_columns(list({find_column(name, dataset.column_names) for name in columns}))


@contextmanager
def _explained(source: HubDataset) -> Iterator[None]:
    try:
        yield
    except SparkloomError:
        raise
    except Exception as error:
        reason = " ".join(str(error.__cause__ or error).split())
        reason = reason.replace(source.token, "***") if source.token else reason
        raise DataError(f"The driver cannot load the data set {source.name}: {reason[:400]}") from None
