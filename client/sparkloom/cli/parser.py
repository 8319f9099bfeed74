"""argparse, with examples in its help and mistakes reported in a line."""

from __future__ import annotations

import argparse
import copy
import re
import textwrap
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import Any, NoReturn

from sparkloom_protos.errors import PlanError, suggest

Arguments = argparse.Namespace


class _ShortHelp(argparse.Action):
    def __call__(self, parser: Any, arguments: Arguments, *_: Any) -> None:
        of_task = parser.task_help.get(getattr(arguments, "task", None), {})
        short = copy.copy(parser)
        # The first two groups hold the operands and the command's own flags.
        short._action_groups = parser._action_groups[:2]
        for group in map(copy.copy, parser._action_groups[2:]):
            shown = [copy.copy(each) for each in group._group_actions if each.dest in (*self.const, *of_task)]
            for action in shown:
                action.help = of_task.get(action.dest, action.help)
            group._group_actions, group.description = shown, None
            short._action_groups.append(group)
        short.print_help()
        parser.exit()


class Parser(argparse.ArgumentParser):
    """A flag that was not given is absent from the result, so that the server's default holds."""

    # For each task, the help of its flags. They are shown if --help follows --task.
    task_help: Mapping[str, Mapping[str, str]] = {}
    operand_advice = "Put quotes around a value with spaces."

    def __init__(self, *, examples: str = "", **options: Any) -> None:
        super().__init__(
            epilog=examples and f"examples:\n{textwrap.indent(examples, '  ')}",
            formatter_class=partial(argparse.RawDescriptionHelpFormatter, max_help_position=30),
            argument_default=argparse.SUPPRESS,
            # An abbreviation in someone's script would break when a flag is added.
            allow_abbrev=False,
            **options,
        )

    def command(
        self, name: str, run: Callable[[Arguments], None], operands: str = "", *, examples: str = ""
    ) -> Parser:
        """A sub-command that talks to a server. The docstring of `run` describes it."""
        parser = self.heading(name, run.__doc__ or "", f"{operands} [options]".strip(), examples=examples)
        parser.set_defaults(run=run)
        parser.add_argument(
            "--remote",
            metavar="URL",
            help="The server, as sc://host:15002. By default $SPARK_REMOTE, and without that a local one.",
        )
        parser.add_argument("--json", action="store_true", help="Prints the result as JSON.")
        parser.add_argument("-q", "--quiet", action="store_true", help="Shows no progress and no notes.")
        return parser

    def heading(self, name: str, description: str, usage: str, *, examples: str = "") -> Parser:
        return self._commands.add_parser(
            name,
            prog=f"{self.prog} {name}",
            usage=f"%(prog)s {usage}",
            help=description,
            description=description,
            examples=examples,
        )

    def keep_help_short(self, usual: str) -> None:
        """--help then shows the operands, the command's own flags and the `usual` ones of its groups."""
        self._optionals.conflict_handler = "resolve"
        self.add_argument(
            "-h", "--help", action=_ShortHelp, nargs=0, const=usual.split(), help="Shows the usual flags."
        )
        self.add_argument("--help-all", action="help", help="Shows every flag.")

    @cached_property
    def _commands(self) -> Any:
        return self.add_subparsers(title="commands", metavar="COMMAND")

    @property
    def flags(self) -> dict[str, argparse.Action]:
        return self._option_string_actions

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        parsed, unknown = super().parse_known_args(args, namespace)
        for flag in (each.partition("=")[0] for each in unknown if each.startswith("--")):
            self.error(f"there is no flag {flag}. {suggest(flag.replace('_', '-'), self.flags)}")
        if unknown:
            self.error(f"{unknown[0]!r} was not expected. {self.operand_advice}")
        return parsed, unknown

    def _match_arguments_partial(self, actions: Any, arg_strings_pattern: str) -> list[int]:
        """An optional operand may come after flags. Before Python 3.12.7, the first flag ends the search."""
        counts = super()._match_arguments_partial(actions, arg_strings_pattern)
        while counts and not counts[-1] and arg_strings_pattern[sum(counts) :].startswith("O"):
            counts.pop()
        return counts

    def error(self, message: str) -> NoReturn:
        if wrong := re.fullmatch(r"(.*)invalid choice: '(.*)' \(choose from (.*)\)", message):
            choices = [choice.strip("'") for choice in wrong[3].split(", ")]
            message = f"{wrong[1]}there is no {wrong[2]!r}. {suggest(wrong[2], choices)}"
        ending = "" if message.endswith((".", "?")) else "."
        raise PlanError(f"{message}{ending} See `{self.prog} --help`.")
