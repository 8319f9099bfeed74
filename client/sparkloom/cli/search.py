"""`sparkloom chunk`, `nearest` and `duplicates`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa

from sparkloom.cli import console, flags, model_flags, reading, sources, writing
from sparkloom.cli.cluster import ClusterSource
from sparkloom.cli.nearest import Searched, hits
from sparkloom.cli.parser import Arguments, Parser
from sparkloom.cli.searched import SearchedFile, beside_their_rows
from sparkloom.cli.searched_table import SearchedTable
from sparkloom.endpoints import endpoint_in
from sparkloom.model import Model
from sparkloom.options.descriptions import described
from sparkloom.search.chunks import ChunkOptions
from sparkloom.search.options import DuplicateOptions, NearestOptions
from sparkloom.tasks import TASKS
from sparkloom.transport import fetching, spark
from sparkloom.transport.spark import DataFrame
from sparkloom_protos.errors import DataError

_OF_IMAGES = flags.FlagGroup("task", {name: task for name, task in TASKS.items() if task._takes_texts_too})
_CHUNK_COLUMNS = ("chunk", "chunk_start", "chunk_end")
_GROUP_COLUMNS = ("group", "keep")
_USUAL = "on task output output_format keep_input overlap max_length k hybrid rerank exact threshold"
_EXAMPLES = {
    "chunk": """\
sparkloom chunk sentence-transformers/all-MiniLM-L6-v2 papers.jsonl --on body --overlap 32 -o chunks.jsonl""",
    "nearest": """\
sparkloom nearest matcher ours.csv theirs.csv --on name,title -k 1 --output matches.xlsx
sparkloom nearest matcher --table shop.ours --table shop.theirs --on title -k 1 --output matches.csv
sparkloom nearest searcher --input "How do I get a refund?" chunks.jsonl --on chunk --hybrid
sparkloom nearest openai/clip-vit-base-patch32 --input "a red bicycle" photos/""",
    "duplicates": """\
