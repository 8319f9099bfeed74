"""Naming a task or a model on the command line."""

from __future__ import annotations

import os
import unicodedata
from collections.abc import Collection
from typing import Any

from sparkloom.cli import console, flags
from sparkloom.cli.parser import Arguments, Parser
from sparkloom.endpoints import EndpointOptions, endpoint_in
from sparkloom.loom import Loom
from sparkloom.model import Model
from sparkloom.options.descriptions import described
from sparkloom.plans import refuse_path
from sparkloom.production import names_alias
from sparkloom.tasks import TASKS, Task
from sparkloom.training_options import HubOptions
from sparkloom_protos.errors import PlanError

TASK_FLAGS = flags.FlagGroup("task", TASKS)
HUB_OPTIONS = ("revision", "trust_remote_code")
MODEL_HELP = "A stored model, as topics, topics:2 or topics@production; a hub id; a URI; or endpoint:NAME."
_OF_ENDPOINT = "endpoint_"


def add_task_flags(parser: Parser, purpose: str, *, training: bool = False) -> None:
    group = parser.add_argument_group("the task")
    usable = (name for name, task in TASKS.items() if task._trains or not training)
    text = f"{purpose} One of {', '.join(usable)}. Follow it with --help to see that task's flags."
    group.add_argument("--task", choices=TASKS, metavar="TASK", help=text)
    TASK_FLAGS.add_to(group)
    parser.task_help = {name: described(task) for name, task in TASKS.items()}


def task_from(arguments: Arguments, *, without: Collection[str] = ()) -> Task | None:
    values = {name: value for name, value in TASK_FLAGS.given(arguments).items() if name not in without}
    if "task" not in arguments:
        if values:
            raise PlanError(f"{flags.flag_of(next(iter(values)))} needs --task.")
        return None
    if len(values.get("features", ())) == 1:
        values["features"] = values["features"][0]
    if values.get("label") == "":
        values["label"] = None
    return TASK_FLAGS.make(arguments.task, values)


def add_hub_flags(parser: Parser, *, task: bool) -> None:
    group = parser.add_argument_group("hub models")
    if task:
        text = "By default, inferred from the model's config."
        group.add_argument("--task", choices=TASKS, metavar="TASK", help=text)
    flags.add_options(group, HubOptions, HUB_OPTIONS)
    group.add_argument(
        "--token-from-env",
        metavar="NAME",
        help="The environment variable with a token for a private or gated model, such as HF_TOKEN.",
    )


def add_endpoint_flags(parser: Parser) -> None:
    group = parser.add_argument_group("an endpoint of your own", EndpointOptions.__doc__)
    flags.add_options(group, EndpointOptions, EndpointOptions.__annotations__, _OF_ENDPOINT)


def endpoint_options(arguments: Arguments) -> dict[str, Any]:
    given = flags.given(arguments, [_OF_ENDPOINT + name for name in EndpointOptions.__annotations__])
    return {name.removeprefix(_OF_ENDPOINT): value for name, value in given.items()}


def hub_options(arguments: Arguments) -> dict[str, Any]:
    """A token is never a flag's value, which other users of the machine and the shell's history would see."""
    options = flags.given(arguments, HUB_OPTIONS)
    if "token_from_env" in arguments:
        options["token"] = os.environ.get(arguments.token_from_env)
        if not options["token"]:
            raise PlanError("--token-from-env takes the name of an environment variable that is set.")
    return options


def model_name(text: str) -> str:
    """Some systems write an accent as a character of its own."""
    return unicodedata.normalize("NFC", text)


def stored(loom: Loom, name: str) -> Model:
    return loom.model(model_name(name).removesuffix(":latest"))


def stored_model(arguments: Arguments) -> Model:
    return stored(console.loom_of(arguments), arguments.model)


def is_stored(name: str) -> bool:
    """ "topics" and "ada/topics:2" are stored. "org/bert", with no version or alias, is a hub id."""
    refuse_path(name)
    return "/" not in name or (":" in name and "://" not in name) or names_alias(name)


def open_model(loom: Loom, arguments: Arguments, task: Task | None = None) -> Model:
    options = hub_options(arguments)
    if endpoint := endpoint_in(arguments.model):
        if options:
            raise PlanError(f"{arguments.model!r} is an endpoint, so the flags for hub models do not apply.")
        return loom.endpoint(endpoint, task=task, **endpoint_options(arguments))
    if endpoint_options(arguments):
        raise PlanError("The --endpoint flags go with a model that is named as endpoint:NAME.")
    if not is_stored(arguments.model):
        return loom.pretrained(arguments.model, task=task, **options)
    if options or task:
        raise PlanError(
            f"{arguments.model!r} is a stored model, so --task and the flags for hub models do not apply."
        )
    return stored(loom, arguments.model)
