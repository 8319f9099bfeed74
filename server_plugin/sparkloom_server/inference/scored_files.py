"""What executors run on the Parquet files that scoring jobs have written."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.parquet as pq

from sparkloom_server.executor.channel import Channel
from sparkloom_server.executor.failures import errors_on_the_wire
from sparkloom_server.inference.scoring import OUTPUT_COLUMN, as_parquet, put_rows, split_by_failure
from sparkloom_server.store.store import Store


@dataclass(frozen=True)
class ReadFiles:
    """From the numbers of files to their rows. Spark itself may have no connector for their file system."""

    store: Store
    paths: list[str]
    # It may leave out fields of the prediction, which are then not read.
    schema: pa.Schema

    def __call__(self, numbers: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        *key, prediction = self.schema
        columns = [
            *(each.name for each in key),
            *(f"{OUTPUT_COLUMN}.{each.name}" for each in prediction.type),
        ]
        with errors_on_the_wire():
            for number in (number for batch in numbers for number in batch.column(0).to_pylist()):
                with self.store.opened(self.paths[number]) as file:
                    for batch in _parquet(file).iter_batches(columns=columns, use_threads=False):
                        yield batch.select(self.schema.names).cast(self.schema)


def split_files(store: Store, names: list[str], drafts: str, channel: Channel) -> dict[str, tuple[str, str]]:
    """For each file, a draft with its predictions and one with its failed rows."""
    found = {}
    for name in names:
        with store.opened(name) as file:
            good, failed = split_by_failure(_parquet(file).read())
        # Even without rows, since it replaces the file.
        store.make_durable(draft := store.put(drafts, as_parquet(good)).path)
        found[name] = draft, put_rows(store, drafts, failed)
    return found


def _parquet(file: pa.NativeFile) -> pq.ParquetFile:
    """Spark may have written it again, with timestamps that nanoseconds cannot all hold."""
    return pq.ParquetFile(file, coerce_int96_timestamp_unit="us")