sparkloom duplicates matcher products.csv --on title --threshold 0.95 --output grouped.csv""",
}


def add_commands(root: Parser) -> None:
    parser = _command(root, chunk, ChunkOptions, "FILE", "The column of texts.")
    sources.add_source(parser)
    parser.add_argument("--keep-input", action="store_true", help="Writes the whole text beside each piece.")

    text = "The column of texts, images or vectors. Give two if the sides differ, as in question,chunk."
    parser = _command(root, nearest, NearestOptions, "LEFT RIGHT", text)
    left = f"The rows to search for. {reading.FILE_HELP}"
    sources.add_two_sources(parser, left=left, right="The rows to search among.")
    add = parser.add_argument
    add("--input", action="append", metavar="TEXT", help="One query, in place of LEFT. May be repeated.")
    add("--rerank", metavar="MODEL", help=described(Model.nearest)["rerank"])
    add("--keep-input", action="store_true", help="Also writes the vectors that were compared.")

    parser = _command(root, duplicates, DuplicateOptions, "FILE", "The column of texts, images or vectors.")
    sources.add_source(parser)


def _command(root: Parser, run: Callable[[Arguments], None], options: Any, files: str, on: str) -> Parser:
    parser = root.command(run.__name__, run, f"MODEL {files}", examples=_EXAMPLES[run.__name__])
    parser.add_argument("model", metavar="MODEL", help=model_flags.MODEL_HELP)
    parser.add_argument("--on", metavar="COLUMN", help=f"{on} By default, the model's own.")
    flags.add_options(parser.add_argument_group(run.__name__), options, options.__annotations__)
    writing.add_output_flags(parser)
    model_flags.add_hub_flags(parser, task=True)
    model_flags.add_endpoint_flags(parser)
    if run is not chunk:
        _OF_IMAGES.add_to(parser.add_argument_group("the task"), without=["image"])
    reading.add_reading_flags(parser)
    parser.keep_help_short(_USUAL)
    return parser


def chunk(arguments: Arguments) -> None:
    """Split long texts into pieces that a model reads whole, with a row for each piece."""
    options, write = flags.given(arguments, ChunkOptions.__annotations__), writing.writer(arguments)
    texts, column = _open_one(arguments, options)
    if texts.kind_of(column) != "text":
        raise DataError(f"The column {column!r} of {texts.name} does not hold texts. Name another with --on.")
    if isinstance(texts, SearchedTable):
        frame, (column,) = texts.apart_from(_CHUNK_COLUMNS, column)
        pieces = texts.model.chunk(frame, column, **options)
        return write(None, fetching.batches(pieces if "keep_input" in arguments else pieces.drop(column)))
    sent = texts.numbered(text=texts.values(column, "text"))
    found = _collect(texts.model, texts.model.chunk(sent, "text", **options), "row", *_CHUNK_COLUMNS)
    found = found.sort_by([("row", "ascending"), ("chunk_start", "ascending")])
    rows = texts.written(None if "keep_input" in arguments else column, _CHUNK_COLUMNS)
    write(texts.file, beside_their_rows(found, rows))


def duplicates(arguments: Arguments) -> None:
    """Write each row with its group of rows that are alike, and whether it is the one to keep."""
    options, write = flags.given(arguments, DuplicateOptions.__annotations__), writing.writer(arguments)
    table, column = _open_one(arguments, options)
    if isinstance(table, SearchedTable):
        frame, (column,) = table.apart_from(_GROUP_COLUMNS, column)
        return write(None, fetching.batches(table.model.duplicates(frame, column, **options)))
    sent = table.numbered(value=table.compared(column))
    found = _collect(table.model, table.model.duplicates(sent, "value", **options), "row", "group")
    rows = table.written(added=_GROUP_COLUMNS)
    write(table.file, beside_their_rows(_in_order_of_rows(found), rows))


def _in_order_of_rows(found: pa.Table) -> pa.Table:
    """A file has an order, so its groups are numbered from 1, and the first row of each is kept."""
    numbers: dict[int, int] = {}
    groups, kept = list[int | None](), []
    for group in found.sort_by("row")["group"].to_pylist():
        kept.append(group not in numbers)
        groups.append(None if group is None else numbers.setdefault(group, len(numbers) + 1))
    return pa.table(
        {
            "row": np.arange(len(found)),
            "group": pa.array(groups, pa.int64()),
            "keep": pa.array(kept, pa.bool_()),
        }
    )


def nearest(arguments: Arguments) -> None:
    """Write each row of one file or table with the rows of another that are most like it."""
    needed = "nearest needs two files, or else --input TEXT and the one file to search."
    given = sources.sources_of(arguments, ["right"] if "input" in arguments else ["left", "right"], needed)
    options, write = flags.given(arguments, NearestOptions.__annotations__), writing.writer(arguments)
    if "prompt" in options:
        options["prompt"] = flags.pair(arguments, "prompt")
    named = list(zip(flags.pair(arguments, "on"), flags.pair(arguments, "text"), strict=True))
    model = _open_model(arguments, options)
    if "rerank" in arguments:
        options["rerank"] = _open_reranker(arguments)
    if "input" in arguments:
        named[0] = ("text", named[0][1] and "text")
        left: Searched = SearchedFile(reading.typed_inputs(arguments, "text"), "-", arguments, model)
    else:
        left = _open(given[0], model, *named[0])
    right = _open(given[-1], model, *named[1])
    leading = right if "input" in arguments else left
    found = hits((left, right), named, options, keeps_input="keep_input" in arguments)
    write(leading.file if isinstance(leading, SearchedFile) else None, found)


def _open_model(arguments: Arguments, options: dict[str, Any]) -> Model:
    task = model_flags.task_from(arguments, without=options)
    return model_flags.open_model(console.loom_of(arguments), arguments, task)


def _open_reranker(arguments: Arguments) -> Model:
    """It shares the embedding model's token and trust, but not its revision or its task."""
    own = Arguments(model=arguments.rerank)
    if endpoint_in(own.model) or model_flags.is_stored(own.model):
        return model_flags.open_model(console.loom_of(arguments), own)
    vars(own).update(flags.given(arguments, ["token_from_env", "trust_remote_code"]))
    return model_flags.open_model(console.loom_of(arguments), own, TASKS["reranking"]())


def _open_one(arguments: Arguments, options: dict[str, Any]) -> tuple[Searched, str]:
    source, name = sources.source_of(arguments), getattr(arguments, "on", None)
    opened = _open(source, _open_model(arguments, options), name)
    return opened, opened.column(name)


def _open(source: sources.Source, model: Model, column: str | None, text: str | None = None) -> Searched:
    if isinstance(source, ClusterSource):
        return SearchedTable(source, model)
    file = source.open([column or model.input_columns[0], *filter(None, [text])])
    return SearchedFile(file, source.location, source.arguments, model)


def _collect(model: Model, frame: DataFrame, *columns: Any) -> pa.Table:
    return model._link.in_session(lambda _: spark.collect(frame.select(*columns)), frame.sparkSession)
