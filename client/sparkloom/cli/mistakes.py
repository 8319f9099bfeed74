"""`sparkloom mistakes`."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from sparkloom.cli import console, flags, inference, model_flags, reading, sources, writing
from sparkloom.cli.cluster import ClusterSource
from sparkloom.cli.files import TableFile
from sparkloom.cli.parser import Arguments, Parser
from sparkloom.cli.searched import apart_from, beside_their_rows
from sparkloom.inference_options import RunOptions
from sparkloom.mistakes import ADDED, MistakeOptions
from sparkloom.model import Model
from sparkloom.tasks import TASKS, roles_of
from sparkloom.transport import fetching
from sparkloom.transport.spark import DataFrame, functions
from sparkloom_protos.errors import DataError, PlanError

_RUNNING = tuple(RunOptions.__annotations__)
_ROLES = tuple(name for name in MistakeOptions.__annotations__ if name not in _RUNNING)
_ZERO_SHOT = flags.FlagGroup("task", {name: TASKS[name] for name in ["zero-shot-classification"]})
# Beside the model's columns: a table's whole row, or the number of a file's.
_ROW = "_sparkloom_row"
_EXAMPLES = """\
sparkloom mistakes topics labelled.csv --top 100 --output suspects.xlsx
sparkloom mistakes topics@production --table news.labelled --label section --output suspects.csv"""


def add_commands(root: Parser) -> None:
    parser = root.command("mistakes", mistakes, "MODEL FILE", examples=_EXAMPLES)
    inference.add_model_flags(parser, _ROLES)
    flags.add_options(parser, RunOptions, _RUNNING)
    output = writing.add_output_flags(parser)
    output.add_argument("--top", type=flags.integer, metavar="N", help="Writes only the first N rows.")
    _ZERO_SHOT.add_to(parser.add_argument_group("the task"), without=(*_ROLES, *_RUNNING))
    parser.keep_help_short("task text label top output output_format")


def mistakes(arguments: Arguments) -> None:
    """Write labelled rows with a suggested label each, those that are likeliest to be wrong first."""
    if getattr(arguments, "top", 1) < 1:
        raise PlanError("--top must be at least 1.")
    task, write = model_flags.task_from(arguments, without=(*_ROLES, *_RUNNING)), writing.writer(arguments)
    source = sources.source_of(arguments)
    model = model_flags.open_model(console.loom_of(arguments), arguments, task)
    named = _named_columns(model, arguments)
    if isinstance(source, ClusterSource):
        write(None, _of_table(source, model, named))
    else:
        file = source.open(named.values())
        write(file, _of_file(file, source, model, named))


def _named_columns(model: Model, arguments: Arguments) -> dict[str, str]:
    """From each of the model's columns to the source's. None for a model without labels, which is refused."""
    labels = [name for name, role in roles_of(model._info.task).items() if role == "label"]
    if not labels:
        return {}
    inputs = inference.inputs_of(model, arguments, [])
    for role, _ in inputs[len(model.input_columns) :]:
        raise PlanError(f"This model's task names no {role}. Open it with --task, or leave that out.")
    named = {name: column for name, (_, column) in zip(model.input_columns, inputs, strict=True)}
    return named | {labels[0]: getattr(arguments, "label", labels[0])}


def _of_table(source: ClusterSource, model: Model, named: dict[str, str]) -> Iterator[pa.Table]:
    read = (source.cells(column).alias(name) for name, column in named.items())
    sent = source.whole().select(functions.struct("*").alias(_ROW), *read)
    found = _ranked(model, sent, source.arguments).select(f"{_ROW}.*", *ADDED)
    return fetching.batches(found.toDF(*apart_from(ADDED, source.schema.names, source.name), *ADDED))


def _of_file(
    file: TableFile, source: sources.FileSource, model: Model, named: dict[str, str]
) -> Iterator[pa.Table]:
    """The server gets only what the model reads."""
    task = model._info.task
    roles = {name: role for name, role in roles_of(task).items() if name in named}
    columns = {name: reading.source_column(file, named[name], role) for name, role in roles.items()}
    if not file.num_rows:
        raise DataError(f"{file.name} has no rows.")
    rows = file.read()
    converter = reading.converter_for(file, source.location, source.arguments, task, model.labels)
    read = converter.table(rows, roles, columns)
    sent = pa.table([np.arange(file.num_rows), *read.columns], [_ROW, *read.column_names])
    found = _ranked(model, sent, source.arguments).select(functions.col(_ROW).alias("row"), *ADDED)
    own = rows.table.combine_chunks().rename_columns(apart_from(ADDED, rows.table.column_names, file.name))
    return beside_their_rows(pa.concat_tables(fetching.batches(found)), own)


def _ranked(model: Model, rows: DataFrame | pa.Table, arguments: Arguments) -> DataFrame:
    found = model.mistakes(rows, **flags.given(arguments, _RUNNING))
    return found.limit(min(arguments.top, 2**31 - 1)) if "top" in arguments else found
