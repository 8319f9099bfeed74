"""From a `datasets.Dataset` to Arrow, in the same way on the client and on the driver."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc


def dataset_tables(dataset: Any, rows: int = 1000) -> Iterator[pa.Table]:
    """Images given by path get their bytes, the class -1 becomes null, and lists of classes get names."""
    from datasets.table import embed_table_storage

    for table in dataset.with_format("arrow").iter(rows):
        table = embed_table_storage(table)
        yield pa.table({name: _plain(table[name], dataset.features[name]) for name in table.column_names})


def _plain(column: pa.ChunkedArray, feature: Any) -> pa.ChunkedArray | pa.Array:
    if hasattr(feature, "names"):
        return pc.if_else(pc.less(column, 0), None, column)
    if names := getattr(getattr(feature, "feature", None), "names", None):
        # A tag's name says where an entity begins, which its number does not.
        named = [row and [names[tag] if tag >= 0 else None for tag in row] for row in column.to_pylist()]
        return pa.array(named, pa.list_(pa.string()))
    return column
