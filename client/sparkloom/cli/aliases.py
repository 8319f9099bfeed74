"""`sparkloom aliases`."""

from __future__ import annotations

from sparkloom.cli import console, model_flags
from sparkloom.cli.parser import Arguments, Parser
from sparkloom.display import summaries
from sparkloom.display.text import text_table
from sparkloom.model import Model
from sparkloom_protos.errors import NotFoundError

_FORCE_HELP = "Moves it even if that breaks a function, a program or a tenant that uses it."
_EXAMPLES = """\
sparkloom aliases set router:2 production
sparkloom aliases rollback router@production
sparkloom aliases history router@production"""


def add_commands(root: Parser) -> None:
    parser = root.command("aliases", list_aliases, "[COMMAND]", examples=_EXAMPLES)
    for command in (parser, parser.command("list", list_aliases)):
        command.add_argument("--all-tenants", action="store_true", help="For an admin: everyone's aliases.")
    command = parser.command("set", set_alias, "NAME:VERSION ALIAS")
    command.add_argument("model", metavar="NAME:VERSION")
    command.add_argument("alias", metavar="ALIAS", help="Such as production.")
    command.add_argument("--force", action="store_true", help=_FORCE_HELP)
    for name, run in (("rollback", rollback), ("history", history), ("drop", drop_alias)):
        command = parser.command(name, run, "NAME@ALIAS")
        command.add_argument("name", metavar="NAME@ALIAS", type=model_flags.model_name)
        if run is rollback:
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
    model = model_flags.stored_model(arguments)
    model.set_alias(arguments.alias, force="force" in arguments)
    _show_target(arguments, f"{model.name}@{arguments.alias.lower()}", model)


def rollback(arguments: Arguments) -> None:
    """Point an alias at the version that it had before."""
    model = console.loom_of(arguments).rollback(arguments.name, force="force" in arguments)
    _show_target(arguments, arguments.name, model)


def history(arguments: Arguments) -> None:
    """Print every change of an alias."""
    name, _, alias = arguments.name.rpartition("@")
    aliases = console.loom_of(arguments).aliases(all_tenants="/" in name)
    found = [each["history"] for each in aliases if each["name"] == f"{name}@{alias.lower()}"]
    if not found:
        raise NotFoundError(f"There is no alias {arguments.name}. `sparkloom aliases` lists yours.")
    console.show(arguments, found[0], text_table(found[0]))


def drop_alias(arguments: Arguments) -> None:
    """Remove an alias. Its history stays."""
    console.loom_of(arguments).drop_alias(arguments.name)
    console.show(arguments, {"dropped": arguments.name}, "")


def _show_target(arguments: Arguments, name: str, model: Model) -> None:
    text = f"{name} is {summaries.model_title(model._info)}."
    console.show(arguments, summaries.model_details(model._info), text)
