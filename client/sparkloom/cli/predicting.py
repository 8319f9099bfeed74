"""Rows with their predictions: a file's are sent in batches, and a table's are scored where they are."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import pyarrow as pa

from sparkloom.cli import console, reading
from sparkloom.cli.cluster import ClusterSource
from sparkloom.cli.files import Rows, TableFile
from sparkloom.cli.files.table import unique_name
from sparkloom.cli.parser import Arguments
from sparkloom.display.progress import progress_bar
from sparkloom.display.shortfalls import Shortfalls
from sparkloom.model import Model
from sparkloom.transport import fetching, spark
from sparkloom_protos.errors import PlanError
from sparkloom_protos.v1.inference_pb2 import ModelCall


def on_cluster(
    source: ClusterSource, model: Model, inputs: list[str], call: ModelCall, shortfalls: Shortfalls
) -> Iterator[pa.Table]:
    name, call.reported = _output_column(source, source.arguments), True
    with spark.our_errors():
        frame = model._for_every_slot(source.whole())
    scored = frame.select("*", model._column(call, list(map(source.cells, inputs))).alias(name))
    for rows in fetching.batches(scored):
        yield rows.drop_columns(name).append_column(name, shortfalls.take(rows[name]))


def in_batches(
    file: TableFile, model: Model, inputs: list[tuple[str, str]], score: Any, arguments: Arguments
) -> Iterator[pa.Table]:
    """The file's rows with their predictions, a batch at a time, so that memory does not grow with it."""
    name = _output_column(file, arguments)
    read_inputs = input_reader(file, model, inputs, arguments)
    with progress_bar(
        file.name, shown=console.is_watched(arguments), total=file.num_rows, unit="row", delay=1, leave=False
    ) as bar:
        for rows in _batches(file, model._task_class._rows_per_call):
            yield rows.table.append_column(name, score(read_inputs(rows)))
            bar.update(len(rows.table))


def input_reader(
    file: TableFile, model: Model, inputs: list[tuple[str, str]], arguments: Arguments
) -> Callable[[Rows], pa.Table]:
    sources = {
        f"input_{n}": reading.source_column(file, column, role) for n, (role, column) in enumerate(inputs)
    }
    roles = {key: role for key, (role, _) in zip(sources, inputs, strict=True)}
    converter = reading.converter_for(file, getattr(arguments, "file", "-"), arguments, model._info.task)
    return lambda rows: converter.table(rows, roles, sources)


def _batches(file: TableFile, size: int) -> Iterator[Rows]:
    if not file.num_rows:
        yield Rows(file.schema.empty_table(), str)
    for rows in file.batches():
        for start in range(0, len(rows.table), size):
            yield rows.slice(start, start + size)


def _output_column(rows: TableFile | ClusterSource, arguments: Arguments) -> str:
    name = getattr(arguments, "output_column", None) or unique_name("prediction", rows.schema.names)
    if name in rows.schema.names:
        raise PlanError(f"{rows.name} has a column {name!r} already. Pass another --output-column.")
    return name
