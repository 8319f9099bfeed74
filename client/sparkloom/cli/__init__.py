"""The `sparkloom` command."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from functools import cache

from sparkloom.cli import (
    aliases,
    compare,
    console,
    exit_codes,
    inference,
    jobs,
    mistakes,
    models,
    production,
    search,
    search_metrics,
    train,
    ui,
)
from sparkloom.cli.parser import Arguments, Parser
from sparkloom.doctor import diagnose
from sparkloom.options.messages import as_dict
from sparkloom.transport.local_server import server_command
from sparkloom_protos import __version__
from sparkloom_protos.errors import SparkloomError

_EXAMPLES = """\
sparkloom train news.csv --model google/bert_uncased_L-2_H-128_A-2 --task text-classification \\
    --text body --label topic --name topics
sparkloom predict topics new.csv --output scored.csv
sparkloom train --help"""
# The commands that belong to the server's package.
_ON_THE_SERVER = {
    "serve": "Run a Spark Connect server with Sparkloom.",
    "gateway": "Run Sparkloom in front of a Spark Connect server that has no plugin.",
    "tokens": "Create, list and revoke users' tokens for a server.",
}


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs one command, and gives its exit code."""
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    try:
        with console.plain_warnings(), console.exit_when_terminated():
            _run(arguments)
            sys.stdout.flush()
    except SystemExit as stop:
        return int(stop.code or 0)
    except KeyboardInterrupt:
        return exit_codes.INTERRUPTED
    except BrokenPipeError:
        # Python flushes once more as it exits, and would complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return exit_codes.BROKEN_PIPE
    except (SparkloomError, OSError) as error:
        console.report(error)
        return exit_codes.exit_code(error)
    return 0


@cache
def build_parser() -> Parser:
    parser = Parser(
        prog="sparkloom",
        description="Fine-tune and run Hugging Face models on a Spark cluster.",
        examples=_EXAMPLES,
    )
    parser.add_argument("--version", action="version", version=f"sparkloom {__version__}")
    for module in (
        train,
        inference,
        compare,
        mistakes,
        search,
        search_metrics,
        jobs,
        models,
        aliases,
        production,
        ui,
    ):
        module.add_commands(parser)
    parser.command("doctor", doctor, examples="sparkloom doctor --remote sc://spark.example.com:15002")
    for name, description in _ON_THE_SERVER.items():
        parser.heading(name, description, "...")
    return parser


def _run(arguments: list[str]) -> None:
    if arguments and arguments[0] in _ON_THE_SERVER:
        command = server_command(*arguments)
        os.execv(command[0], command)
    parsed = build_parser().parse_args(arguments or ["--help"])
    with ExitStack() as resources:
        parsed.resources = resources
        parsed.run(parsed)


def doctor(arguments: Arguments) -> None:
    """Check the client, the server and the executors, and say how to fix what is wrong."""
    checks = diagnose(getattr(arguments, "remote", None))
    lines = []
    for check in checks:
        lines.append(f"{'ok  ' if check.ok else 'FAIL'}  {check.name}: {check.detail}")
        if check.fix and not check.ok:
            lines.append(f"      {check.fix}")
    console.show(arguments, list(map(as_dict, checks)), "\n".join(lines))
    if not all(check.ok for check in checks):
        raise SystemExit(exit_codes.FAILED)
