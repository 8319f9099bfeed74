"""What a plan may do only if the operator allows it."""

from __future__ import annotations

import json
import posixpath
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from google.protobuf.message import Message

from sparkloom_protos.errors import NotAllowedError, PlanError
from sparkloom_protos.rules import walk
from sparkloom_protos.v1.models_pb2 import ModelSource
from sparkloom_protos.v1.training_pb2 import ModelOptions
from sparkloom_protos.v1.user_code_pb2 import Code
from sparkloom_server.config import PREFIX, Config, Quota
from sparkloom_server.executor.environment import PYTHON_VERSION
from sparkloom_server.store.store import normalise_uri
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


def check_code(config: Config, message: Message) -> None:
    for part in walk(message):
        if isinstance(part, ModelSource) and part.trust_remote_code:
            require_remote_code(config)
        if not isinstance(part, Code):
            continue
        if not config.allow_user_code:
            raise NotAllowedError(
                f"This server does not run users' code. Its operator can set {PREFIX}allowUserCode=true."
            )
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


def allowed_uri(quota: Quota, uri: str) -> str:
    """The URI with links and dots resolved, if it lies under an allowed root."""
    place, path, query = _resolve(uri)
    for root in filter(None, map(str.strip, quota.allowed_roots.split(","))):
        root_place, root_path, root_query = _resolve(root)
        if place == root_place and Path(path).is_relative_to(root_path) and query in ("", root_query):
            return (
                Path(path).as_uri()
                if place == "file://"
                else f"{place}{path}{root_query and '?'}{root_query}"
            )
    raise NotAllowedError(
        f"{uri} is not under a root in {PREFIX}allowedRoots. Ask the operator to add it.",
        remedy="upload_model",
    )


def overlap(first: str, second: str) -> bool:
    """Whether one of two folders is, or lies in, the other."""
    (place, path, _), (other_place, other_path, _) = _resolve(first), _resolve(second)
    return place == other_place and (
        Path(path).is_relative_to(other_path) or Path(other_path).is_relative_to(path)
    )


def _resolve(uri: str) -> tuple[str, str, str]:
    parts = urlsplit(normalise_uri(uri))
    if parts.scheme == "file":
        return "file://", str(Path(unquote(parts.path)).resolve()), ""
    if ".." in unquote(parts.path).split("/"):
        raise NotAllowedError(f"{uri} may not hold '..'.")
    return f"{parts.scheme}://{parts.netloc}", posixpath.normpath(parts.path or "/"), parts.query


def _json_object(name: str, text: str) -> dict[str, Any]:
    try:
        value = json.loads(text or "{}")
    except ValueError:
        value = None
    if not isinstance(value, dict):
        raise PlanError(f"{name} must be a dict from names to values.")
    return value
