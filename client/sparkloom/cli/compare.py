"""`sparkloom compare` and `results`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from sparkloom.cli import console, flags, inference, model_flags, reading, sources
from sparkloom.cli.columns import ROLES
from sparkloom.cli.parser import Arguments, Parser
from sparkloom.comparison import Comparison
from sparkloom.data.tables import Table
from sparkloom.display.text import text_fields
from sparkloom.endpoints import endpoint_in
from sparkloom.evaluation import Evaluation
from sparkloom.loom import Loom
from sparkloom.model import Model
from sparkloom.tasks import Task, roles_of
from sparkloom_protos.errors import PlanError

USUAL = "text label by metric generate"
_JOINED = "compare takes two or more models joined by commas, as in router:1,router:2."
_EXAMPLES = """\
sparkloom compare router@production,router:2 held_out.csv --by region
sparkloom compare router:1,router:2,router:3 --table support.held_out --metric f1 --json"""


def add_commands(root: Parser) -> None:
    parser = root.command("compare", compare, "MODEL,MODEL FILE", examples=_EXAMPLES)
    text = "Two or more, the baseline first: stored models, hub ids, URIs or endpoint:NAME."
    parser.add_argument("models", metavar="MODEL,MODEL", type=flags.listed(str), help=text)
    parser.operand_advice = _JOINED
    sources.add_source(parser)
    add_comparing_flags(parser)
    model_flags.add_hub_flags(parser, task=True)
    inference.add_predicting_task_flags(parser)
    parser.keep_help_short(USUAL)

    parser = root.command("results", results, "MODEL", examples="sparkloom results router@production")
    parser.add_argument("model", metavar="MODEL", help="One of your own, such as router:2.")


def add_comparing_flags(parser: Parser) -> None:
    inference.add_column_flags(parser, ROLES)
    flags.add_options(parser.add_argument_group("the comparison"), Loom.compare, ["metric"])
    inference.add_evaluating_flags(parser)
    reading.add_reading_flags(parser)


def compare(arguments: Arguments) -> None:
    """Print some models' metrics on the same rows, and how surely each differs from the first."""
    if len(arguments.models) < 2:
        raise PlanError(_JOINED)
    task, roles = inference.evaluated_task(arguments)
    source = sources.source_of(arguments)
    models = [_open(arguments, name, task) for name in arguments.models]
    rows, options = rows_and_options(source, models, arguments, roles)
    comparison = console.loom_of(arguments).compare(models, rows, **options)
    console.show(arguments, comparison.to_dict(), comparison.report())


def rows_and_options(
    source: sources.Source, models: Sequence[Model], arguments: Arguments, roles: Sequence[str] = ROLES
) -> tuple[Table, dict[str, Any]]:
    """The rows come under the names that one model knows, and a flag's column is then every model's."""
    known = max(models, key=lambda model: (bool(model.job_id), bool(model.version)))
    rows, options = inference.to_evaluate(source, known, arguments, roles)
    named = {role: name for name, role in roles_of(known._info.task).items() if role in arguments}
    named.pop("features", None)
    return rows, named | options | flags.given(arguments, ["metric"])


def _open(arguments: Arguments, name: str, task: Task | None) -> Model:
    """--task and the flags for hub models are for those that are not stored."""
    loom = console.loom_of(arguments)
    if endpoint := endpoint_in(name):
        return loom.endpoint(endpoint, task=task)
    if model_flags.is_stored(name):
        return model_flags.stored(loom, name)
    return loom.pretrained(name, task=task, **model_flags.hub_options(arguments))


def results(arguments: Arguments) -> None:
    """Print the latest evaluations and comparisons of a version, newest first."""
    kept = model_flags.stored_model(arguments).results()
    values = [{"kind": type(each).__name__.lower(), **_origin(each), **each.to_dict()} for each in kept]
    console.show(arguments, values, "\n\n\n".join(map(_described, kept)))


def _described(result: Evaluation | Comparison) -> str:
    return "\n\n".join([text_fields(_origin(result)), result.report(), *result.warnings])


def _origin(result: Evaluation | Comparison) -> dict[str, Any]:
    return {name: getattr(result, name) for name in ("created_at", "person", "fingerprint", "options")}
