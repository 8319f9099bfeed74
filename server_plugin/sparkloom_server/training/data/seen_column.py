"""Telling which of a table's rows a model was trained on. This must not import torch."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from sparkloom_server.executor.environment import Environment
from sparkloom_server.executor.failures import errors_on_the_wire
from sparkloom_server.store.arrow_streams import read_table, with_valid_text
from sparkloom_server.store.cache import cached_folder
from sparkloom_server.store.store import StoredFile
from sparkloom_server.training.data.row_keys import input_keys
from sparkloom_server.training.data.split import among, salt_of

_FILE = "seen.arrows"


@dataclass(frozen=True)
class SeenColumn:
    """The function that Spark runs on a column for each of `roles`."""

    environment: Environment
    seen_rows: StoredFile
    # As in RowsToSplit.
    task: str
    roles: tuple[str, ...]

    def __call__(self, batches: Iterator[pa.Array | tuple[pa.Array, ...]]) -> Iterator[pa.Array]:
        with errors_on_the_wire():
            trained = self._trained()
        for batch in batches:
            rows = pa.table(list(batch) if isinstance(batch, tuple) else [batch], list(self.roles))
            seen = np.logical_and.reduce([column.is_valid().to_numpy() for column in rows.columns])
            keys = input_keys(with_valid_text(rows.filter(seen)), self.roles)
            seen[seen] = among(keys ^ salt_of(self.task), trained)
            yield pa.array(seen)

    def _trained(self) -> np.ndarray:
        """Mapped, so that a host holds the keys of a large job once for all its tasks."""
        self.environment.check()
        folder = cached_folder(self.environment.store, {_FILE: self.seen_rows})
        table = read_table(pa.memory_map(str(folder / _FILE)).read_buffer())
        return table["key"].to_numpy()[: table["trained"].chunk(0).true_count]
