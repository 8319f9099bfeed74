"""`sparkloom aliases`."""

from __future__ import annotations

from typing import Any

from sparkloom.cli import compare, console, flags, model_flags, sources
from sparkloom.cli.parser import Arguments, Parser
from sparkloom.comparison import Comparison
from sparkloom.display import summaries
from sparkloom.display.text import cell, text_table
from sparkloom.model import Model
from sparkloom_protos.errors import NotBetterError, NotFoundError, PlanError

_FORCE_HELP = "Moves it even if that breaks a function, a program or a tenant that uses it."
_EVIDENCE = "if_better_on"
_EXAMPLES = """\
sparkloom aliases set router:2 production
sparkloom aliases set router:3 production --if-better-on held_out.csv --note "week 12"
sparkloom aliases rollback router@production
sparkloom aliases history router@production"""


def add_commands(root: Parser) -> None:
    parser = root.command("aliases", list_aliases, "[COMMAND]", examples=_EXAMPLES)
    for command in (parser, parser.command("list", list_aliases)):
        command.add_argument("--all-tenants", action="store_true", help="For an admin: everyone's aliases.")
    command = parser.command("set", set_alias, "NAME:VERSION ALIAS")
    command.add_argument("model", metavar="NAME:VERSION")
    command.add_argument("alias", metavar="ALIAS", help="Such as production.")
    flags.add_options(command, Model.set_alias, ["note"])
    command.add_argument("--force", action="store_true", help=_FORCE_HELP)
    text = (
        "Labelled rows. The alias moves only if they show that this version is better than its present one."
    )
    command.add_argument("--if-better-on", metavar="FILE", help=text)
    sources.add_cluster_flags(command, _EVIDENCE)
    own = set(command.flags)
    compare.add_comparing_flags(command)
    command.set_defaults(comparing={command.flags[flag].dest for flag in command.flags.keys() - own})
    command.keep_help_short(compare.USUAL)
    for name, run in (("rollback", rollback), ("history", history), ("drop", drop_alias)):
        command = parser.command(name, run, "NAME@ALIAS")
        command.add_argument("name", metavar="NAME@ALIAS", type=model_flags.model_name)
        if run is rollback:
            flags.add_options(command, Model.set_alias, ["note"])
            command.add_argument("--force", action="store_true", help=_FORCE_HELP)


def list_aliases(arguments: Arguments) -> None:
    """List your models' aliases, or change one."""
    aliases = console.loom_of(arguments).aliases(all_tenants="all_tenants" in arguments)
    rows = [each for each in aliases if each["version"]]
    shown = [
        {"name": each["name"], "version": each["version"], "since": last["at"], "person": last["person"]}
        for each in rows
        for last in each["history"][-1:]
    ]
    console.show(arguments, rows, text_table(shown))


def set_alias(arguments: Arguments) -> None:
    """Point an alias at one version of a model."""
    source = sources.given(arguments, _EVIDENCE) and sources.source_of(arguments, _EVIDENCE)
    if not source and (needless := flags.given(arguments, arguments.comparing)):
        raise PlanError(f"{flags.flag_of(min(needless))} is for a comparison.", option=_EVIDENCE)
    model, options = model_flags.stored_model(arguments), flags.given(arguments, ("note", "force"))
    if source:
        options[_EVIDENCE], comparing = compare.rows_and_options(source, [model], arguments)
        options |= comparing
    try:
        comparison = model.set_alias(arguments.alias, **options)
    except NotBetterError as error:
        console.show(arguments, {"comparison": error.comparison.to_dict()}, "")
        raise
    _show_target(arguments, f"{model.name}@{arguments.alias.lower()}", model, comparison)


def rollback(arguments: Arguments) -> None:
    """Point an alias at the version that it had before."""
    model = console.loom_of(arguments).rollback(arguments.name, **flags.given(arguments, ("note", "force")))
    _show_target(arguments, arguments.name, model)


def history(arguments: Arguments) -> None:
    """Print every change of an alias."""
    name, _, alias = arguments.name.rpartition("@")
    aliases = console.loom_of(arguments).aliases(all_tenants="/" in name)
    found = [each["history"] for each in aliases if each["name"] == f"{name}@{alias.lower()}"]
    if not found:
        raise NotFoundError(f"There is no alias {arguments.name}. `sparkloom aliases` lists yours.")
    console.show(arguments, found[0], text_table(list(map(_history_row, found[0]))))


def drop_alias(arguments: Arguments) -> None:
    """Remove an alias. Its history stays."""
    console.loom_of(arguments).drop_alias(arguments.name)
    console.show(arguments, {"dropped": arguments.name}, "")


def _history_row(change: dict[str, Any]) -> dict[str, Any]:
    figures = {name: cell(value) for name, value in (change["evidence"] or {}).items()}
    text = "{metric} {value} on {rows} rows" if figures else ""
    if "difference" in figures:
        text += ", {baseline_value} before; difference {low} to {high}"
    return change | {"evidence": text.format(**figures)}


def _show_target(arguments: Arguments, name: str, model: Model, comparison: Comparison | None = None) -> None:
    details, text = summaries.model_details(model._info), f"{name} is {summaries.model_title(model._info)}."
    if comparison:
        details["comparison"], text = comparison.to_dict(), f"{comparison.report()}\n\n{text}"
    console.show(arguments, details, text)
