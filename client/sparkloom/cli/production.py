"""`sparkloom score`, `functions`, `endpoints` and `usage`."""

from __future__ import annotations

from typing import Any

import pyarrow as pa

from sparkloom import plans
from sparkloom.cascades import NEED_AGREEMENT, CascadeOptions, cascade_message
from sparkloom.cli import console, flags, inference, jobs, model_flags, predicting, reading, sources
from sparkloom.cli.cluster import ClusterSource
from sparkloom.cli.columns import INPUT_ROLES
from sparkloom.cli.parser import Arguments, Parser
from sparkloom.display.text import text_table
from sparkloom.inference_options import PredictOptions
from sparkloom.loom import Loom
from sparkloom.model import Model
from sparkloom.scoring import ScoreOptions, refuse_overwriting
from sparkloom_protos.errors import PlanError

_OF_THE_JOB = ("to", "to_table", "key", "incremental", "overwrite", "max_failed", "workers", "token_budget")
_EXAMPLES = {
    "score": """\
sparkloom score router@production --table tickets --key id --to-table scored --incremental --max-failed 0.01
sparkloom score router:2 tickets.csv --key id --to s3a://corp/scored --overwrite --detach
sparkloom score endpoint:big tickets.csv --key id --to-table sorted --agreement 0.95 --recall fraud=0.99 \\
    --template "Which team handles this? {body}" --choices billing,cards,fraud""",
    "functions": """\
sparkloom functions create route router@production --all-scores
sparkloom functions drop route""",
    "endpoints": """\
sparkloom endpoints
sparkloom generate endpoint:big tickets.csv --template "Summarize: {body}\"""",
}


def add_commands(root: Parser) -> None:
    parser = root.command("score", score, "MODEL FILE --key COLUMN --to URI", examples=_EXAMPLES["score"])
    inference.add_model_flags(parser, INPUT_ROLES)
    inference.add_inference_flags(parser)
    group = parser.add_argument_group("the job")
    flags.add_options(group, Loom.score, ["key"])
    flags.add_options(group, ScoreOptions, [name for name in _OF_THE_JOB if name != "key"])
    group = parser.add_argument_group("a small model in a large one's place")
    flags.add_options(group, Loom.score, ["agreement"])
    flags.add_options(group, CascadeOptions, NEED_AGREEMENT)
    jobs.add_waiting_flags(parser, detach=True)
    parser.keep_help_short(f"{inference.USUAL} {' '.join(_OF_THE_JOB)} agreement recall")

    parser = root.command("functions", list_functions, "[COMMAND]", examples=_EXAMPLES["functions"])
    parser.command("list", list_functions)
    parser.command("drop", drop_function, "NAME").add_argument("name", metavar="NAME")
    command = parser.command("create", create_function, "NAME MODEL")
    command.add_argument("name", metavar="NAME", help="Its name in SQL.")
    command.add_argument("model", metavar="MODEL", help="Such as router@production, router:2 or a hub id.")
    command.add_argument("--replace", action="store_true", help="Replaces a function of that name.")
    flags.add_options(command, PredictOptions, ["prompt"])
    model_flags.add_hub_flags(command, task=True)
    model_flags.add_endpoint_flags(command)
    inference.add_inference_flags(command)
    command.keep_help_short(inference.USUAL)

    root.command("endpoints", endpoints, examples=_EXAMPLES["endpoints"])
    parser = root.command("usage", usage, examples="sparkloom usage --days 7")
    parser.add_argument("--days", type=int, metavar="N", help="Also each of the last N days, in UTC.")
    parser.add_argument("--all-tenants", action="store_true", help="For an admin: everyone's.")


