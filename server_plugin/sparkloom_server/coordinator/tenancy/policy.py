"""What a caller may ask for, and what code a plan may carry or name. A `config` here is one tenant's."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from google.protobuf.message import Message

from sparkloom_protos.errors import NotAllowedError, PlanError
from sparkloom_protos.rules import walk
from sparkloom_protos.v1.models_pb2 import ModelSource
from sparkloom_protos.v1.service_pb2 import Command
from sparkloom_protos.v1.training_pb2 import ModelOptions
from sparkloom_protos.v1.user_code_pb2 import Code
from sparkloom_server.config import PREFIX, Config
from sparkloom_server.coordinator.tenancy.identity import Caller
from sparkloom_server.executor.environment import PYTHON_VERSION
from sparkloom_server.tasks.model_spec import ModelSpec

# Arguments of from_pretrained that choose what is loaded, rather than how text is split.
_LOADER_ARGUMENTS = {
    "trust_remote_code",
    "token",
    "subfolder",
    "cache_dir",
    "config",
    "vocab",
    "merges",
    "revision",
}
TRUST = f"Its operator can set {PREFIX}allowUserCode=true, or {PREFIX}tenant.<name>.allowUserCode=true."
# At most, these leave a copy that later calls use again: of a hub model, or of a model in another format.
_READERS_COMMANDS = frozenset(
    {
        *("check_cluster", "evaluate_dataset", "export_model", "import_model", "open_endpoint"),
        *("compare", "plan_training", "register_model"),
    }
)


def check_role(caller: Caller, envelope: Message) -> None:
    """Queries and calls change nothing, so a reader may send any that brings no code."""
    if not caller.is_reader:
        return
    if isinstance(envelope, Command) and (kind := envelope.WhichOneof("kind")) not in _READERS_COMMANDS:
        raise _only_reads(caller, f"changes nothing, so {kind} is refused")
    for part in walk(envelope):
        if isinstance(part, Code) or (isinstance(part, ModelSource) and part.trust_remote_code):
            raise _only_reads(caller, "brings no code to run")


def _only_reads(caller: Caller, what: str) -> NotAllowedError:
    return NotAllowedError(
        f"You are a reader of {caller.user!r}, and a reader {what}. Ask a writer of your team, or ask the "
        "server's operator for the role writer."
    )


def check_code(config: Config, message: Message) -> None:
    for part in walk(message):
        if isinstance(part, ModelSource) and part.trust_remote_code:
            require_remote_code(config)
        if not isinstance(part, Code):
            continue
        if not config.allow_user_code:
            raise NotAllowedError(f"This server does not run your code. {TRUST}")
        if part.HasField("pickled") and part.python_version != PYTHON_VERSION:
            raise PlanError(
                f"The function was pickled by Python {part.python_version}, and the cluster runs Python "
                f'{PYTHON_VERSION}. Use that version, or install the code there and pass "module:function".'
            )


def check_model_spec(config: Config, model_spec: ModelSpec) -> None:
    check_code(config, model_spec.task)
    check_code(config, model_spec.hooks)
    if model_spec.trust_remote_code:
        require_remote_code(config)


def require_remote_code(config: Config) -> None:
    if not config.allow_remote_code:
        raise NotAllowedError(
            "This server does not run code from model repositories. Its operator can set "
            f"{PREFIX}allowRemoteCode=true."
        )
    # Anyone can publish a repository.
    if config.confines:
        raise NotAllowedError(f"This server does not run code from model repositories for you. {TRUST}")


def check_model_options(options: ModelOptions) -> None:
    _json_object("config_overrides", options.config_overrides)
    for name in _json_object("tokenizer_options", options.tokenizer_options):
        if name in _LOADER_ARGUMENTS or name.endswith(("_file", "_files", "_path")):
            raise PlanError(
                f"tokenizer_options cannot hold {name!r}. To use another tokenizer, pass tokenizer=."
            )


def check_model_config(config: Config, values: Mapping[str, Any]) -> None:
    """transformers fetches and runs a kernel from the hub when a config names one."""
    for name, value in values.items():
        if "_implementation" in name and "/" in json.dumps(value):
            require_remote_code(config)
        if isinstance(value, Mapping):
            check_model_config(config, value)


def _json_object(name: str, text: str) -> dict[str, Any]:
    try:
        value = json.loads(text or "{}")
    except ValueError:
        value = None
    if not isinstance(value, dict):
        raise PlanError(f"{name} must be a dict from names to values.")
    return value
