"""Folders: the part files that Spark writes, and images or recordings with a subfolder for each label."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from urllib.parse import unquote

import pyarrow as pa

from sparkloom.cli.files.table import Rows, TableFile, chunks
from sparkloom.data.unicode import well_formed
from sparkloom_protos.errors import DataError


def visible_files(folder: Path) -> list[Path]:
    """Every file below a folder, less hidden ones and markers such as _SUCCESS and __MACOSX."""

    def is_visible(path: Path) -> bool:
        parts = path.relative_to(folder).parts
        markers = ("_SUCCESS", "__MACOSX", "_temporary", "_metadata", "_common_metadata")
        return path.is_file() and not any(part.startswith((".", *markers)) for part in parts)

    return sorted(filter(is_visible, folder.rglob("*")))


def list_files(folder: Path, files: list[Path], column: str) -> TableFile:
    """`column` is the path within the folder, and `label` the subfolder that it starts with."""
    paths = [file.relative_to(folder) for file in files]
    for name in map(str, paths):
        if (readable := well_formed(name)) != name:
            raise DataError(f"The name of {readable!r} in {folder} is not UTF-8. Rename it.")
    columns: dict[str, list[str | None]] = {column: [path.as_posix() for path in paths]}
    if any(len(path.parts) > 1 for path in paths):
        columns["label"] = [path.parts[0] if len(path.parts) > 1 else None for path in paths]
    table = pa.table(columns)

    def batches() -> Iterator[Rows]:
        for chunk in chunks(range(len(table))):
            yield Rows.numbered(table.take(chunk), f"{folder}, {column}", [index + 1 for index in chunk])

    return TableFile(
        name=str(folder), format="images", schema=table.schema, num_rows=len(table), batches=batches
    )


def name_path_column(metadata: TableFile, column: str) -> TableFile:
    """Names the column of paths as `list_files` does."""
    if column in metadata.schema.names:
        return metadata
    names = {metadata.column("file_name"): column}

    def batches() -> Iterator[Rows]:
        return (Rows(rows.table.rename_columns(names), rows.place) for rows in metadata.batches())

    return replace(
        metadata, schema=metadata.schema.empty_table().rename_columns(names).schema, batches=batches
    )


def join_parts(folder: Path, parts: list[TableFile]) -> TableFile:
    """The parts as one table. Those of a partitioned table gain the columns in their `key=value` folders."""
    parts = [_with_partition_columns(part, Path(part.name).relative_to(folder)) for part in parts]
    try:
        schema = pa.unify_schemas([part.schema for part in parts], promote_options="permissive")
    except pa.ArrowException as error:
        raise DataError(f"The files in {folder} do not make one table ({error}). Name one file.") from None

    def batches() -> Iterator[Rows]:
        for part in parts:
            for rows in part.batches():
                table = pa.concat_tables([schema.empty_table(), rows.table], promote_options="permissive")
                yield Rows(table, rows.place)

    num_rows = sum(part.num_rows for part in parts)
    return replace(parts[0], name=str(folder), schema=schema, num_rows=num_rows, batches=batches)


def _with_partition_columns(part: TableFile, path: Path) -> TableFile:
    pairs = (name.split("=", 1) for name in path.parent.parts if "=" in name)
    constants = {
        key: None if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value)
        for key, value in pairs
        if key not in part.schema.names
    }
    schema = pa.schema([*part.schema, *(pa.field(key, pa.string()) for key in constants)])

    def batches() -> Iterator[Rows]:
        for rows in part.batches():
            added = [
                pa.repeat(pa.scalar(value, pa.string()), len(rows.table)) for value in constants.values()
            ]
            yield Rows(pa.table([*rows.table.columns, *added], schema=schema), rows.place)

    return replace(part, schema=schema, batches=batches)