def score(arguments: Arguments) -> None:
    """Score a table or a file in a job on the server, which writes a table or Parquet files."""
    if ("to" in arguments) == ("to_table" in arguments) or "key" not in arguments:
        raise PlanError(
            "score needs --key with a column, and either --to with a folder on the cluster or --to-table."
        )
    jobs.refuse_detaching_from_local(arguments)
    task, options, columns = inference.checked_options(arguments, "score")
    options |= _cascade_options(arguments)
    source = sources.source_of(arguments)
    if "to" in arguments and (file := getattr(arguments, "file", "-")) != "-":
        refuse_overwriting(file, arguments.to, overwrite=getattr(arguments, "overwrite", False))
    loom = console.loom_of(arguments)
    model = model_flags.open_model(loom, arguments, task)
    inputs = inference.inputs_of(model, arguments, columns)
    options |= flags.given(arguments, _OF_THE_JOB) | inference.options_for(model, arguments)
    if isinstance(source, ClusterSource):
        data, names = source.frame, inference.input_columns(source, model, inputs)
        options["key"] = list(map(source.column, arguments.key))
    else:
        data, names = _read(model, arguments, inputs)
    jobs.follow(loom.score(model, data, input_columns=names, **options), arguments)


def _cascade_options(arguments: Arguments) -> dict[str, Any]:
    """Checks them before a server starts or a file is read."""
    options = flags.given(arguments, ("agreement", *NEED_AGREEMENT))
    if "recall" in options:
        options["recall"] = dict(arguments.recall)
        if len(options["recall"]) < len(arguments.recall):
            raise PlanError("--recall names a class twice.")
    if "student" in options:
        options["student"] = model_flags.model_name(arguments.student).removesuffix(":latest")
    cascade_message(options.get("agreement"), options, plans.model_source)
    return options


def _read(model: Model, arguments: Arguments, inputs: list[tuple[str, str]]) -> tuple[pa.Table, list[str]]:
    """The key's columns as they are, and the inputs as the model reads them."""
    needed = [column for _, column in inference.available(model, arguments, inputs, ())]
    with reading.open_file(arguments.file, arguments, [*arguments.key, *needed]) as file:
        inputs = inference.available(model, arguments, inputs, file.schema.names)
        keys = [file.column(name) for name in arguments.key]
        rows = file.read([*keys, *(reading.source_column(file, name, role) for role, name in inputs)])
        table = predicting.input_reader(file, model, inputs, arguments)(rows)
        names = table.column_names
        for name, key in zip(arguments.key, keys, strict=True):
            table = table.append_column(name, file.cells(rows.table, key))
    return table, names


def list_functions(arguments: Arguments) -> None:
    """List your lasting SQL functions, or make or drop one."""
    rows = console.loom_of(arguments).functions()
    console.show(arguments, rows, text_table(rows))


def create_function(arguments: Arguments) -> None:
    """Make a model a SQL function in all your sessions."""
    options = flags.given(arguments, ("replace", "prompt"))
    task, others, _ = inference.checked_options(arguments, "functions create")
    loom = console.loom_of(arguments)
    # A name, so that the function follows an alias, and "ada/topics" may be a stored model.
    model: str | Model = model_flags.model_name(arguments.model).removesuffix(":latest")
    if task or model_flags.hub_options(arguments) or model_flags.endpoint_options(arguments):
        model = model_flags.open_model(loom, arguments, task)
    loom.create_function(arguments.name, model, **options, **others)
    console.show(arguments, {"created": arguments.name}, "")


def drop_function(arguments: Arguments) -> None:
    """Remove a lasting SQL function."""
    console.loom_of(arguments).drop_function(arguments.name)
    console.show(arguments, {"dropped": arguments.name}, "")


def endpoints(arguments: Arguments) -> None:
    """List the served models that you may call, as endpoint:NAME."""
    rows = console.loom_of(arguments).endpoints()
    console.show(arguments, rows, text_table(rows))


def usage(arguments: Arguments) -> None:
    """Print the slot-seconds, rows and stored bytes of your jobs, your queries' predictions and tokens."""
    loom = console.loom_of(arguments)
    tenants = loom.usage(all_tenants="all_tenants" in arguments, days=getattr(arguments, "days", None))
    rows: list[dict[str, Any]] = []
    for each in tenants:
        total = {
            "id": "total",
            "name": "",
            **{name: each[name] for name in ("slot_seconds", "rows", "stored_bytes")},
        }
        rows += [
            {"tenant": each["tenant"]} | {name: row[name] for name in total} for row in (*each["jobs"], total)
        ]
    others = (
        [{"tenant": each["tenant"], **row} for each in tenants for row in each.get(kind, ())]
        for kind in ("predictions", "endpoints", "days")
    )
    console.show(arguments, tenants, "\n\n".join(map(text_table, filter(None, [rows, *others]))))
