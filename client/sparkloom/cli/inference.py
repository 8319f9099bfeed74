"""`sparkloom predict`, `generate` and `evaluate`."""

from __future__ import annotations

import copy
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import pyarrow as pa

from sparkloom.cli import console, flags, model_flags, predicting, reading, sources, writing
from sparkloom.cli.cluster import ClusterSource
from sparkloom.cli.columns import INPUT_ROLES, ROLES
from sparkloom.cli.files import TableFile
from sparkloom.cli.files.table import fold, unique_name
from sparkloom.cli.parser import Arguments, Parser
from sparkloom.display.shortfalls import Shortfalls
from sparkloom.inference_options import GenerateOptions, PredictOptions, RunOptions
from sparkloom.model import Model
from sparkloom.options.inference import inference_options, template_columns
from sparkloom.tasks import TASKS, Task, roles_of, spec_of
from sparkloom.transport.spark import DataFrame
from sparkloom_protos.errors import PlanError
from sparkloom_protos.templates import CELL

OPTIONS = tuple(
    name for name in PredictOptions.__annotations__ if name not in ("logits_to_keep", *INPUT_ROLES)
)
_EVALUATING = tuple(RunOptions.__annotations__)
# Those of `evaluate --generate`.
_ANSWERING = tuple(name for name in GenerateOptions.__annotations__ if name != "template")
USUAL = "task text batch_size precision details all_scores template choices schema max_new_tokens"
_PREDICTING_TASKS = flags.FlagGroup("task", {name: task for name, task in TASKS.items() if not task._trains})
_EXAMPLES = {
    "predict": """\
sparkloom predict topics news.csv --output scored.xlsx
sparkloom predict topics --query "SELECT id, body FROM news LIMIT 100" --output sample.csv
sparkloom predict topics:2 --input "Stocks fell" --all-scores --json
cat lines.txt | sparkloom predict sentence-transformers/all-MiniLM-L6-v2 - --task embedding --json""",
    "generate": """\
sparkloom generate distilbert/distilgpt2 --input "Once upon" --max-new-tokens 20
sparkloom generate helper questions.jsonl --messages chat --output answers.jsonl
sparkloom generate helper tickets.csv --template "Which team handles this? {body}" --choices billing,cards
sparkloom generate helper bookings.txt --chat --schema "city string, people int" --json""",
    "evaluate": """\
sparkloom evaluate topics held_out.csv
sparkloom evaluate topics@production --table news.held_out --by region
sparkloom evaluate topics other.xlsx --text headline --label section --json""",
}


def add_commands(root: Parser) -> None:
    for run in (predict, generate):
        parser = root.command(run.__name__, run, "MODEL FILE", examples=_EXAMPLES[run.__name__])
        add_model_flags(parser, INPUT_ROLES)
        add = parser.add_argument
        add("--input", action="append", metavar="TEXT", help="One input, in place of FILE. May be repeated.")
        output = writing.add_output_flags(parser)
        output.add_argument("--output-column", metavar="NAME", help='By default "prediction".')
        add_inference_flags(parser)
        parser.keep_help_short(f"{USUAL} output output_format output_column")
    parser = root.command("evaluate", evaluate, "MODEL FILE", examples=_EXAMPLES["evaluate"])
    add_model_flags(parser, ROLES)
    add_evaluating_flags(parser)
    add_predicting_task_flags(parser)
    parser.keep_help_short("task text label generate max_new_tokens")


def add_evaluating_flags(parser: Parser) -> None:
    parser.add_argument(
        "--by", metavar="COLUMN", help="Also gives the metrics for each value of this column."
    )
    flags.add_options(parser, RunOptions, _EVALUATING)
    group = parser.add_argument_group("generated texts", GenerateOptions.__doc__)
    group.add_argument("--generate", action="store_true", help="Adds exact match, ROUGE, BLEU and chrF.")
    flags.add_options(group, GenerateOptions, _ANSWERING)


def add_predicting_task_flags(parser: Parser) -> None:
    _PREDICTING_TASKS.add_to(
        parser.add_argument_group("the task"), without=(*ROLES, *_ANSWERING, *_EVALUATING)
    )


def add_inference_flags(parser: Parser) -> None:
    flags.add_options(parser.add_argument_group("inference"), PredictOptions, OPTIONS)
    _PREDICTING_TASKS.add_to(parser.add_argument_group("the task"), without=(*INPUT_ROLES, *OPTIONS))


