"""Parquet, a batch at a time."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

import pyarrow as pa
import pyarrow.parquet as pq

from sparkloom.cli.files import limits
from sparkloom.cli.files.source import BLOCK_BYTES, Source
from sparkloom.cli.files.table import BATCH_BYTES, BATCH_ROWS, Rows, TableFile, chunks
from sparkloom.data.unicode import well_formed_array
from sparkloom_protos.errors import DataError

# By default Arrow holds all that it has read, and reads a row group whole.
STREAMING = {"pre_buffer": False, "buffer_size": BLOCK_BYTES}


def read_parquet(source: Source) -> TableFile:
    with _open(source) as (_, file):
        schema, num_rows = file.schema_arrow.remove_metadata(), file.metadata.num_rows
        for group in range(file.num_row_groups):
            _check_group(f"{source.name}, row group {group + 1}", file.metadata.row_group(group))

    def batches() -> Iterator[Rows]:
        start = 1
        with _open(source) as (stream, file):
            for table in _tables(stream, file):
                table = pa.table(list(map(well_formed_array, table.columns)), schema=schema)
                rows = Rows.numbered(table, f"{source.name}, row", range(start, start + len(table)))
                _check_rows(rows)
                yield rows
                start += len(table)

    return TableFile(name=source.name, format="parquet", schema=schema, num_rows=num_rows, batches=batches)


@contextmanager
def _open(source: Source) -> Iterator[tuple[IO[bytes], pq.ParquetFile]]:
    with source.seekable() as stream:
        try:
            yield stream, pq.ParquetFile(stream, **STREAMING)
        except MemoryError:
            raise
        except (pa.ArrowException, OSError, UnicodeError) as error:
            cause = str(error).strip().partition("\n")[0]
            raise DataError(
                f"{source.name} is not a complete Parquet file. Copy it again. ({cause})"
            ) from None


def _columns(group: pq.RowGroupMetaData) -> list[pq.ColumnChunkMetaData]:
    return [group.column(number) for number in range(group.num_columns)]


def _check_group(where: str, group: pq.RowGroupMetaData) -> None:
    """Arrow unpacks a page whole, and the footer gives only the sizes of whole row groups."""
    columns, count = _columns(group), max(group.num_rows, 1)
    unpacked = sum(column.total_uncompressed_size for column in columns)
    limits.check_row(where, unpacked // count, sum(column.num_values for column in columns) // count)
    for column in columns:
        sizes = column.total_compressed_size, column.total_uncompressed_size
        limits.check_expansion(where, *sizes, free=256 << 20, times=15, advice="Write smaller row groups.")


def _check_rows(rows: Rows) -> None:
    # A slice of a dictionary column counts the whole dictionary.
    count, size = len(rows.table), rows.table.nbytes - rows.table[:0].nbytes
    if count == 1:
        limits.check_row(rows.place(0), size)
    elif size > limits.ROW_CHARACTERS:
        _check_rows(rows.slice(0, count // 2))
        _check_rows(rows.slice(count // 2, count))


def _tables(stream: IO[bytes], file: pq.ParquetFile) -> Iterator[pa.Table]:
    batches = (
        batch
        for group in range(file.num_row_groups)
        if file.metadata.row_group(group).num_rows
        for batch in file.iter_batches(_rows_at_once(stream, file, group), [group])
    )
    for chunk in chunks(batches, lambda batch: max(batch.nbytes, len(batch) * BATCH_BYTES // BATCH_ROWS)):
        yield pa.Table.from_batches(chunk).combine_chunks()


def _rows_at_once(stream: IO[bytes], file: pq.ParquetFile, number: int) -> int:
    """A value in a dictionary is stored once, but takes its full size in each row that has it."""
    group = file.metadata.row_group(number)
    columns = _columns(group)
    coded = [each.path_in_schema for each in columns if each.physical_type == "BYTE_ARRAY"]
    probe = pq.ParquetFile(stream, metadata=file.metadata, read_dictionary=coded, **STREAMING)
    first = next(probe.iter_batches(1, [number]), pa.record_batch([]))
    longest = max((column.nbytes for column in first.columns), default=0)
    mean = sum(each.total_uncompressed_size + 8 * each.num_values for each in columns) // group.num_rows
    # A power of two, so that the batches add up to BATCH_ROWS.
    return min(BATCH_ROWS, 1 << (BATCH_BYTES // max(mean, longest, 1) // 2).bit_length())
