"""A data set that the plan names, loaded on the driver and handed to executors through the store."""

from __future__ import annotations

import re
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from pyspark.sql.connect.dataframe import DataFrame
from pyspark.sql.connect.session import SparkSession

from sparkloom_protos.columns import find_column
from sparkloom_protos.dataset_tables import dataset_tables
from sparkloom_protos.errors import DataError, PlanError
from sparkloom_protos.v1.training_pb2 import HubDataset
from sparkloom_server.coordinator import policy, spark
from sparkloom_server.coordinator.context import Context
from sparkloom_server.store.tables import put_block, put_table
from sparkloom_server.training.snapshot import ReadBlocks

_MOST_PARTITIONS = 200


def load(
    context: Context, session: SparkSession, source: HubDataset, columns: Iterable[str], scratch: str
) -> DataFrame:
    with tempfile.TemporaryDirectory(prefix="sparkloom-dataset-") as cache:
        dataset = _load_dataset(_location(context, source.name), source, cache)
        dataset = dataset.select_columns(list({find_column(name, dataset.column_names) for name in columns}))
        if len(dataset) == 0:
            raise DataError(f"The split {source.split!r} of {source.name} has no rows.")
        blocks = []
        for table in dataset_tables(dataset):
            blocks.append(put_block(context.store, scratch, table))
    read = ReadBlocks(context.site, put_table(context.store, scratch, blocks))
    numbers = session.range(0, len(blocks), 1, min(len(blocks), _MOST_PARTITIONS))
    return spark.map_in_arrow(numbers, ["id"], read, table.schema)


def _location(context: Context, name: str) -> str:
    if "://" in name:
        uri = urlsplit(policy.allowed_uri(context.config, name))
        if uri.scheme == "file":
            return unquote(uri.path)
    # `datasets` would read any other name as a path on the driver, or as one of its own loaders.
    elif re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name) and not Path(name).exists():
        return name
    raise PlanError(f"A data set is a hub id such as 'stanfordnlp/imdb', or a file:// folder, not {name!r}.")


def _load_dataset(location: str, source: HubDataset, cache: str) -> Any:
    import datasets

    datasets.disable_progress_bars()
    try:
        return datasets.load_dataset(
            location,
            source.config or None,
            split=source.split or "train",
            revision=source.revision or None,
            token=source.token or None,
            cache_dir=cache,
        )
    except Exception as error:
        reason = " ".join(str(error).split())[:400]
        raise DataError(
            f"The driver cannot load the data set {source.name}: "
            f"{reason.replace(source.token, '***') if source.token else reason}"
        ) from None