def add_model_flags(parser: Parser, roles: tuple[str, ...]) -> None:
    parser.add_argument("model", metavar="MODEL", help=model_flags.MODEL_HELP)
    sources.add_source(parser)
    add_column_flags(parser, roles)
    model_flags.add_hub_flags(parser, task=True)
    model_flags.add_endpoint_flags(parser)
    reading.add_reading_flags(parser)


def add_column_flags(parser: Parser, roles: tuple[str, ...]) -> None:
    group = parser.add_argument_group("columns, if not those that the model was trained on")
    for role in roles:
        several = (
            {"type": flags.listed(str), "metavar": "A,B"} if role == "features" else {"metavar": "COLUMN"}
        )
        group.add_argument(flags.flag_of(role), **several)


def predict(arguments: Arguments) -> None:
    """Write the rows of a file or a table, each with the model's prediction."""
    _score(arguments, "predict")


def generate(arguments: Arguments) -> None:
    """Write the rows of a file or a table, each with the text that the model writes for it."""
    _score(arguments, "generate")


def evaluate(arguments: Arguments) -> None:
    """Print a model's metrics on labelled rows, with a report for each class."""
    task, roles = evaluated_task(arguments)
    source = sources.source_of(arguments)
    model = model_flags.open_model(console.loom_of(arguments), arguments, task)
    rows, options = to_evaluate(source, model, arguments, roles)
    result = model.evaluate(rows, **options)
    console.show(arguments, result.to_dict(), result.report())


def evaluated_task(arguments: Arguments) -> tuple[Task | None, list[str]]:
    """What --task names, and the flags that are not its own."""
    others = _take_task_options(arguments)
    return model_flags.task_from(arguments, without=others), others


def to_evaluate(
    source: sources.Source, model: Model, arguments: Arguments, roles: Iterable[str]
) -> tuple[pa.Table | DataFrame, dict[str, Any]]:
    """The arguments of `Model.evaluate`."""
    rows, added = labelled(source, model, arguments, roles)
    return rows, flags.given(arguments, (*_EVALUATING, "generate", *_ANSWERING)) | added


def labelled(
    source: sources.Source, model: Model, arguments: Arguments, roles: Iterable[str] = ROLES
) -> tuple[pa.Table | DataFrame, dict[str, Any]]:
    """The rows to evaluate a model on, and by role the columns that flags add to those that it knows."""
    spec, named = model._info.task, _named_columns(arguments, roles_of(model._info.task))
    added = flags.given(
        arguments, [role for role in roles if role in ROLES and role not in roles_of(spec).values()]
    )
    if added:
        spec, named = _reading_also(spec, added), named | {column: column for column in added.values()}
    read = roles_of(spec)
    if "by" in arguments:
        added["by"] = by = (
            arguments.by if named.get(arguments.by) == arguments.by else unique_name(arguments.by, read)
        )
        read, named = {by: "text"} | read, named | {by: arguments.by}
    return source.examples(spec, model.labels, named, read), added


def _take_task_options(arguments: Arguments) -> list[str]:
    """The flags that are not the task's. For zero-shot classification, --labels is no column."""
    kind = TASKS.get(getattr(arguments, "task", ""))
    own = [
        name
        for name in ROLES
        if kind and name in set(kind._message_type.DESCRIPTOR.fields_by_name) - set(kind._roles())
    ]
    for name, text in flags.given(arguments, own).items():
        setattr(arguments, name, flags.listed(str)(text))
    return [name for name in (*ROLES, *_ANSWERING, *_EVALUATING) if name not in own]


def _reading_also(task: Any, columns: dict[str, Any]) -> Any:
    changed = copy.deepcopy(task)
    spec = spec_of(changed)
    for role, column in columns.items():
        if not hasattr(spec, role):
            raise PlanError(f"A {spec.DESCRIPTOR.name} model does not take {flags.flag_of(role)}.")
        setattr(spec, role, column)
    return changed


def _named_columns(arguments: Arguments, roles: dict[str, str]) -> dict[str, str]:
    """From each of the model's columns to the one that the flags put in its place, or to itself."""
    named = {name: getattr(arguments, role, name) for name, role in roles.items()}
    if "features" in arguments and (trained := [name for name, role in roles.items() if role == "features"]):
        if len(trained) != len(arguments.features):
            raise PlanError(f"--features must name {len(trained)} column(s), for {', '.join(trained)}.")
        named |= dict(zip(trained, arguments.features, strict=True))
    return named


def inputs_of(model: Model, arguments: Arguments, template_columns: list[str]) -> list[tuple[str, str]]:
    """The role and the column of each of the model's arguments."""
    if template_columns:
        return [(CELL, name.replace("`", "")) for name in template_columns]
    trained = roles_of(model._info.task)
    roles = {name: trained.get(name, "text") for name in model.input_columns}
    named = _named_columns(arguments, roles)
    inputs = [(role, named[name]) for name, role in roles.items()]
    for role, column in flags.given(arguments, INPUT_ROLES).items():
        if role in roles.values():
            continue
        if (
            role == "text_pair" and model._task_class._takes_pairs
        ) or role == model._task_class._optional_input:
            inputs.append((role, column))
        elif (role in ("text", "prompt", "messages") and model._task_class._generates) or (
            role == "text" and model._task_class._takes_texts_too and "image" not in arguments
        ):
            inputs[0] = (role, column)
        elif role not in options_for(model, arguments):
            raise PlanError(f"A {model.task} model does not take {flags.flag_of(role)}.")
    return inputs


def _score(arguments: Arguments, method: str) -> None:
    if bool(sources.given(arguments)) == ("input" in arguments):
        raise PlanError(
            f"{method} needs a FILE (- for standard input), --table, --query or --input TEXT, and only one."
        )
    task, options, columns = checked_options(arguments, method)
    write = writing.writer(arguments)
    source = None if "input" in arguments else sources.source_of(arguments)
    model = model_flags.open_model(console.loom_of(arguments), arguments, task)
    inputs = inputs_of(model, arguments, columns)
    call, shortfalls = model._call(method, options | options_for(model, arguments)), Shortfalls()
    if isinstance(source, ClusterSource):
        write(
            None, predicting.on_cluster(source, model, input_columns(source, model, inputs), call, shortfalls)
        )
    else:
        with _open_input(arguments, available(model, arguments, inputs, ())) as file:
            inputs = available(model, arguments, inputs, file.schema.names)
            score = partial(model._predictions, call, shortfalls)
            write(file, predicting.in_batches(file, model, inputs, score, arguments))
    shortfalls.warn()


def input_columns(source: ClusterSource, model: Model, inputs: list[tuple[str, str]]) -> list[str]:
    """The table's own names for the model's inputs."""
    found = available(model, source.arguments, inputs, source.schema.names)
    if model._task_class._takes_texts_too and found[0][0] == "image":
        source.refuse_paths(found[0][1], "name the column with --text")
    return [source.column(name) for _, name in found]


def options_for(model: Model, arguments: Arguments) -> dict[str, Any]:
    """--prompt names a column for a language model, and is an option for an embedding model or a reranker."""
    return flags.given(arguments, ["prompt"] if model._task_class._takes_prompt else [])


def available(
    model: Model, arguments: Arguments, inputs: list[tuple[str, str]], present: Iterable[str]
) -> list[tuple[str, str]]:
    """Without an optional input that no flag names and the data lacks."""
    optional, names = model._task_class._optional_input, set(map(fold, present))
    return [
        (role, name) for role, name in inputs if role != optional or role in arguments or fold(name) in names
    ]


def checked_options(arguments: Arguments, owner: str) -> tuple[Task | None, dict[str, Any], list[str]]:
    """Also a template's columns. A flag that is an option of both goes to a task that only predicts."""
    kind = _PREDICTING_TASKS.kinds.get(getattr(arguments, "task", ""))
    own = kind._message_type.DESCRIPTOR.fields_by_name if kind else ()
    options = flags.given(arguments, [name for name in OPTIONS if name not in own])
    task = model_flags.task_from(arguments, without=(*INPUT_ROLES, *options))
    columns = template_columns(inference_options(options, owner=owner))
    if columns and (named := flags.given(arguments, INPUT_ROLES)):
        raise PlanError(f"--template names the columns to read. Leave out {flags.flag_of(min(named))}.")
    return task, options, columns


def _open_input(arguments: Arguments, inputs: list[tuple[str, str]]) -> AbstractContextManager[TableFile]:
    if "file" in arguments:
        return reading.open_file(arguments.file, arguments, [column for _, column in inputs])
    if len(inputs) > 1:
        raise PlanError(
            f"This model reads {len(inputs)} columns, so it needs a FILE or a table rather than --input."
        )
    return nullcontext(reading.typed_inputs(arguments, inputs[0][1]))
